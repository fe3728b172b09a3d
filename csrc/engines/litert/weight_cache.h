#pragma once

#include <cstddef>
#include <span>

namespace asyncnnfw::litert {

// Whether XNNPACK's weight cache is right for this TFLite model. The cache in LiteRT 2.4 knows
// packed weights only by the buffer that they came from. Two operators that pack one buffer with
// different scales or shapes get the same entry, and the second gives wrong results.
//
// The file must have passed tflite::describe.
bool fits_weight_cache(std::span<const std::byte> file);

}  // namespace asyncnnfw::litert
