#pragma once

#include "engines/engine.h"

namespace asyncnnfw {

std::shared_ptr<Model> load_model(const std::string& engine, const ModelSpec& spec);
std::vector<Backend> list_backends(const std::string& engine, const Settings& settings);

}  // namespace asyncnnfw
