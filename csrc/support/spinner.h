// Waking a thread costs more than running a small model. So a thread that waits for another thread
// or process watches for a moment, at the time when the wait is likely to end.
#pragma once

#include <thread>

#include "support/clock.h"

namespace asyncnnfw {

// It expects each wait to be as long as the last.
class Spinner {
 public:
  // Returns once `ready`, or when it is time to sleep. It watches only if the wait should be short.
  void watch(auto ready) {
    began_ = Clock::now();
    if (last_ < 2 * kMoment) spin(ready, began_ + kMoment);
  }

  // Likewise, but for a longer wait it first calls `sleep_until`, and then watches for the end.
  // That is worth it only with a core to spare.
  void nap_and_watch(auto ready, auto sleep_until) {
    if (last_ > kLongest) return watch(ready);
    began_ = Clock::now();
    if (last_ > kMoment * 3 / 2) sleep_until(began_ + last_ - kMoment);
    spin(ready, began_ + last_ + kMoment);
  }

  void end_wait() { last_ = Clock::now() - began_; }

 private:
  static constexpr std::chrono::microseconds kMoment{150};
  static constexpr std::chrono::milliseconds kLongest{3};  // Longer waits vary by many moments.

  static void spin(auto ready, Time until) {
    while (!ready() && Clock::now() < until) std::this_thread::yield();
  }

  Time began_;
  Clock::duration last_ = Clock::duration::max();
};

}  // namespace asyncnnfw
