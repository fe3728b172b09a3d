#pragma once

#include "engines/engine.h"

namespace asyncnnfw {

// `model`, with float32 in place of each quantized input and output.
std::shared_ptr<Model> with_float_io(std::shared_ptr<Model> model);

}  // namespace asyncnnfw
