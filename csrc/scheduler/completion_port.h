#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "scheduler/request_list.h"
#include "support/platform.h"
#include "support/thread_bell.h"

namespace asyncnnfw {

// Carries requests back to one event loop, which watches `fd`. However many arrive before the loop
// looks, it is woken once. A port made with `for_loop` false has no descriptor, and serves a thread
// that calls `wait`.
class CompletionPort {
 public:
  explicit CompletionPort(bool for_loop = true) {
    if (for_loop) doorbell_.emplace();
  }

  int fd() const { return doorbell_->fd(); }
  bool wait(double seconds, bool watch) { return bell_.wait(seconds, watch); }
  void ring() { doorbell_ ? doorbell_->ring() : bell_.ring(); }

  // Sends each request to its own port, and empties the list.
  static void deliver(RequestList& requests) noexcept {
    while (requests.size() > 0) {
      std::shared_ptr<CompletionPort> port = requests.first().port;
      RequestList own;
      while (requests.size() > 0 && requests.first().port == port) requests.pass_first_to(own);
      port->post(own);
    }
  }

  // Replaces `requests` with those that have arrived.
  void collect(std::vector<RequestPtr>& requests) noexcept {
    requests.clear();
    // First, so that a request which comes too late for this rings again.
    doorbell_ ? doorbell_->clear() : bell_.clear();
    RequestList taken;
    try {
      std::lock_guard lock(mutex_);
      requests.reserve(arrived_.size());
      arrived_.pass_all_to(taken);
    } catch (const std::bad_alloc&) {
      ring();
    }
    while (taken.size() > 0) requests.push_back(taken.take());
  }

  // The loop is gone. Requests refer to their port, so it must let go of them.
  void close() {
    RequestList dropped;
    std::lock_guard lock(mutex_);
    closed_ = true;
    arrived_.pass_all_to(dropped);
  }

 private:
  void post(RequestList& requests) {
    bool was_empty;
    {
      std::lock_guard lock(mutex_);
      if (closed_) return;
      was_empty = arrived_.size() == 0;
      requests.pass_all_to(arrived_);
    }
    if (was_empty) ring();
  }

  std::optional<Doorbell> doorbell_;
  ThreadBell bell_;
  std::mutex mutex_;
  RequestList arrived_;
  bool closed_ = false;
};

}  // namespace asyncnnfw
