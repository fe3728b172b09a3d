#pragma once

#include <thread>

#include "support/clock.h"

namespace asyncnnfw::worker {

// Waking a thread costs more than running a small model. So a thread that waits for the other
// process watches for a moment before it sleeps, if its last wait was as short as that.
class Spinner {
 public:
  explicit Spinner(Clock::duration moment) : moment_(moment) {}

  // Returns once `ready`, or when it is time to sleep.
  void begin_wait(auto ready) {
    began_ = Clock::now();
    while (pays_ && !ready() && Clock::now() - began_ < moment_) std::this_thread::yield();
  }
  void end_wait() { pays_ = Clock::now() - began_ < 2 * moment_; }

 private:
  Clock::duration moment_;
  Time began_;
  bool pays_ = false;
};

}  // namespace asyncnnfw::worker
