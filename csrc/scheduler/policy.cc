#include "scheduler/policy.h"

#include <algorithm>
#include <cstdlib>

namespace asyncnnfw {
namespace {

constexpr int kMaxMisses = 256;  // How many unsuitable requests to look past.
constexpr int64_t kPaddingPercent = 5;
constexpr double kPatienceSeconds = 0.05;  // A small request waits so long for a split one.

// A batch as it grows.
class BatchBuilder {
 public:
  BatchBuilder(const BatchLayout& layout, const DevicePolicy& policy, int64_t max_rows,
               Request& leader, Choice& choice)
      : layout_(layout), policy_(policy), max_rows_(max_rows), parts_(choice.parts) {
    row_elements_ = alone(leader);
    if (policy.pad) shapes_ = leader.inputs;
    affordable_ = leader.row_by_row ? 1 : affordable(leader.inputs);
    int64_t most = layout.splittable ? std::min(affordable_, policy.max_rows) : kUnlimited;
    add(leader, std::min(leader.rows_left(), most));
  }

  bool full() const {
    return !policy_.merge || parts_[0].request->as_is || rows_ >= std::min(affordable_, max_rows_);
  }

  // Adds what is left of a compatible request, if the budgets allow.
  bool offer(Request& request) {
    int64_t row_elements = row_elements_, most = affordable_;
    if (policy_.pad) {
      widened_ = shapes_;
      widen(widened_, request);
      row_elements = asyncnnfw::row_elements(layout_, widened_);
      most = affordable(widened_);
      if (!request.paddable && row_elements != request.row_elements) return false;
      if (!paddable_ && row_elements != row_elements_) return false;
      if (!policy_.lengths.empty() && paddable_ && request.paddable) {
        row_elements = asyncnnfw::row_elements(layout_, widened_, policy_.lengths);
      }
    }
    int64_t rows = rows_ + request.rows_left();
    if (rows > std::min(most, max_rows_)) return false;
    int64_t total = rows * row_elements;
    int64_t padding = total - elements_ - request.rows_left() * alone(request);
    int64_t added = padding - (rows_ * row_elements_ - elements_);
    if (added > policy_.free_elements && padding * 100 > total * kPaddingPercent) return false;
    row_elements_ = row_elements;
    affordable_ = most;
    shapes_.swap(widened_);
    add(request, request.rows_left());
    return true;
  }

  // Leaves the rows above the engine's next lower size for another run, where that costs less than
  // filling up to its next higher one.
  void cut_to_size() {
    auto higher = std::ranges::lower_bound(policy_.sizes, rows_);
    if (higher == policy_.sizes.begin() || higher == policy_.sizes.end()) return;
    if ((*higher - rows_) * row_elements_ <= policy_.free_elements) return;
    int64_t lower = higher[-1];
    while (rows_ > lower && parts_.size() > 1) {
      rows_ -= parts_.back().rows;
      parts_.pop_back();
    }
    if (rows_ > lower && layout_.splittable) parts_[0].rows = lower;
  }

 private:
  // The elements of a row as the engine would get it in a batch of its own.
  int64_t alone(const Request& request) const {
    if (policy_.lengths.empty() || !request.paddable || request.as_is) return request.row_elements;
    return row_elements(layout_, request.inputs, policy_.lengths);
  }

  // How many rows of these shapes the budget of work allows.
  int64_t affordable(const std::vector<TensorView>& shapes) const {
    double seconds = row_seconds(layout_, shapes, policy_.element_seconds);
    if (seconds <= 0) return kUnlimited;
    return static_cast<int64_t>(std::clamp(policy_.max_seconds / seconds, 1.0, 0x1p48));
  }

  void add(Request& request, int64_t rows) {
    parts_.push_back({&request, rows});
    rows_ += rows;
    elements_ += rows * alone(request);
    paddable_ = paddable_ && request.paddable;
  }

  const BatchLayout& layout_;
  const DevicePolicy& policy_;
  int64_t max_rows_;
  std::vector<Choice::Part>& parts_;
  int64_t rows_ = 0;
  int64_t elements_ = 0;      // Without the padding that sharing the batch adds.
  int64_t row_elements_ = 0;  // With it.
  int64_t affordable_ = 0;
  bool paddable_ = true;  // Whether every member is.
  std::vector<TensorView> shapes_, widened_;
};

// A request that is being split may take seconds, so a much smaller one that has waited goes ahead
// of its other rows. Only those that came before its last batch may, so that it is never starved.
Request* overtaker(const RequestQueue& queue, Request* leader, double patience, Time now) {
  Request* request = leader;
  for (int seen = 0; seen < kMaxMisses && leader->rows_taken > 0; ++seen) {
    request = queue.next(*request);
    if (!request || request->priority != leader->priority) break;
    if (request->arrival >= leader->last_taken || now < after(request->arrival, patience)) break;
    if (request->deadline > now && 2 * request->rows_left() < leader->rows_left()) leader = request;
  }
  return leader;
}

}  // namespace

int64_t DevicePolicy::filled(int64_t rows) const {
  auto size = std::ranges::lower_bound(sizes, rows);
  return size == sizes.end() ? rows : *size;
}

void choose(const RequestQueue& queue, const BatchLayout& layout, const DevicePolicy& policy,
            Time now, int free_workers, bool hurry, Choice& choice) {
  choice.parts.clear();
  choice.expired.clear();
  choice.ready_at = kNever;
  auto live_from = [&](Request* request) {
    for (; request && request->deadline <= now; request = queue.next(*request)) {
      choice.expired.push_back(request);
    }
    return request;
  };
  Request* leader = live_from(queue.first());
  if (!leader) return;
  leader = overtaker(queue, leader, std::max(kPatienceSeconds, policy.max_delay), now);

  // The queue's rows are shared out among the free workers, unless the user asked to wait for
  // full batches. A share is rounded up to a size that the engine would be given anyway.
  int64_t max_rows = policy.max_rows;
  if (policy.max_delay == 0) {
    int64_t share = (queue.rows() + free_workers - 1) / free_workers;
    max_rows = std::min(max_rows, policy.filled(std::max<int64_t>(share, 1)));
  }
  BatchBuilder builder(layout, policy, max_rows, *leader, choice);

  // Rows of the leader's size join as they come; the others afterwards, nearest first.
  std::vector<Request*> others;
  Request* request = leader;
  for (int misses = 0; !builder.full() && misses < kMaxMisses;) {
    request = live_from(queue.next(*request));
    if (!request) break;
    if (!layout.compatible(*leader, *request, policy.pad)) {
      ++misses;
    } else if (request->row_elements != leader->row_elements) {
      others.push_back(request);
      ++misses;
    } else if (!builder.offer(*request)) {
      ++misses;
    }
  }
  std::ranges::stable_sort(others, [&](const Request* a, const Request* b) {
    if (a->priority != b->priority) return a->priority > b->priority;
    return std::abs(a->row_elements - leader->row_elements) <
           std::abs(b->row_elements - leader->row_elements);
  });
  for (Request* other : others) {
    if (!builder.full()) builder.offer(*other);
  }

  if (policy.max_delay > 0 && !hurry && !builder.full()) {
    Time oldest = leader->arrival;
    for (auto [member, rows] : choice.parts) oldest = std::min(oldest, member->arrival);
    if (Time ready_at = after(oldest, policy.max_delay); now < ready_at) {
      choice.parts.clear();
      choice.ready_at = ready_at;
      return;
    }
  }
  builder.cut_to_size();
}

}  // namespace asyncnnfw
