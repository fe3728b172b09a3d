// For engines whose Gather gives no error for an index that is out of range.
#pragma once

#include <span>

#include "formats/tflite.h"

namespace asyncnnfw {

// Throws ErrorKind::input. With `from_end`, as in ONNX, -1 is the last row.
void check_indices(const tflite::Graph& graph, std::span<const TensorView> inputs,
                   bool from_end = false);

}  // namespace asyncnnfw
