#include "scheduler/sizes.h"

namespace asyncnnfw {
namespace {

constexpr double kScheduling = 50e-6;    // What a batch costs outside the engine.
constexpr double kLargerWorthIt = 1.03;  // A larger batch must be this much cheaper an element.
constexpr double kPairWorthIt = 0.87;    // But a pair costs little latency, so it may be dearer.
constexpr double kLongest = 0.1;         // Seconds for a batch, beyond those of two lone requests.
constexpr int kTrialBatches = 5, kLeastBatches = 8, kMostBatches = 512;

}  // namespace

SizeChooser::SizeChooser(const DevicePolicy& policy)
    : longest_(policy.max_seconds > 0 ? kNoLimit : kLongest + 2 * policy.seconds),
      batches_left_(kLeastBatches),
      interval_(kLeastBatches) {
  for (int64_t rows = 1; policy.first_limit > 0 && rows < policy.max_rows;) {
    steps_.push_back({rows});
    rows = policy.sizes.empty() ? 2 * rows : policy.filled(rows + 1);
  }
  steps_.push_back({policy.max_rows});
  chosen_ = step_of(policy.first_limit);
}

size_t SizeChooser::step_of(int64_t rows) const {
  return std::ranges::lower_bound(steps_.begin(), steps_.end() - 1, rows, {}, &Step::rows) -
         steps_.begin();
}

void SizeChooser::record(const RunRecord& run) {
  if (steps_.size() == 1 || run.seconds == 0) return;
  size_t step = step_of(run.rows);
  steps_[step].each_element.add((run.seconds + kScheduling) / std::max<int64_t>(run.elements, 1));
  steps_[step].each_batch.add(run.seconds);
  if (--batches_left_ > 0) return;

  if (std::exchange(trying_, std::nullopt)) {
    size_t before = std::exchange(chosen_, best_step());
    if (chosen_ == before) try_fewer_ = !try_fewer_;
    interval_ = chosen_ == before ? std::min(2 * interval_, kMostBatches) : kLeastBatches;
    batches_left_ = interval_;
    return;
  }
  // A limit that the batches do not reach is left alone, since nothing would be learned.
  bool may_grow = step >= chosen_ && chosen_ + 1 < steps_.size() &&
                  steps_[step].each_batch.usual() < longest_ / 2;
  trying_ = may_grow && (!try_fewer_ || chosen_ == 0) ? chosen_ + 1
            : step >= chosen_ && chosen_ > 0          ? chosen_ - 1
                                                      : chosen_;
  batches_left_ = kTrialBatches;
}

size_t SizeChooser::best_step() const {
  if (!steps_[chosen_].each_element.known()) return chosen_;
  auto cost = [&](size_t step) {
    const Step& own = steps_[step];
    if (!own.each_element.known() || (step > 0 && own.each_batch.usual() > longest_))
      return kNoLimit;
    return own.each_element.usual() / (step == 0 ? kPairWorthIt / kLargerWorthIt : 1);
  };
  double least = kNoLimit;
  for (size_t step = 0; step < steps_.size(); ++step) least = std::min(least, cost(step));
  if (least == kNoLimit) return chosen_ - 1;  // Every batch that it has seen took too long.
  size_t best = 0;
  while (cost(best) > least * kLargerWorthIt) ++best;
  return best;
}

}  // namespace asyncnnfw
