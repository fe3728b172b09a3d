#include "scheduler/threads.h"

#include <algorithm>
#include <cmath>

namespace asyncnnfw {
namespace {

// Waking other threads for a shorter run costs about as much as they save.
constexpr double kShortestShared = 200e-6;
// More threads must bring the time under this share, to be worth the cores that they take.
constexpr double kWorthIt = 0.92, kStillWorthIt = 0.98;
constexpr int kRecheckRuns = 4, kLeastInterval = 16, kMostInterval = 256;
constexpr size_t kSizeClasses = 64;

}  // namespace

int spare_threads(int cpus, CpuUse use, int waiting) {
  return std::max(1, std::min(cpus - use.threads, cpus / (use.runs + waiting + 1)));
}

void Timings::add(double seconds) {
  latest_[count_++ % latest_.size()] = seconds;
  least_ = std::min(least_, seconds);
}

double Timings::usual() const {
  auto sorted = latest_;
  size_t count = std::min<uint64_t>(count_, sorted.size());
  std::sort(sorted.begin(), sorted.begin() + count);
  return sorted[(count - 1) / 2];
}

ThreadChooser::ThreadChooser(std::vector<int> steps) : steps_(std::move(steps)) {
  if (steps_.size() > 1) sizes_.resize(kSizeClasses, {std::vector<Timings>(steps_.size())});
}

size_t ThreadChooser::size_class(int64_t bytes) {
  return std::min<size_t>(2 * std::log2(std::max<int64_t>(bytes, 1)), kSizeClasses - 1);
}

size_t ThreadChooser::top_step(int spare) const {
  return std::upper_bound(steps_.begin() + 1, steps_.end(), spare) - steps_.begin() - 1;
}

size_t ThreadChooser::best_step(const Size& size, size_t top) const {
  size_t best = 0;
  for (size_t step = 1; step <= top && size.timings[step].known(); ++step) {
    double share = step <= size.last_best ? kStillWorthIt : kWorthIt;
    if (size.timings[step].usual() < share * size.timings[best].usual()) best = step;
  }
  return best;
}

int ThreadChooser::choose(int64_t bytes, int spare) const {
  size_t top = top_step(spare);
  if (top == 0) return steps_[0];
  const Size& size = sizes_[size_class(bytes)];
  if (!size.timings[0].known() || size.timings[0].least() * bytes < kShortestShared) return 1;
  size_t best = best_step(size, top);
  bool may_grow = best < top && size.timings[best].least() * bytes >= kShortestShared;
  if (may_grow && !size.timings[best + 1].known()) return steps_[best + 1];
  if (size.runs_to_recheck > 0) return steps_[best];
  if (best > 0 && (size.recheck_fewer || !may_grow)) return steps_[best - 1];
  return steps_[best + may_grow];
}

void ThreadChooser::record(int64_t bytes, int spare, int threads, double seconds) {
  size_t top = top_step(spare);
  // A run that had no choice shared the machine, and so says little of one that has it to itself.
  if (top == 0) return;
  Size& size = sizes_[size_class(bytes)];
  size_t before = best_step(size, top);
  size.timings[top_step(threads)].add(seconds / std::max<int64_t>(bytes, 1));
  if (size_t best = best_step(size, top); best != before) {
    // A turn to fewer threads may rest on a passing disturbance, so it is soon checked again. If a
    // turn to more was wrong, the runs that follow show that by themselves.
    size.last_best = best;
    size.recheck_fewer = best > before;
    size.runs_to_recheck = size.interval = best < before ? kLeastInterval : kMostInterval;
  } else if (--size.runs_to_recheck == -kRecheckRuns) {
    size.runs_to_recheck = size.interval = std::min(2 * size.interval, kMostInterval);
    size.recheck_fewer = !size.recheck_fewer;
  }
}

}  // namespace asyncnnfw
