#pragma once

#include <iterator>
#include <mutex>
#include <span>
#include <vector>

#include "scheduler/request.h"
#include "support/platform.h"

namespace asyncnnfw {

// Carries requests back to one event loop, which watches `fd`. However many arrive before the loop
// looks, it is woken once.
class CompletionPort {
 public:
  int fd() const { return doorbell_.fd(); }
  void ring() const { doorbell_.ring(); }

  // Sends each request to its own port, and empties the list.
  static void deliver(std::vector<RequestPtr>& requests) {
    for (auto first = requests.begin(); first != requests.end();) {
      std::shared_ptr<CompletionPort> port = (*first)->port;
      auto last = std::find_if(first, requests.end(), [&](auto& r) { return r->port != port; });
      port->post({first, last});
      first = last;
    }
    requests.clear();
  }

  // Replaces `requests` with those that have arrived.
  void collect(std::vector<RequestPtr>& requests) {
    requests.clear();
    doorbell_.clear();  // First, so that a request which misses the swap rings again.
    std::lock_guard lock(mutex_);
    requests.swap(arrived_);
  }

  // The loop is gone. Requests refer to their port, so it must let go of them.
  void close() {
    std::vector<RequestPtr> dropped;
    std::lock_guard lock(mutex_);
    closed_ = true;
    dropped.swap(arrived_);
  }

 private:
  void post(std::span<RequestPtr> requests) {
    bool was_empty;
    {
      std::lock_guard lock(mutex_);
      if (closed_) return;
      was_empty = arrived_.empty();
      std::ranges::move(requests, std::back_inserter(arrived_));
    }
    if (was_empty) doorbell_.ring();
  }

  Doorbell doorbell_;
  std::mutex mutex_;
  std::vector<RequestPtr> arrived_;
  bool closed_ = false;
};

}  // namespace asyncnnfw
