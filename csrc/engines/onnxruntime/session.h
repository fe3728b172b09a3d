#pragma once

#include "engines/engine.h"
#include "engines/onnxruntime/api.h"

namespace asyncnnfw::onnxruntime {

// Loads the model on the provider that the settings name. Many threads may run the result at once.
Owned open_session(const Api& api, const ModelSpec& spec, std::vector<std::string>& notes);

// Lists the built-in providers, whether or not their hardware is here, and throws if the settings
// name a "provider" that does not start. With a "plugin", it lists that plug-in's devices instead,
// each described as "cpu", "gpu", "npu" or "virtual", a space, and the maker. The setting
// "plugin_device" is a position in that list.
std::vector<Backend> backends(const Settings& settings);

// Fills in the model's inputs, optional inputs and outputs. Throws ErrorKind::unsupported for one
// that is not a tensor of a type that we have.
void describe(const Api& api, Handle session, Model& model);

// The value borrows the tensor's numbers, or holds a copy of its text.
Owned to_value(const Api& api, Handle memory_info, const TensorView& tensor);

void copy_value(const Api& api, Handle value, DType dtype, Tensor& tensor);

}  // namespace asyncnnfw::onnxruntime
