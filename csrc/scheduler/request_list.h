#pragma once

#include <utility>

#include "scheduler/request.h"

namespace asyncnnfw {

// Requests on their way to their callers, in order. The links live in the requests, so that no lack
// of memory can keep one from arriving.
class RequestList {
 public:
  RequestList() = default;
  RequestList(const RequestList&) = delete;
  ~RequestList() {
    while (size_ > 0) take();
  }

  size_t size() const { return size_; }
  const Request& first() const { return *first_->request; }

  // `which` is one of the request's own entries, and each is sent once.
  void add(RequestPtr request, ListEntry Request::* which) {
    ListEntry& entry = *request.*which;
    entry.request = std::move(request);
    link(entry);
  }
  RequestPtr take() { return std::move(unlink().request); }
  void pass_first_to(RequestList& other) { other.link(unlink()); }
  void pass_all_to(RequestList& other) {
    if (size_ == 0) return;
    (other.size_ > 0 ? other.last_->next : other.first_) = first_;
    other.last_ = last_;
    other.size_ += std::exchange(size_, 0);
  }

 private:
  void link(ListEntry& entry) {
    (size_++ > 0 ? last_->next : first_) = &entry;
    last_ = &entry;
  }
  ListEntry& unlink() {
    --size_;
    return *std::exchange(first_, first_->next);
  }

  ListEntry *first_ = nullptr, *last_ = nullptr;  // They mean nothing while it is empty.
  size_t size_ = 0;
};

}  // namespace asyncnnfw
