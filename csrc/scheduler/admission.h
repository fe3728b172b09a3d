#pragma once

#include "scheduler/queue.h"
#include "scheduler/request_list.h"

namespace asyncnnfw {

struct Limits {
  size_t requests = 1024;
  size_t bytes = size_t{1} << 30;
  bool reject = false;  // Otherwise requests wait for room.
};

// The bounded queue, and the requests that wait for room in it. A request moves from `waiting` to
// `ready`, by way of `invited` if its inputs have yet to be converted. The pool's mutex guards all
// of it.
class Admission {
 public:
  explicit Admission(Limits limits) : limits(limits) {}

  // Whether a newcomer could enter now. It never overtakes one that is waiting.
  bool open_to(const Request& request) const { return !waiting.first() && has_room(request); }

  // Lets in as many as fit, in order. Adds to `invitations` those that must first supply data.
  void admit(RequestList& invitations) {
    for (Request* request; (request = waiting.first()) && has_room(*request);) {
      if (request->deferred) invitations.add(request->queued_self, &Request::invitation);
      (request->deferred ? invited : ready).push(waiting.remove(*request));
    }
  }

  // Ask before the request is taken out of its queue.
  Progress progress(const Request& request) const {
    if (request.queue == &waiting) return Progress::waiting;
    return request.queue && request.rows_taken == 0 ? Progress::queued : Progress::running;
  }

  size_t size() const { return waiting.size() + invited.size() + ready.size(); }

  const Limits limits;
  RequestQueue waiting;  // For room.
  RequestQueue invited;  // Their room is held for them.
  RequestQueue ready;    // For a worker.

 private:
  bool has_room(const Request& request) const {
    return ready.size() + invited.size() < limits.requests &&
           ready.bytes() + invited.bytes() + request.bytes <= limits.bytes;
  }
};

}  // namespace asyncnnfw
