// Converts tensors and their descriptions between our form and ONNX Runtime's.
#pragma once

#include "engines/engine.h"
#include "engines/onnxruntime/api.h"

namespace asyncnnfw::onnxruntime {

// Fills in the model's inputs, optional inputs and outputs. Throws ErrorKind::unsupported for one
// that is not a tensor of a type that we have.
void describe(const Api& api, Handle session, Model& model);

// A value that borrows the tensor's numbers, or holds a copy of its text.
Owned to_value(const Api& api, Handle memory_info, const TensorView& tensor);

void copy_value(const Api& api, Handle value, DType dtype, Tensor& tensor);

}  // namespace asyncnnfw::onnxruntime
