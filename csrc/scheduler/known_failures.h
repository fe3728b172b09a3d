#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <string_view>

#include "support/clock.h"
#include "support/error.h"
#include "support/tensor.h"

namespace asyncnnfw {

// The inputs on which an engine has lately failed at a high cost, such as compiling the model
// again. A caller who repeats them gets the same error with no run. Any thread may use it.
class KnownFailures {
 public:
  // Throws the error that these very inputs have caused.
  void check(std::span<const TensorView> inputs) {
    if (is_empty_) return;
    size_t key = hash(inputs);
    std::lock_guard lock(mutex_);
    while (!failures_.empty() && failures_.front().until < Clock::now()) failures_.pop_front();
    is_empty_ = failures_.empty();
    auto found = std::ranges::find(failures_, key, &Failure::key);
    if (found != failures_.end()) throw Error(ErrorKind::inference, found->error);
  }

  void add(std::span<const TensorView> inputs, const Error& error) {
    Failure failure{hash(inputs), error, after(Clock::now(), kSeconds)};
    std::lock_guard lock(mutex_);
    if (failures_.size() == kCapacity) failures_.pop_front();
    failures_.push_back(std::move(failure));
    is_empty_ = false;
  }

 private:
  static constexpr size_t kCapacity = 1024;
  static constexpr double kSeconds = 60;  // The cause may be a passing lack of memory.

  struct Failure {
    size_t key;
    Error error;
    Time until;
  };

  static size_t hash(std::span<const TensorView> inputs) {
    size_t key = 0;
    auto add = [&](Text bytes) { key = key * 1000003 ^ std::hash<Text>()(bytes); };
    for (const TensorView& input : inputs) {
      add(input.shape.text());
      if (input.dtype == DType::text) {
        std::ranges::for_each(input.texts(), add);
      } else {
        add({reinterpret_cast<const char*>(input.data), input.bytes()});
      }
    }
    return key;
  }

  std::atomic<bool> is_empty_{true};
  std::mutex mutex_;
  std::deque<Failure> failures_;  // The oldest comes first.
};

}  // namespace asyncnnfw
