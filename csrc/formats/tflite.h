// Reads what engines do not tell from a TFLite or circle file. Every access is bounds-checked.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "support/tensor.h"

namespace asyncnnfw::tflite {

struct Graph {
  int subgraph = 0;
  std::string signature;                // Empty if the file has none.
  std::vector<std::string> signatures;  // All of the file's, in its order.
  // In the subgraph's order. `name` is the signature's name for the tensor and `alias` the
  // tensor's own; with no signature, `name` is the tensor's own and `alias` is empty.
  std::vector<TensorSpec> inputs, outputs;
};

// Describes the graph behind `signature`, or the file's first if that is empty.
// Throws ErrorKind::model for a damaged file, an unknown signature or variable tensors, and
// ErrorKind::unsupported for an input or output that is not numeric.
Graph describe(std::span<const std::byte> file, const std::string& signature);

}  // namespace asyncnnfw::tflite
