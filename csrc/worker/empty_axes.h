// Engines abort on some empty tensors: ONNX Runtime does on an empty batch for any LSTM or GRU.
#pragma once

#include "worker/supervisor.h"

namespace asyncnnfw::worker {

// `model`, except that inputs with a pattern of empty axes are run in a worker process until one
// such run has succeeded. A pattern that kills that process is from then on an ErrorKind::input.
// The process is started when it is needed, and goes once it is idle.
std::shared_ptr<Model> with_empty_axes_tried(std::shared_ptr<Model> model,
                                             const std::string& engine, const ModelSpec& spec,
                                             Launch launch);

}  // namespace asyncnnfw::worker
