#pragma once

#include "engines/engine.h"

namespace asyncnnfw {

// Wraps the model, so that each quantized input and output is float32.
std::shared_ptr<Model> with_float_io(std::shared_ptr<Model> model);

}  // namespace asyncnnfw
