#pragma once

#include "generation/decoder.h"
#include "generation/policy.h"
#include "generation/prefixes.h"
#include "generation/stream.h"
#include "scheduler/stats.h"

namespace asyncnnfw::generation {

// Choosing a token holds up all streams, and an intricate grammar can make it slow. So a stream's
// choices may take this share of the time of the steps. One that is further ahead than
// kMostDebt seconds sits out steps, while there are others to run.
inline constexpr double kChoosingShare = 0.05;
inline constexpr double kMostDebt = 0.005;

// What a generator's worker does without the scheduler's mutex: it keeps streams in slots, runs
// steps and samples. Only that thread uses it.
class Stepper {
 public:
  struct Running {
    StreamPtr stream;
    bool paused = false;
  };
  // What a step gave a stream. A piece of a prompt gives none of these.
  struct Outcome {
    StreamPtr stream;
    std::optional<Token> token = {};
    std::optional<int32_t> end_token = {};
    Finish finish = Finish::none;
    std::optional<Error> error = {};
  };
  // What has been done since the scheduler last took this.
  struct Tally {
    uint64_t prompt_tokens = 0, reused_tokens = 0;
    std::vector<RunRecord> runs;
  };

  Stepper(std::unique_ptr<Decoder> decoder, std::vector<int32_t> end_tokens, size_t reuse_bytes);

  // Makes these the streams that have slots, and chooses the next step. Returns its streams.
  std::vector<Outcome> plan(std::span<const Running> running);
  // Runs that step, and fills in what `plan` returned.
  void run(std::span<Outcome> outcomes, int threads, std::stop_token stop) noexcept;

  int64_t held_tokens() const { return decoder_->held_tokens(); }
  size_t reuse_bytes() const { return prefixes_.bytes(); }

  Tally tally;

 private:
  void vacate(int slot);
  void recall(int slot);
  void rest_debtors();
  void count_prompt(int slot, bool reused);
  void run_together(std::span<const int> slots, std::span<Outcome> outcomes,
                    std::stop_token stop) noexcept;
  void conclude(int slot, std::span<const float> logits, Outcome& outcome) noexcept;
  std::optional<int32_t> choose(Stream& stream, std::span<const float> logits);
  void add(int32_t token, std::span<const float> logits, Outcome& outcome) const;

  const std::unique_ptr<Decoder> decoder_;
  const std::vector<int32_t> end_tokens_;
  Prefixes prefixes_;
  // For each slot.
  std::vector<StreamPtr> occupants_;
  std::vector<SlotState> states_;
  Step step_;
  std::vector<float> adjusted_;
};

}  // namespace asyncnnfw::generation
