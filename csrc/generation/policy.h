// What each step of a generator computes. It depends on its arguments alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "generation/method.h"

namespace asyncnnfw::generation {

// The most tokens of a prompt in one step. Streams that are past their prompts get a step whenever
// so many have gone by.
inline constexpr int64_t kPiece = 64;
// After so many pieces, a prompt lets the others of its priority go first.
inline constexpr int kPiecesInTurn = 4;
// The padding that a copied batch may have, in tokens, beyond as much again as its own.
inline constexpr int64_t kFreePadding = 1024;

// A slot, as the policy sees it.
struct SlotState {
  int64_t held = 0;     // Tokens in the cache.
  int64_t pending = 0;  // Tokens to compute. It is 0 for a slot that must not run now.
  int64_t priority = 0;

  // Kept by `join` and `move_line`.
  uint64_t place = 0;  // In line. The lowest goes first.
  int64_t waited = 0;  // Tokens of other streams' prompts since its last step.
  int pieces = 0;      // Since it last went to the back of the line.
};

struct Step {
  std::vector<int> slots;  // Ascending. Empty if nothing can run.
  int64_t tokens = 0;      // For each of them.
};

// Puts a new stream at the back of the line.
void join(std::span<SlotState> slots, int slot, int64_t priority);
Step choose_step(std::span<const SlotState> slots, const Method& method);
// Updates the line for a step that is about to run.
void move_line(std::span<SlotState> slots, const Step& step);

}  // namespace asyncnnfw::generation
