#pragma once

#include "engines/engine.h"

namespace asyncnnfw::onert {

// Settings: "library", "backends" (as onert takes them) and "dispatch" ("run" or "run_async").
std::shared_ptr<Model> load(const ModelSpec& spec);

}  // namespace asyncnnfw::onert
