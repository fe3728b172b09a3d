#pragma once

#include <atomic>

#include "support/platform.h"
#include "support/spinner.h"

namespace asyncnnfw {

// Wakes one thread that has no event loop. Unlike a Doorbell it needs no descriptor, and no system
// call while that thread is awake.
class ThreadBell {
 public:
  void ring() {
    if (state_.exchange(kRung) == kAsleep) wake_on_word(state_);
  }
  void clear() { state_ = kQuiet; }

  // Returns whether it has been rung. It waits for `seconds` at most, and a signal cuts that short.
  // `watch` lets it spend a moment of CPU time to save the cost of a wake-up.
  bool wait(double seconds, bool watch) {
    thread_local Spinner spinner;
    Time until = after(Clock::now(), seconds);
    auto rung = [this] { return state_ == kRung; };
    if (watch) spinner.nap_and_watch(rung, [&](Time due) { sleep(std::min(due, until)); });
    sleep(until);
    if (watch) spinner.end_wait();
    return rung();
  }

 private:
  static constexpr uint32_t kQuiet = 0, kAsleep = 1, kRung = 2;

  void sleep(Time until) {
    if (!change(kQuiet, kAsleep)) return;
    wait_on_word(state_, kAsleep, until);
    change(kAsleep, kQuiet);
  }
  bool change(uint32_t from, uint32_t to) { return state_.compare_exchange_strong(from, to); }

  std::atomic<uint32_t> state_{kQuiet};
};

}  // namespace asyncnnfw
