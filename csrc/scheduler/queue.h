#pragma once

#include <functional>
#include <map>

#include "scheduler/request.h"

namespace asyncnnfw {

// Requests by priority, and by arrival within a priority. The links live in the requests, so that
// adding one and removing one from anywhere cost the same at any depth.
class RequestQueue {
 public:
  RequestQueue() { levels_[0]; }
  RequestQueue(const RequestQueue&) = delete;
  ~RequestQueue() {
    while (Request* request = first()) remove(*request);
  }

  void push(RequestPtr pointer) {
    Request& request = *pointer;
    Level& level = level_for(request);
    // Only a deferred request can arrive after its turn.
    Request* previous = level.last;
    while (previous && previous->turn > request.turn) previous = previous->previous;
    Request*& link = previous ? previous->next : level.first;
    request.previous = previous;
    request.next = link;
    (link ? link->previous : level.last) = &request;
    link = &request;
    request.queue = this;
    request.queued_self = std::move(pointer);
    ++size_;
    rows_ += request.rows_left();
    bytes_ += request.bytes;
  }

  RequestPtr remove(Request& request) {
    auto entry = levels_.find(request.priority);
    Level& level = entry->second;
    (request.previous ? request.previous->next : level.first) = request.next;
    (request.next ? request.next->previous : level.last) = request.previous;
    // The default level stays, to spare the usual case an allocation.
    if (!level.first && request.priority != 0) levels_.erase(entry);
    request.queue = nullptr;
    --size_;
    rows_ -= request.rows_left();
    bytes_ -= request.bytes;
    return std::move(request.queued_self);
  }

  // The request's next `rows` rows. It keeps its place until it has none left.
  Slice take(Request& request, int64_t rows) {
    int64_t first_row = request.rows_taken;
    request.rows_taken += rows;
    rows_ -= rows;
    return {request.rows_left() > 0 ? request.queued_self : remove(request), first_row, rows};
  }

  Request* first() const { return first_from(levels_.begin()); }
  Request* next(const Request& request) const {
    return request.next ? request.next : first_from(levels_.upper_bound(request.priority));
  }

  size_t size() const { return size_; }
  int64_t rows() const { return rows_; }
  size_t bytes() const { return bytes_; }

 private:
  struct Level {
    Request *first = nullptr, *last = nullptr;
  };
  using Levels = std::map<int64_t, Level, std::greater<>>;

  // Workers call this too, and must not throw. With no memory for a new level, the request loses
  // its priority instead.
  Level& level_for(Request& request) noexcept {
    try {
      return levels_[request.priority];
    } catch (const std::bad_alloc&) {
      return levels_[request.priority = 0];
    }
  }

  Request* first_from(Levels::const_iterator entry) const {
    for (; entry != levels_.end(); ++entry) {
      if (entry->second.first) return entry->second.first;
    }
    return nullptr;
  }

  Levels levels_;
  size_t size_ = 0, bytes_ = 0;
  int64_t rows_ = 0;
};

}  // namespace asyncnnfw
