// The worker process's side of protocol.h.
#pragma once

#include "engines/engine.h"

namespace asyncnnfw::worker {

using Loader = std::shared_ptr<Model> (*)(const std::string& engine, const ModelSpec& spec);

// The whole of the program. It ends when it is killed, or has been idle for too long.
[[noreturn]] void serve(int argc, char** argv, Loader load);

}  // namespace asyncnnfw::worker
