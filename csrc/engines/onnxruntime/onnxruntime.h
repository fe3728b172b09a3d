// ONNX Runtime: one session, which all the runners call.
#pragma once

#include "engines/engine.h"

namespace asyncnnfw::onnxruntime {

std::shared_ptr<Model> load(const ModelSpec& spec);
// The providers that are built into the library, whether or not their hardware is here.
std::vector<Backend> backends(const Settings& settings);

}  // namespace asyncnnfw::onnxruntime
