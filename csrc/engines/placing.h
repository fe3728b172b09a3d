#pragma once

#include "engines/engine.h"

namespace asyncnnfw {

// A runner that can write outputs into memory that its caller chooses, even an input's own.
class PlacingRunner : public Runner {
 public:
  // As `run`, but each output whose entry in `places` has data goes there, and not into `outputs`.
  // It throws if such an output would have another shape. `places` may be empty.
  virtual void run_into(std::span<const TensorView> inputs, std::span<const TensorView> places,
                        std::span<Tensor> outputs, std::stop_token stop) = 0;

  void run(std::span<const TensorView> inputs, std::span<Tensor> outputs,
           std::stop_token stop) final {
    run_into(inputs, {}, outputs, stop);
  }
};

}  // namespace asyncnnfw
