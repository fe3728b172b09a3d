#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

namespace asyncnnfw {

// Which devices answer a lone request soonest. If any was not timed at open, all are judged by the
// shortest run that each has made while serving, since noise and larger batches only ever add.
class Ranking {
 public:
  // What a lone request took on each device, or 0 if that is not known.
  explicit Ranking(const std::vector<double>& seconds)
      : learns_(seconds.size() > 1 && std::ranges::count(seconds, 0) > 0) {
    for (double timed : seconds) {
      devices_.push_back(learns_ ? Device{INFINITY, 0} : Device{timed, kRunsToJudge});
    }
  }

  // A device counts as the quickest until it has been judged, so that it gets the runs for that.
  bool is_quickest(size_t device) const {
    return devices_[device].score() == std::ranges::min(devices_, {}, &Device::score).score();
  }

  // Returns whether that may have changed the ranking.
  bool record_run(size_t device, double seconds) {
    if (!learns_ || seconds <= 0) return false;
    Device& own = devices_[device];
    double before = own.score();
    own.least = std::min(own.least, seconds);
    own.runs = std::min(own.runs + 1, kRunsToJudge);
    return own.score() != before;
  }

 private:
  static constexpr int kRunsToJudge = 4;  // The first ones may include compiling.

  struct Device {
    double least;
    int runs;
    double score() const { return runs < kRunsToJudge ? 0 : least; }
  };

  bool learns_;
  std::vector<Device> devices_;
};

}  // namespace asyncnnfw
