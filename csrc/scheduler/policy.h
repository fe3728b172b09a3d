// Which requests make the next batch. A function of the queue and the time: no threads, no clock.
#pragma once

#include <limits>
#include <vector>

#include "scheduler/layout.h"
#include "scheduler/queue.h"

namespace asyncnnfw {

inline constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

// How one device batches. asyncnnfw/_opening/ derives it from trials at open.
struct DevicePolicy {
  bool merge = false;  // Whether requests may share a batch.
  int64_t max_rows = kUnlimited;
  // The limit to start with, while a SizeChooser learns one up to `max_rows`. With 0 none is
  // learned.
  int64_t first_limit = 0;
  // The row counts that the engine should see, ascending; empty for any. A batch between two of
  // them is cut to the lower or filled to the higher.
  std::vector<int64_t> sizes;
  // The work that a batch may hold, and that of an element of each input; empty for no limit.
  // So long rows make smaller batches.
  double max_seconds = 0;
  std::vector<double> element_seconds;
  bool pad = false;
  // Input elements that cost less to compute than a run of one's own does to start. A request may
  // bring that much waste to a batch, as padding or as filler.
  int64_t free_elements = 0;
  // The lengths that the engine should see, ascending; empty for any. See `lengthened`.
  std::vector<int64_t> lengths;
  double max_delay = 0;
  // The threads that a run may have, ascending. With several, the first is 1: see ThreadChooser.
  std::vector<int> threads = {1};
  double seconds = 0;  // What a lone request took, or 0 if that is not known. See Ranking.

  // The rows that the engine gets for a batch of `rows`.
  int64_t filled(int64_t rows) const;
};

struct Choice {
  struct Part {
    Request* request;
    int64_t rows;
  };
  std::vector<Part> parts;        // The batch, in which the first request leads.
  std::vector<Request*> expired;  // Found past their deadline on the way.
  Time ready_at = kNever;         // With no parts: when to ask again, if nothing changes.
};

// `free_workers` counts those that will divide the queue between them, and `hurry` ends any delay.
// Looks at a bounded number of live requests, however deep the queue is.
void choose(const RequestQueue& queue, const BatchLayout& layout, const DevicePolicy& policy,
            Time now, int free_workers, bool hurry, Choice& choice);

}  // namespace asyncnnfw
