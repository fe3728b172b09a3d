#pragma once

#include <algorithm>
#include <list>
#include <memory>

namespace asyncnnfw {

// A runner's plans. A plan is the model as an engine has compiled it for one set of input shapes.
// Once the cache is full, the plan that was used longest ago makes room for a new one.
template <class Plan>
class PlanCache {
 public:
  explicit PlanCache(size_t capacity) : capacity_(capacity) {}

  // The plan that `suits` accepts, or else the std::unique_ptr<Plan> that `make` returns.
  Plan& get(auto suits, auto make) {
    auto found = std::ranges::find_if(plans_, [&](const auto& plan) { return suits(*plan); });
    if (found != plans_.end()) {
      plans_.splice(plans_.begin(), plans_, found);
      return *plans_.front();
    }
    // The old plan goes first, because an accelerator may have no memory for one more.
    if (plans_.size() == capacity_) plans_.pop_back();
    return *plans_.emplace_front(make());
  }

  void drop_latest() { plans_.pop_front(); }
  void clear() { plans_.clear(); }

 private:
  size_t capacity_;
  std::list<std::unique_ptr<Plan>> plans_;  // The most recently used comes first.
};

}  // namespace asyncnnfw
