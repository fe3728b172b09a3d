// How many threads a run gets. Both parts are told what happened, and have no clock of their own.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "support/process.h"

namespace asyncnnfw {

// The threads that one more run may have, beside the runs in `use` and the `waiting` ones that are
// about to start. It leaves them their share, so that a run which came first cannot keep every
// core.
int spare_threads(int cpus, CpuUse use, int waiting);

// The times of the last few runs of one kind.
class Timings {
 public:
  void add(double seconds);
  bool known() const { return count_ >= 2; }  // The first run may have had to warm up.
  double usual() const;                       // This is the median of the last few.
  double least() const { return least_; }     // No run at all was quicker.

 private:
  std::array<double, 5> latest_{};
  uint64_t count_ = 0;
  double least_ = std::numeric_limits<double>::infinity();
};

// Learns, while serving, how many threads pay for each size of batch.
//
// It starts at one thread, and takes more for as long as that is plainly quicker. From then on it
// spends a few runs now and then on the step below or above, because other processes come and go.
class ThreadChooser {
 public:
  // `steps` are the numbers of threads that the engine can use, ascending.
  explicit ThreadChooser(std::vector<int> steps);

  int choose(int64_t bytes, int spare) const;
  // Takes what `choose` was given and what it answered.
  void record(int64_t bytes, int spare, int threads, double seconds);

 private:
  // What is known of the batches of about one size.
  struct Size {
    std::vector<Timings> timings;  // For each of `steps_`, in seconds for each byte of input.
    int runs_to_recheck = 16, interval = 16;
    bool recheck_fewer = true;
    size_t last_best = 0;
  };

  static size_t size_class(int64_t bytes);
  size_t top_step(int spare) const;
  size_t best_step(const Size& size, size_t top) const;

  std::vector<int> steps_;
  std::vector<Size> sizes_;
};

}  // namespace asyncnnfw
