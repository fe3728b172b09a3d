#pragma once

#include <functional>

#include "scheduler/layout.h"

namespace asyncnnfw {

// An NPU's compiler can get a batch wrong at one shape and right at another, as QNN 2.7 does with
// MiniLM, and trials cannot run every shape. So the first batch of each shape also runs row by row.
// If the results differ, that shape always runs row by row. Copies of the first row, such as
// filler, cannot show that rows are mixed up, so a batch with fewer of them is checked anew.
class ShapeGuard {
 public:
  using Run = std::function<void(std::span<const TensorView>, std::span<Tensor>)>;

  explicit ShapeGuard(const BatchLayout& layout) : layout_(layout) {}

  // Has the effect of `run` on a device with no such fault.
  void run(const Run& run, int64_t rows, std::span<const TensorView> inputs,
           std::span<Tensor> outputs);

 private:
  struct Check {
    std::vector<Shape> shapes;
    bool is_sound;
    int64_t telling_rows;  // The checked batch had so many rows before its filler.
  };

  void run_rows(const Run& run, int64_t rows, std::span<const TensorView> inputs,
                std::span<Tensor> outputs) const;

  const BatchLayout& layout_;
  std::vector<Check> checks_;  // Only the latest are kept.
};

}  // namespace asyncnnfw
