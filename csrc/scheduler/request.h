#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "support/buffer.h"
#include "support/clock.h"
#include "support/error.h"

namespace asyncnnfw {

class CompletionPort;
class RequestQueue;
struct Request;
using RequestPtr = std::shared_ptr<Request>;

// A request's place in a RequestList.
struct ListEntry {
  RequestPtr request;
  ListEntry* next = nullptr;
};

// How far a request has come. PROGRESS in asyncnnfw/_errors.py has the same order.
enum class Progress { waiting, queued, running };

// Where a request's time went. If its rows ran apart, the batch is the largest of theirs.
struct Timing {
  double queued = 0, computed = 0;  // The seconds before a worker took it, and after.
  int64_t batch_size = 0;
  size_t device = 0;
};

struct Request {
  // Set by the caller before it submits.

  // The caller's own memory. Once the request has left the queue, read it only under a Reading.
  std::vector<TensorView> inputs;
  // Text cannot be borrowed, so its inputs are views of these copies. A batch points into them.
  std::vector<Tensor> texts;
  size_t text_bytes = 0;  // Known before the copies are made.
  int64_t priority = 0;
  // Whether `inputs` has only shapes so far. The caller converts its data once there is room, so
  // that requests waiting for room hold no copies. See Pool::supply.
  bool deferred = false;
  bool alone = false;  // Whether it is of a kind that was not shown to be safe in a batch.
  std::shared_ptr<CompletionPort> port;
  void* owner = nullptr;  // The Python object that waits. Only the port's loop uses it.

  // Set by BatchLayout::measure.
  int64_t rows = 1;
  int64_t row_elements = 0;
  size_t bytes = 0;  // An empty axis counts as 1, because the others may still cost time.
  bool paddable = false;
  // Whether it must run just as it came: no batch axis, no rows, unequal numbers of them,
  // `alone`, or optional inputs, which no analysis or trial has seen.
  bool as_is = false;
  // Whether it has a value of a shared input for each row, so that each row is a run of its own.
  bool row_by_row = false;

  std::atomic<size_t> hash{0};  // KnownFailures keeps its hash of the inputs here.

  // Guarded by the pool's mutex.
  Time arrival, deadline = kNever;
  uint64_t turn = 0;             // Order of arrival.
  int64_t rows_taken = 0;        // By workers, from the front.
  Time first_taken, last_taken;  // When they took some. The clock's start, until then.
  int64_t rows_done = 0;
  RequestQueue* queue = nullptr;
  Request *previous = nullptr, *next = nullptr;
  RequestPtr queued_self;  // The queue's reference.

  // A deferred request goes to its port twice, and may end while it is on its way the first time.
  ListEntry invitation, ending;

  // The outcome, which may be read once `ended` is true. With an `error`, `outputs` may not.
  std::vector<Tensor> outputs;
  std::optional<Error> error;
  Progress progress = Progress::waiting;  // At its end.
  Timing timing;
  std::atomic<bool> ended{false};
  std::mutex rejoin_mutex;  // Guards `outputs` while several workers each hold some of the rows.

  int64_t rows_left() const { return rows - rows_taken; }

  // Call after the end and before giving the inputs back. Waits for one copy at most.
  void wait_for_readers() const {
    while (readers_ > 0) std::this_thread::yield();
  }

  // Permission to read the inputs, which is refused once the request has ended. Each side writes
  // its own flag and then reads the other's, so at least one of them sees both.
  class Reading {
   public:
    explicit Reading(Request& request) : request_(request) {
      ++request.readers_;
      granted_ = !request.ended;
    }
    Reading(const Reading&) = delete;
    ~Reading() { --request_.readers_; }
    explicit operator bool() const { return granted_; }

   private:
    Request& request_;
    bool granted_;
  };

 private:
  std::atomic<int> readers_{0};
};

// Some or all of a request's rows, in a batch.
struct Slice {
  RequestPtr request;
  int64_t first_row = 0, rows = 0;
  std::optional<Error> error = {};
  int64_t batch_size = 0;  // The callers' rows in the last run that had these.

  bool whole() const { return rows == request->rows; }
};

using Batch = std::vector<Slice>;

}  // namespace asyncnnfw
