#pragma once

#include <deque>

#include "generation/sampling.h"
#include "scheduler/request.h"

namespace asyncnnfw::generation {

enum class Finish { none, stop, length };

struct Token {
  int32_t id = 0;
  Logprobs logprobs = {};  // Empty unless the stream asks for them.
};

// A request for tokens. It goes to its port whenever it has news: a token, or its end. That uses
// its `ending` entry, which is sent again only after Scheduler::acknowledge.
struct Stream : Request {
  // Set by the caller before it submits.
  std::vector<int32_t> tokens;  // The prompt. From then on it is the worker's, which adds to it.
  int64_t max_tokens = 0;
  Adjustments adjustments;
  std::unique_ptr<Constraint> constraint;  // If there is one, it decides where the answer ends.
  Sampling sampling;
  int top_logprobs = -1;  // Below 0, its tokens have no logprobs at all.
  bool ignore_eos = false;
  std::vector<int32_t> stop_tokens;
  // It reuses the cache only of streams with the same key, unless that is empty.
  std::string cache_key;

  int64_t prompt_length = 0;       // Set by Scheduler::submit.
  int64_t counted = 0;             // The worker has counted so much of the prompt.
  double debt = 0;                 // The worker's. See kChoosingShare.
  std::atomic<int64_t> reused{0};  // Tokens of the prompt that were not computed.

  // Guarded by the scheduler's mutex. Once `ended` is true, `error` and these do not change.
  Finish finish = Finish::none;
  std::optional<int32_t> end_token;
  std::optional<double> first_token_seconds;  // Since its arrival, as `total_seconds` is.
  double total_seconds = 0;

  // Guarded by the scheduler's mutex.
  std::deque<Token> unread;
  bool announced = false;  // Its entry is on its way.
  bool paused = false;     // Its reader is too far behind.
  bool started = false;
};

using StreamPtr = std::shared_ptr<Stream>;

}  // namespace asyncnnfw::generation
