#pragma once

#include "engines/engine.h"

namespace asyncnnfw::onnxruntime {

// For a provider that needs fixed shapes: a model that has `load` make a session for each set of
// input shapes, when a run first brings it.
std::shared_ptr<Model> load_per_shape(const ModelSpec& spec, decltype(Engine::load) load);

}  // namespace asyncnnfw::onnxruntime
