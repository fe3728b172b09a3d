#pragma once

#include "engines/engine.h"

namespace asyncnnfw::openvino {

// Settings: "library"; and for loading "device", and optionally "precision" and "int8_kernels".
Engine engine();

}  // namespace asyncnnfw::openvino
