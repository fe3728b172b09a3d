// ONNX Runtime: one session, which all the runners call.
#pragma once

#include "engines/engine.h"

namespace asyncnnfw::onnxruntime {

Engine engine();

}  // namespace asyncnnfw::onnxruntime
