#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>

namespace asyncnnfw {

using Time = std::chrono::steady_clock::time_point;

struct Clock : std::chrono::steady_clock {
  static inline std::atomic<Time> stopped_at{};  // Tests set this, to step the time by hand.
  static Time now() noexcept {
    Time stopped = stopped_at.load(std::memory_order_relaxed);
    return stopped == Time() ? steady_clock::now() : stopped;
  }
};

inline constexpr Time kNever = Time::max();

inline constexpr double kNoLimit = 1e9;  // Seconds.

// `seconds` after `start`, or kNever if that is too far off to matter.
inline Time after(Time start, double seconds) {
  if (!(seconds < kNoLimit)) return kNever;
  return start + std::chrono::duration_cast<Clock::duration>(
                     std::chrono::duration<double>(std::max(seconds, 0.0)));
}

inline double seconds_between(Time start, Time end) {
  return std::chrono::duration<double>(end - start).count();
}

}  // namespace asyncnnfw
