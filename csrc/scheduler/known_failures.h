#pragma once

#include <deque>

#include "scheduler/request.h"

namespace asyncnnfw {

// The requests that have lately failed at a high cost, such as a crash or a new compilation. A
// caller who repeats one gets the same error with no run. Any thread may use it.
class KnownFailures {
 public:
  std::optional<Error> find(Request& request) {
    if (is_empty_) return std::nullopt;
    std::unique_lock lock(mutex_);
    while (!failures_.empty() && failures_.front().until < Clock::now()) failures_.pop_front();
    is_empty_ = failures_.empty();
    if (!std::ranges::count(failures_, request.bytes, &Failure::bytes)) return std::nullopt;
    lock.unlock();
    std::optional<size_t> key = key_of(request);
    lock.lock();
    auto found = std::ranges::find(failures_, key, &Failure::key);
    return found == failures_.end() ? std::nullopt : std::optional(found->error);
  }

  void add(Request& request, const Error& error) noexcept try {
    std::optional<size_t> key = key_of(request);
    if (!key) return;
    std::lock_guard lock(mutex_);
    if (failures_.size() == kCapacity) failures_.pop_front();
    failures_.push_back({*key, request.bytes, error, after(Clock::now(), kSeconds)});
    is_empty_ = false;
  } catch (const std::bad_alloc&) {
  }

 private:
  static constexpr size_t kCapacity = 1024;
  static constexpr double kSeconds = 60;  // The cause may be a passing lack of memory.

  struct Failure {
    size_t key, bytes;
    Error error;
    Time until;
  };

  // A hash of its inputs, unless its caller has taken them back.
  static std::optional<size_t> key_of(Request& request) {
    if (size_t known = request.hash) return known;
    Request::Reading reading(request);
    if (!reading) return std::nullopt;
    size_t key = 0;
    auto add = [&](Text bytes) { key = key * 1000003 ^ std::hash<Text>()(bytes); };
    for (const TensorView& input : request.inputs) {
      add({reinterpret_cast<const char*>(input.shape.begin()), input.shape.rank * sizeof(int64_t)});
      if (input.dtype == DType::text) {
        std::ranges::for_each(input.texts(), add);
      } else {
        add({reinterpret_cast<const char*>(input.data), input.bytes()});
      }
    }
    return request.hash = key;
  }

  std::atomic<bool> is_empty_{true};
  std::mutex mutex_;
  std::deque<Failure> failures_;  // The oldest comes first.
};

}  // namespace asyncnnfw
