// The other files that a model names, relative to its own folder. Every access is bounds-checked,
// and a damaged file is an ErrorKind::model.
#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

namespace asyncnnfw {

namespace onnx {
// Looks wherever a tensor can be: in subgraphs, functions, attributes and sparse tensors.
std::set<std::string> weight_files(std::span<const std::byte> file);
}  // namespace onnx

namespace tflite {
std::set<std::string> weight_files(std::span<const std::byte> file);
// A copy of the file that names each of those by its whole path in `folder`.
std::vector<std::byte> with_weights_in(std::span<const std::byte> file, const std::string& folder);
// Throws if the model has any, since `engine` would ignore them and run on whatever is in memory.
void refuse_weight_files(std::span<const std::byte> file, const std::string& engine);
}  // namespace tflite

}  // namespace asyncnnfw
