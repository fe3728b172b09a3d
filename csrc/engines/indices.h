// Checks of integer inputs, for engines that would give a wrong answer and no error.
#pragma once

#include <span>

#include "formats/tflite.h"

namespace asyncnnfw {

// For a Gather that takes any index. Throws ErrorKind::input.
// With `from_end`, as in ONNX, -1 is the last row.
void check_indices(const tflite::Graph& graph, std::span<const TensorView> inputs,
                   bool from_end = false);

// For an `engine` that computes wide integers as int32. Throws ErrorKind::input.
void check_fits_int32(const TensorSpec& spec, const TensorView& input, const char* engine);

}  // namespace asyncnnfw
