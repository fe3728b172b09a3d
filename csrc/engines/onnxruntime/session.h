#pragma once

#include "engines/engine.h"
#include "engines/onnxruntime/api.h"

namespace asyncnnfw::onnxruntime {

// Loads the model on the provider that the settings name. Many threads may run the result at once.
Owned open_session(const Api& api, const ModelSpec& spec, std::vector<std::string>& notes);

}  // namespace asyncnnfw::onnxruntime
