// Reads what engines do not tell from a TFLite or circle file. Every access is bounds-checked.
#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "support/tensor.h"

namespace asyncnnfw::tflite {

// An input whose values are used, unchanged, as a Gather's indices.
struct IndexInput {
  int input;
  int64_t limit;         // The length of the indexed axis, unless `table_input` is set.
  int table_input = -1;  // The input that is indexed, if it is one; its axis is `axis`.
  int axis = 0;
  bool from_end = false;  // Whether -1 is the last place.
};

struct Graph {
  int subgraph = 0;
  std::string signature;                // Empty if the file has none.
  std::vector<std::string> signatures;  // All of the file's, in its order.
  // In the subgraph's order. `name` is the signature's name for the tensor and `alias` the
  // tensor's own; with no signature, `name` is the tensor's own and `alias` is empty.
  std::vector<TensorSpec> inputs, outputs;
  std::vector<IndexInput> index_inputs;
  std::set<size_t> variable_inputs;  // An operator overwrites these with its new state.
  bool branches = false;
  bool has_dense_layer = false, has_convolution = false;
  // It branches, or an operator takes integers that are not constant, and may be sizes or axes.
  bool shapes_may_follow_data = false;
  std::vector<std::string> custom_operators;
  size_t max_rank = 0;                // The highest of any tensor in the file.
  bool quantized = false;             // Whether any tensor in the file is quantized.
  bool has_appended_weights = false;  // Stored after the flatbuffer, as in files over 2 GiB.
  bool quantizes_to_int8 = false;     // An operator turns floats into int8.
  bool lacks_old_codes = false;       // An operator's kind is only in the newer of its two fields.
};

// Describes the graph behind `signature`, or the file's first if that is empty.
// Throws ErrorKind::model for a damaged file, an unknown signature or hidden state, and
// ErrorKind::unsupported for an input or output that is not numeric. A variable tensor that is an
// input hides nothing, and is accepted if the engine `runs_variables`.
Graph describe(std::span<const std::byte> file, const std::string& signature,
               bool runs_variables = false);

// Exchanges a subgraph with the first, for engines that can run only that one.
void move_to_front(std::span<std::byte> file, int subgraph);

// Lists the other files that the model names, relative to its own folder.
std::set<std::string> weight_files(std::span<const std::byte> file);
// Returns a copy of the file that names each of those by its whole path in `folder`.
std::vector<std::byte> with_weights_in(std::span<const std::byte> file, const std::string& folder);
// Throws if the model has any, since `engine` would ignore them and run on whatever is in memory.
void refuse_weight_files(std::span<const std::byte> file, const std::string& engine);

}  // namespace asyncnnfw::tflite
