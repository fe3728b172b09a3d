#pragma once

#include <deque>

#include "generation/sampling.h"
#include "scheduler/request.h"

namespace asyncnnfw::generation {

enum class Finish { none, stop, length };

// A request for tokens. It goes to its port whenever it has news: a token, or its end. That uses
// its `ending` entry, which is sent again only after Scheduler::acknowledge.
struct Stream : Request {
  // Set by the caller before it submits.
  std::vector<int32_t> tokens;  // The prompt. From then on it is the worker's, which adds to it.
  int64_t max_tokens = 0;
  Sampling sampling;
  bool ignore_eos = false;
  std::string
      cache_key;  // It reuses the cache only of streams with the same one, unless it is empty.

  int64_t prompt_length = 0;       // Set by Scheduler::submit.
  int64_t counted = 0;             // The worker has counted so much of the prompt.
  std::atomic<int64_t> reused{0};  // Tokens of the prompt that were not computed.

  // Guarded by the scheduler's mutex. Once `ended` is true, `finish` and `error` do not change.
  std::deque<int32_t> unread;
  Finish finish = Finish::none;
  bool announced = false;  // Its entry is on its way.
  bool paused = false;     // Its reader is too far behind.
  bool started = false;
};

using StreamPtr = std::shared_ptr<Stream>;

}  // namespace asyncnnfw::generation
