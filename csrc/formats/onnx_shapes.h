// Fixes the shapes of an ONNX model's inputs. Every access is bounds-checked.
#pragma once

#include <span>
#include <string>

#include "support/tensor.h"

namespace asyncnnfw::onnx {

// A copy of the file whose inputs are just these, so that any other's default becomes a constant.
std::string with_inputs(std::span<const std::byte> file, std::span<const TensorSpec> inputs);

// Whether any of its operators holds a graph that was compiled for an accelerator.
bool is_compiled(std::span<const std::byte> file);

}  // namespace asyncnnfw::onnx
