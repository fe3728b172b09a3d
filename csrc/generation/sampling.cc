#include "generation/sampling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>
#include <vector>

namespace asyncnnfw::generation {
namespace {

// The step and the mixing function of SplitMix64.
uint64_t hash(uint64_t key, uint64_t index) {
  uint64_t x = key + (index + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

std::optional<int32_t> likeliest(std::span<const float> logits) {
  int32_t best = 0;
  float highest = -INFINITY;
  for (size_t id = 0; id < logits.size(); ++id) {
    if (logits[id] <= highest) [[likely]]
      continue;
    if (!std::isfinite(logits[id])) return std::nullopt;
    best = id;
    highest = logits[id];
  }
  return std::isfinite(highest) ? std::optional(best) : std::nullopt;
}

// Each token's log probability, less that of the likeliest.
struct Scores {
  std::span<const float> logits;
  double highest, temperature;

  double operator[](int32_t id) const { return (logits[id] - highest) / temperature; }
  bool operator()(int32_t a, int32_t b) const {  // Whether `a` ranks first.
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  }
};

// Keeps the fewest tokens whose probabilities add up to `top_p`.
void keep_nucleus(std::vector<int32_t>& ids, const Scores& scores, double top_p) {
  double total = 0;
  for (int32_t id : ids) total += std::exp(static_cast<float>(scores[id]));
  // Tokens below this add up to less than what is left out, so they need no sorting.
  double least = std::log((1 - top_p) * total / ids.size());
  std::erase_if(ids, [&](int32_t id) { return scores[id] < std::min(least, 0.0); });
  std::ranges::sort(ids, scores);
  size_t count = 0;
  for (double sum = 0; count < ids.size() && (count == 0 || sum < top_p * total);) {
    sum += std::exp(static_cast<float>(scores[ids[count++]]));
  }
  ids.resize(count);
}

}  // namespace

void adjust(std::span<float> logits, const Adjustments& adjustments,
            std::span<const int32_t> tokens, int64_t prompt_length) {
  if (double penalty = adjustments.repetition_penalty; penalty != 1) {
    std::vector<bool> seen(logits.size());
    for (int32_t id : tokens) {
      if (!seen[id]) logits[id] *= logits[id] < 0 ? penalty : 1 / penalty;
      seen[id] = true;
    }
  }
  std::vector<bool> seen(logits.size());
  for (int32_t id : tokens.subspan(prompt_length)) {
    logits[id] -= adjustments.frequency_penalty + (seen[id] ? 0 : adjustments.presence_penalty);
    seen[id] = true;
  }
  for (auto [id, bias] : adjustments.bias) logits[id] += bias;
}

Logprobs logprobs(std::span<const float> logits, int32_t chosen, int count) {
  Scores scores{logits, std::ranges::max(logits), 1};
  double total = 0;
  std::vector<int32_t> best;
  for (int32_t id = 0; id < std::ssize(logits); ++id) {
    total += std::exp(static_cast<float>(scores[id]));
    if (std::ssize(best) == count && (count == 0 || !scores(id, best.back()))) continue;
    best.insert(std::ranges::upper_bound(best, id, scores), id);
    if (std::ssize(best) > count) best.pop_back();
  }
  best.insert(best.begin(), chosen);
  Logprobs result;
  for (int32_t id : best) result.emplace_back(id, scores[id] - std::log(total));
  return result;
}

std::optional<int32_t> sample(std::span<const float> logits, const Sampling& sampling,
                              int64_t position) {
  std::optional<int32_t> best = likeliest(logits);
  if (!best || sampling.temperature == 0) return best;
  Scores scores{logits, logits[*best], sampling.temperature};

  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(ids)) {
    std::ranges::partial_sort(ids, ids.begin() + sampling.top_k, scores);
    ids.resize(sampling.top_k);
  }
  if (sampling.top_p < 1) keep_nucleus(ids, scores, sampling.top_p);

  uint64_t key = hash(hash(sampling.seed, 0), position);
  double highest = -INFINITY;
  for (int32_t id : ids) {
    uint64_t bits = hash(key, id) >> 12 | 1;
    // The noise is below -log(uniform). That bound spares most tokens two logarithms.
    if (scores[id] + (std::countl_zero(bits) - 11) * std::numbers::ln2 <= highest) continue;
    double uniform = bits * 0x1p-52;
    double sum = scores[id] - std::log(-std::log1p(-uniform));
    if (sum > highest) highest = sum, best = id;
  }
  return best;
}

}  // namespace asyncnnfw::generation
