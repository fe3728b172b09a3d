#pragma once

#include "generation/grid.h"

namespace asyncnnfw::generation {

// The keys and values of the tokens that each stream has had computed.
//
// A stream keeps one slot while it runs. The slot's row of the grid may change, since an engine
// that works in place needs the rows of a batch to be adjacent.
class Cache {
 public:
  Cache(SharedHeap& heap, const std::vector<CacheTensor>& tensors, int slots, int64_t most_tokens);

  int slots() const { return slots_.size(); }
  int64_t held(int slot) const { return slots_[slot].held; }
  int64_t total_held() const;
  int64_t row(int slot) const { return slots_[slot].row; }
  // Changes whenever the slot's tokens do, and is never the same for two slots.
  uint64_t stamp(int slot) const { return slots_[slot].stamp; }

  // Call once the slot's row has been written up to there.
  void set_held(int slot, int64_t tokens);
  void release(int slot) noexcept;
  // Makes the rows of these slots adjacent, moving as few tokens as it can. Returns the first.
  int64_t line_up(std::span<const int> slots);

  Grid grid;

 private:
  struct Slot {
    int64_t row, held = 0;
    uint64_t stamp = 0;
  };
  void trade_rows(Slot& a, Slot& b);

  std::vector<Slot> slots_;
  uint64_t stamps_ = 0;
};

}  // namespace asyncnnfw::generation
