#include "generation/stepper.h"

#include <cmath>

namespace asyncnnfw::generation {
namespace {

// A stream with no key has a scope of its own, for coming back after it has lost its slot.
Prefixes::Scope scope_of(const Stream& stream) {
  return {stream.cache_key, stream.cache_key.empty() ? stream.turn : 0};
}

}  // namespace

Stepper::Stepper(std::unique_ptr<Decoder> decoder, std::vector<int32_t> end_tokens,
                 size_t reuse_bytes)
    : decoder_(std::move(decoder)),
      end_tokens_(std::move(end_tokens)),
      prefixes_(decoder_->cache, reuse_bytes),
      occupants_(decoder_->cache.slots()),
      states_(occupants_.size()) {}

std::vector<Stepper::Outcome> Stepper::plan(std::span<const Running> running) {
  for (int slot = 0; slot < std::ssize(occupants_); ++slot) {
    bool stays = std::ranges::find(running, occupants_[slot], &Running::stream) != running.end();
    if (occupants_[slot] && !stays) vacate(slot);
  }
  for (const auto& [stream, paused] : running) {
    int slot = std::ranges::find(occupants_, stream) - occupants_.begin();
    if (slot == std::ssize(occupants_)) {
      slot = std::ranges::find(occupants_, StreamPtr()) - occupants_.begin();
      occupants_[slot] = stream;
      join(states_, slot, stream->priority);
    }
    // It looks before every step, since another stream may be computing the same beginning.
    recall(slot);
    SlotState& state = states_[slot];
    state.held = decoder_->cache.held(slot);
    state.pending = paused ? 0 : std::ssize(stream->tokens) - state.held;
    if (decoder_->method.retraces) {
      int64_t rest_of_prompt = stream->prompt_length - state.held;
      state.pending = std::min(state.pending, std::max<int64_t>(rest_of_prompt, 1));
    }
  }
  rest_debtors();
  step_ = choose_step(states_, decoder_->method);
  std::vector<Outcome> outcomes;
  for (int slot : step_.slots) outcomes.push_back({occupants_[slot]});
  if (!outcomes.empty()) move_line(states_, step_);
  return outcomes;
}

void Stepper::rest_debtors() {
  double least = INFINITY;
  for (size_t slot = 0; slot < states_.size(); ++slot) {
    if (states_[slot].pending) least = std::min(least, occupants_[slot]->debt);
  }
  for (size_t slot = 0; slot < states_.size(); ++slot) {
    // What held up nobody who owed less is forgiven.
    if (states_[slot].pending && (occupants_[slot]->debt -= least) > kMostDebt) {
      states_[slot].pending = 0;
    }
  }
}

void Stepper::vacate(int slot) {
  const Stream& stream = *occupants_[slot];
  if (!stream.cache_key.empty() || !stream.ended) {
    prefixes_.remember(slot, scope_of(stream), stream.tokens);
  }
  decoder_->release(slot);
  occupants_[slot].reset();
  states_[slot] = {};
}

void Stepper::recall(int slot) {
  std::span<const int32_t> tokens = occupants_[slot]->tokens;
  if (std::ssize(tokens) - decoder_->cache.held(slot) <= 1) return;
  // The last one gives the logits.
  prefixes_.recall(slot, scope_of(*occupants_[slot]), tokens.first(tokens.size() - 1));
  count_prompt(slot, true);
}

void Stepper::count_prompt(int slot, bool reused) {
  Stream& stream = *occupants_[slot];
  int64_t more = std::min(decoder_->cache.held(slot), stream.prompt_length) - stream.counted;
  if (more <= 0) return;
  stream.counted += more;
  tally.prompt_tokens += more;
  if (!reused) return;
  stream.reused += more;
  tally.reused_tokens += more;
}

void Stepper::run(std::span<Outcome> outcomes, int threads, std::stop_token stop) noexcept {
  decoder_->use_threads(threads);
  run_together(step_.slots, outcomes, stop);
}

// A step that fails leaves the cache as it was, so its halves can be tried until the stream at
// fault runs alone.
void Stepper::run_together(std::span<const int> slots, std::span<Outcome> outcomes,
                           std::stop_token stop) noexcept {
  try {
    std::vector<Decoder::Row> rows;
    for (int slot : slots) {
      auto next = occupants_[slot]->tokens.begin() + decoder_->cache.held(slot);
      rows.push_back({slot, {next, next + step_.tokens}});
    }
    RunRecord& record = tally.runs.emplace_back(RunRecord{.rows = std::ssize(slots)});
    Time start = Clock::now();
    decoder_->step(rows, stop);
    record.seconds = seconds_between(start, Clock::now());
    for (const StreamPtr& stream : occupants_) {
      if (stream) stream->debt = std::max(stream->debt - kChoosingShare * record.seconds, 0.0);
    }
  } catch (...) {
    if (stop.stop_requested()) return;
    size_t half = slots.size() / 2;
    if (half == 0) {
      outcomes[0].error = current_error(ErrorKind::inference).for_a_caller();
      return;
    }
    run_together(slots.first(half), outcomes.first(half), stop);
    run_together(slots.subspan(half), outcomes.subspan(half), stop);
    return;
  }
  for (size_t i = 0; i < slots.size(); ++i) conclude(slots[i], decoder_->logits(i), outcomes[i]);
}

void Stepper::conclude(int slot, std::span<const float> logits, Outcome& outcome) noexcept try {
  Stream& stream = *outcome.stream;
  count_prompt(slot, false);
  bool caught_up = decoder_->cache.held(slot) == std::ssize(stream.tokens);
  Time start = Clock::now();
  std::optional<int32_t> token = caught_up ? choose(stream, logits) : sample(logits, {}, 0);
  if (!token) {
    decoder_->release(slot);  // So that no other stream reuses it.
    throw Error(ErrorKind::inference, "the model gave NaN or infinite logits for this stream");
  }
  if (step_.tokens > 1 && !stream.cache_key.empty()) {
    prefixes_.remember(slot, scope_of(stream), stream.tokens);
  }
  if (!caught_up) return;
  add(*token, logits, outcome);
  if (stream.constraint) stream.debt += seconds_between(start, Clock::now());
} catch (...) {
  outcome.error = current_error(ErrorKind::inference);
}

std::optional<int32_t> Stepper::choose(Stream& stream, std::span<const float> logits) {
  if (stream.adjustments.any() || stream.constraint) {
    adjusted_.assign(logits.begin(), logits.end());
    adjust(adjusted_, stream.adjustments, stream.tokens, stream.prompt_length);
    if (stream.constraint) stream.constraint->restrict(adjusted_);
    logits = adjusted_;
  }
  return sample(logits, stream.sampling, std::ssize(stream.tokens) - stream.prompt_length);
}

void Stepper::add(int32_t token, std::span<const float> logits, Outcome& outcome) const {
  Stream& stream = *outcome.stream;
  bool is_end = std::ranges::count(end_tokens_, token);
  bool is_over =
      stream.constraint ? stream.constraint->accept(token) : is_end && !stream.ignore_eos;
  if ((is_over && is_end) || std::ranges::count(stream.stop_tokens, token)) {
    outcome.end_token = token;
    outcome.finish = Finish::stop;
    return;
  }
  stream.tokens.push_back(token);
  outcome.token = {token};
  if (stream.top_logprobs >= 0)
    outcome.token->logprobs = logprobs(logits, token, stream.top_logprobs);
  if (std::ssize(stream.tokens) - stream.prompt_length == stream.max_tokens) {
    outcome.finish = Finish::length;
  }
  if (is_over) outcome.finish = Finish::stop;
}

}  // namespace asyncnnfw::generation
