#pragma once

#include "scheduler/policy.h"
#include "scheduler/stats.h"
#include "scheduler/threads.h"

namespace asyncnnfw {

// Learns, while serving, how large a batch still pays. It has no clock of its own.
//
// It keeps to the smallest limit that is about as cheap for each element as any that it has seen.
// Now and then it spends a few batches on the step below or above.
class SizeChooser {
 public:
  explicit SizeChooser(const DevicePolicy& policy);

  int64_t limit() const { return steps_[trying_.value_or(chosen_)].rows; }
  void record(const RunRecord& run);

 private:
  // What is known of the batches of up to `rows` that are larger than the step below.
  struct Step {
    int64_t rows;
    Timings each_element = {}, each_batch = {};
  };
  size_t step_of(int64_t rows) const;
  size_t best_step() const;

  std::vector<Step> steps_;
  double longest_;  // The seconds that a batch may take.
  size_t chosen_;
  std::optional<size_t> trying_;
  int batches_left_, interval_;
  bool try_fewer_ = true;
};

}  // namespace asyncnnfw
