// LiteRT: XNNPACK on the CPU, and its accelerators for GPUs and NPUs.
#pragma once

#include "engines/engine.h"

namespace asyncnnfw::litert {

Engine engine();

}  // namespace asyncnnfw::litert
