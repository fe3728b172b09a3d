// Keeps an accelerator from giving a wrong answer with no error.
//
// A device can be right on one request and wrong on the next: a value overflows float16 inside the
// model, or a compiler gets one shape wrong, as QNN 2.7 does with a batch of MiniLM. So the guard
// keeps the shapes and the ranges of values on which the device has agreed with the CPU, and
// compares any other row before it is answered.
//
// Each row is judged by its own values alone. If one is wrong, the run fails, and the executor
// halves the batch until that request has the error to itself. But if the row is right when it runs
// alone, the batch's shape is at fault, and runs row by row from then on.
#pragma once

#include <map>

#include "engines/engine.h"
#include "scheduler/comparison.h"
#include "scheduler/layout.h"
#include "scheduler/ranges.h"

namespace asyncnnfw {

class DeviceGuard;

// See Guard in asyncnnfw/_runtime/layout.py.
struct GuardConfig {
  std::string device, precision;
  std::vector<std::string> input_names;
  std::vector<OutputRule> rules;
  int rows_to_trust = 1, rows_after_fault = 1;
  bool in_half = false, compiles_shapes = false;
  std::vector<double> input_limits;
  // Without one, batches are compared with the device's own lone rows, and values with nothing.
  std::unique_ptr<Runner> cpu;
  std::vector<int> scored_outputs;
  int cpu_threads = 1;
  std::shared_ptr<DeviceGuard> inner;  // If there is one, the device's runs go through it first.
};

// One call of a device's runner.
struct GuardedRun {
  const BatchLayout& layout;
  Runner& device;
  decltype(&Runner::run) method;
  const std::stop_token& stop;
  std::span<const TensorView> inputs;
  std::span<Tensor> outputs;
  // Whose the rows are, before any filler. It is empty if the inputs are to be taken as a whole.
  std::span<const Slice> slices = {};
  int64_t rows = 1;
  bool takes_one_row = false;  // Whether the model can also run a row by itself.
};

// A device's workers share one, and any of them may call it.
class DeviceGuard {
 public:
  explicit DeviceGuard(GuardConfig& config);  // It takes the contents.
  ~DeviceGuard();

  // Makes the run, and throws if its outputs are wrong. Returns the seconds that comparing took.
  double run(const GuardedRun& run);

  // Whether it needs the outputs of one run on the device while it makes another.
  bool keeps_outputs() const { return !config_.cpu || config_.inner; }

 private:
  class Check;
  using ShapeKey = std::vector<int64_t>;
  struct ShapeRecord {
    bool is_sound = true;
    int64_t telling_rows = 0;  // The most that a compared batch had. See `telling_rows`.
  };
  enum class Steadiness { unknown, steady, random };

  ShapeKey key_of(std::span<const TensorView> inputs) const;
  double run_rows(const GuardedRun& run);

  GuardConfig config_;
  std::mutex cpu_mutex_;  // Held for a run of `config_.cpu`.
  std::mutex mutex_;      // Guards the rest.
  Ranges ranges_;
  std::vector<Peaks> peaks_;  // Of each input, in float16.
  std::vector<int> signs_;    // That each output has had on the CPU. See `signs_of`.
  std::map<ShapeKey, ShapeRecord> shapes_;
  std::vector<Steadiness> outputs_;
};

}  // namespace asyncnnfw
