#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace asyncnnfw::generation {

// Changes to the model's logits, which come before sampling, in this order.
struct Adjustments {
  double repetition_penalty = 1;  // It divides those of the prompt's and the answer's tokens.
  double presence_penalty = 0;    // It comes off those of the answer's tokens.
  double frequency_penalty = 0;   // So does this, for each time that they have come.
  std::vector<std::pair<int32_t, float>> bias;

  bool any() const {
    return repetition_penalty != 1 || presence_penalty || frequency_penalty || !bias.empty();
  }
};

// `tokens` are the prompt and the answer so far.
void adjust(std::span<float> logits, const Adjustments& adjustments,
            std::span<const int32_t> tokens, int64_t prompt_length);

// Says which tokens may come next in one stream. Its methods throw if it cannot go on.
class Constraint {
 public:
  virtual ~Constraint() = default;
  // Makes the logits of all others minus infinity.
  virtual void restrict(std::span<float> logits) = 0;
  // Moves past a token that it has allowed. Returns whether the answer is over.
  virtual bool accept(int32_t token) = 0;
};

// They apply in this order.
struct Sampling {
  double temperature = 0;  // 0 takes the likeliest token.
  int64_t top_k = 0;       // 0 keeps all.
  double top_p = 1;
  uint64_t seed = 0;
};

// Chooses the token for a position of a stream. Gives none if a logit is NaN or plus infinity, or
// all are minus infinity.
//
// Each token gets Gumbel noise that is a hash of the seed, the position and the token, and the
// highest sum wins. So there is no generator whose state another stream could disturb, and rounding
// in the logits changes the choice only where two sums are nearly equal.
std::optional<int32_t> sample(std::span<const float> logits, const Sampling& sampling,
                              int64_t position);

using Logprobs = std::vector<std::pair<int32_t, float>>;

// Gives the log probability of `chosen`, and then those of the `count` likeliest tokens.
Logprobs logprobs(std::span<const float> logits, int32_t chosen, int count);

}  // namespace asyncnnfw::generation
