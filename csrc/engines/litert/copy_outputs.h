#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace asyncnnfw::litert {

// The same TFLite model, except that each output of `subgraph` is written by an operator that only
// copies. Some operators (Where, While, Unique) allocate their own result, and LiteRT 2.4 fails if
// that is an output. A copy of it is an ordinary tensor.
//
// The file must have passed tflite::describe.
std::vector<std::byte> with_copied_outputs(std::span<const std::byte> file, int subgraph);

}  // namespace asyncnnfw::litert
