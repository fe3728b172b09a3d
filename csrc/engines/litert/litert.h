// LiteRT: XNNPACK on the CPU, and its accelerators for GPUs and NPUs.
#pragma once

#include "engines/engine.h"

namespace asyncnnfw::litert {

std::shared_ptr<Model> load(const ModelSpec& spec);

}  // namespace asyncnnfw::litert
