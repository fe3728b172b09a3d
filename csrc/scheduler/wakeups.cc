#include "scheduler/wakeups.h"

#include <utility>

namespace asyncnnfw {
namespace {

using namespace std::chrono_literals;
using enum Wakeups::State;

// About what it costs to wake a thread. Less work than this is left to whoever is already awake.
constexpr double kWakeSeconds = 50e-6;
// How long work that was left that way can wait, should the run ahead of it turn out to be slow.
constexpr auto kStandby = 1ms;
// How long a worker looks out for its callers' next requests before it sleeps.
constexpr auto kSpin = 150us;

}  // namespace

Wakeups::Wakeups(const std::vector<bool>& quickest, int cpus) : cpus_(cpus) {
  for (bool is_quickest : quickest) workers_.push_back({is_quickest});
  counts_[static_cast<size_t>(looking)] = workers_.size();
  sleepers_.reserve(workers_.size());
}

bool Wakeups::help_pays(const Backlog& backlog) const {
  if (backlog.needs_everyone || !batch_seconds_) return true;
  return *batch_seconds_ * (backlog.full_batches + 1) > kWakeSeconds;
}

std::optional<size_t> Wakeups::announce(const Backlog& backlog) {
  held_back_ = false;
  // A worker that is on its way announces what it leaves, once it has taken its share.
  if (backlog.requests == 0 || count(called) > 0) return std::nullopt;
  if (count(spinning) > 0) return rouse_any();
  if (count(waking) > 0) return std::nullopt;
  bool can_wait = count(busy) > 0 && count(standing_by) > 0 && !help_pays(backlog);
  return can_wait ? std::nullopt : rouse_any();
}

std::optional<size_t> Wakeups::rouse_any() {
  if (count(spinning) > 0) {
    size_t worker = std::ranges::find(workers_, spinning, &Worker::state) - workers_.begin();
    move(worker, called);
    return worker;
  }
  if (sleepers_.empty()) return std::nullopt;
  size_t worker = sleepers_.back();
  sleepers_.pop_back();
  move(worker, waking);
  return worker;
}

std::optional<Time> Wakeups::spin(size_t worker, Time now, Time until) {
  // Spinning must leave a core for each busy worker and one for the event loop.
  bool spare_core = static_cast<int>(count(busy)) + 2 <= cpus_;
  bool alone = count(spinning) + count(called) == 0;
  if (!(workers_[worker].quickest && spin_pays_ && until == kNever && spare_core && alone)) {
    return std::nullopt;
  }
  move(worker, spinning);
  return now + kSpin;
}

Time Wakeups::sleep(size_t worker, Time now, Time until, const Backlog& backlog) {
  bool another_is_awake = count(busy) + count(spinning) + count(called) + count(waking) > 0;
  bool stands_by = count(standing_by) == 0 && another_is_awake && !help_pays(backlog);
  bool wakes_last = stands_by || !workers_[worker].quickest;
  sleepers_.insert(wakes_last ? sleepers_.begin() : sleepers_.end(), worker);
  workers_[worker].rest_began = now;
  move(worker, stands_by ? standing_by : asleep);
  return stands_by ? std::min(until, now + kStandby) : until;
}

void Wakeups::end_rest(size_t worker, Time now) {
  State before = state(worker);
  if (before == spinning || before == called) {
    spin_pays_ = before == called;
  } else if (before == waking) {
    spin_pays_ |= now < workers_[worker].rest_began + 2 * kSpin;
  } else {
    std::erase(sleepers_, worker);
  }
  move(worker, looking);
}

void Wakeups::record_run(double seconds) {
  double before = batch_seconds_.value_or(seconds);
  batch_seconds_ = before + (seconds - before) / 8;
}

void Wakeups::set_quickest(size_t worker, bool quickest) {
  if (std::exchange(workers_[worker].quickest, quickest) == quickest) return;
  if (state(worker) != asleep) return;
  std::erase(sleepers_, worker);
  sleepers_.insert(quickest ? sleepers_.end() : sleepers_.begin(), worker);
}

void Wakeups::move(size_t worker, State state) {
  --counts_[static_cast<size_t>(workers_[worker].state)];
  ++counts_[static_cast<size_t>(state)];
  workers_[worker].state = state;
}

}  // namespace asyncnnfw
