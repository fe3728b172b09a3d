#pragma once

#include "engines/engine.h"

namespace asyncnnfw::onert {

// Settings: "library", "backends" (as onert takes them) and "dispatch" ("run" or "run_async").
Engine engine();

}  // namespace asyncnnfw::onert
