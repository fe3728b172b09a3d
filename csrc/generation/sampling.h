#pragma once

#include <cstdint>
#include <optional>
#include <span>

namespace asyncnnfw::generation {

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

}  // namespace asyncnnfw::generation
