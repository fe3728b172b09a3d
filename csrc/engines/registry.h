#pragma once

#include "engines/engine.h"

namespace asyncnnfw {

// Each adapter's settings come from its module in asyncnnfw/_engines.
// clang-format off
namespace litert { Engine engine(); }
namespace onert { Engine engine(); }
namespace onnxruntime { Engine engine(); }
namespace openvino { Engine engine(); }
// clang-format on

std::shared_ptr<Model> load_model(const std::string& engine, const ModelSpec& spec);
std::vector<Backend> list_backends(const std::string& engine, const Settings& settings);

}  // namespace asyncnnfw
