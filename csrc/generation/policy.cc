#include "generation/policy.h"

#include <algorithm>

namespace asyncnnfw::generation {
namespace {

// Whether it adds one token to a past, which is all that a shared step can do.
bool is_decoding(const SlotState& slot, const Method& method) {
  return slot.held > 0 && slot.pending > 0 && (slot.pending == 1 || !method.pieces);
}

uint64_t back_of_line(std::span<const SlotState> slots) {
  return std::ranges::max(slots, {}, &SlotState::place).place + 1;
}

// The leader, and those of the others that may share its step.
std::vector<int> companions(std::span<const SlotState> slots, std::vector<int> decoding, int leader,
                            const Method& method) {
  if (method.sharing == Sharing::none) return {leader};
  auto distance = [&](int slot) { return std::abs(slots[slot].held - slots[leader].held); };
  if (method.sharing == Sharing::equal_lengths) {
    std::erase_if(decoding, distance);
    return decoding;
  }
  if (method.in_place) return decoding;  // Padding then costs nothing.

  std::ranges::stable_sort(decoding, {},
                           [&](int slot) { return slot == leader ? -1 : distance(slot); });
  std::vector<int> chosen;
  int64_t own = 0, width = 0;
  for (int slot : decoding) {
    int64_t held = slots[slot].held, wider = std::max(width, held);
    if (wider * (std::ssize(chosen) + 1) > 2 * (own + held) + kFreePadding) continue;
    chosen.push_back(slot);
    own += held;
    width = wider;
  }
  std::ranges::sort(chosen);
  return chosen;
}

}  // namespace

void join(std::span<SlotState> slots, int slot, int64_t priority) {
  slots[slot] = {.priority = priority, .place = back_of_line(slots)};
}

Step choose_step(std::span<const SlotState> slots, const Method& method) {
  std::vector<int> decoding, prompts;
  for (int slot = 0; slot < std::ssize(slots); ++slot) {
    if (slots[slot].pending == 0) continue;
    (is_decoding(slots[slot], method) ? decoding : prompts).push_back(slot);
  }
  if (!decoding.empty()) {
    int leader = std::ranges::min(decoding, {}, [&](int slot) { return slots[slot].place; });
    if (prompts.empty() || slots[leader].waited >= kPiece) {
      return {companions(slots, std::move(decoding), leader, method), 1};
    }
  }
  if (prompts.empty()) return {};
  int first = std::ranges::min(prompts, [&](int a, int b) {
    return slots[a].priority != slots[b].priority ? slots[a].priority > slots[b].priority
                                                  : slots[a].place < slots[b].place;
  });
  return {{first}, method.pieces ? std::min(slots[first].pending, kPiece) : slots[first].pending};
}

void move_line(std::span<SlotState> slots, const Step& step) {
  if (step.tokens > 1 || slots[step.slots[0]].held == 0) {
    for (SlotState& slot : slots) slot.waited += step.tokens;
  }
  uint64_t back = back_of_line(slots);
  for (int index : step.slots) {
    SlotState& slot = slots[index];
    slot.waited = 0;
    if (step.tokens > 1 && slot.pending > step.tokens + 1 && ++slot.pieces < kPiecesInTurn)
      continue;
    slot.place = back++;
    slot.pieces = 0;
  }
}

}  // namespace asyncnnfw::generation
