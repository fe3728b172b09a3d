// A compiled model that runners share, and that is never used again after a run has failed in it.
//
// OpenVINO 2025.4 and 2026.5 keep the shapes of a run that failed or was cancelled. Later runs then
// fail too, or return that run's rows, and only compiling again cures it. So no run is cancelled,
// and a failure spoils the compiled model for all of its runners.
#pragma once

#include <functional>
#include <mutex>

#include "engines/openvino/reader.h"

namespace asyncnnfw::openvino {

inline constexpr auto kFailed = ErrorKind::inference;

// Any thread may use it.
class Program {
 public:
  using Compile = std::function<std::shared_ptr<Compiled>()>;

  // It calls `compile` now, and again after each failure. `source` must outlive it.
  Program(const Api& api, const Source& source, Compile compile);

  // Runs as Runner::run does. Throws ErrorKind::costly if these inputs have made the engine fail.
  void run(std::span<const TensorView> inputs, std::span<Tensor> outputs);

 private:
  class Build;
  std::shared_ptr<Build> sound_build();

  const Api& api_;
  const Source& source_;
  const Compile compile_;
  std::mutex mutex_;  // Guards `build_`.
  std::shared_ptr<Build> build_;
};

}  // namespace asyncnnfw::openvino
