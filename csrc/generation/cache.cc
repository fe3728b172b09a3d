#include "generation/cache.h"

#include <numeric>

namespace asyncnnfw::generation {
namespace {

// The least width from `tokens` up at which every lane is a whole number of pages.
int64_t whole_pages(const std::vector<CacheTensor>& tensors, int64_t tokens) {
  size_t page = page_size(), common = page;
  for (const CacheTensor& tensor : tensors) common = std::gcd(common, tensor.token_bytes());
  int64_t unit = page / common;
  return (tokens + unit - 1) / unit * unit;
}

}  // namespace

Cache::Cache(SharedHeap& heap, const std::vector<CacheTensor>& tensors, int slots,
             int64_t most_tokens)
    : grid(heap, tensors, slots, whole_pages(tensors, most_tokens)) {
  for (int row = 0; row < slots; ++row) slots_.push_back({.row = row, .stamp = ++stamps_});
}

int64_t Cache::total_held() const {
  int64_t total = 0;
  for (const Slot& slot : slots_) total += slot.held;
  return total;
}

void Cache::set_held(int slot, int64_t tokens) {
  slots_[slot].held = tokens;
  slots_[slot].stamp = ++stamps_;
}

void Cache::release(int slot) noexcept {
  grid.discard({row(slot)}, grid.width());
  set_held(slot, 0);
}

int64_t Cache::line_up(std::span<const int> wanted) {
  std::vector<Slot*> by_row(slots_.size());
  std::vector<bool> is_wanted(slots_.size());
  for (Slot& slot : slots_) by_row[slot.row] = &slot;
  for (int slot : wanted) is_wanted[row(slot)] = true;

  // A wanted row inside the range saves a move, and any other row inside it costs one.
  auto gain = [&](int64_t row) { return (by_row[row]->held + 1) * (is_wanted[row] ? 1 : -1); };
  int64_t count = wanted.size(), first = 0;
  for (int64_t start = 1, sum = 0, best = 0; start + count <= std::ssize(slots_); ++start) {
    sum += gain(start + count - 1) - gain(start - 1);
    if (sum > best) best = sum, first = start;
  }

  int64_t gap = first;
  for (int slot : wanted) {
    if (row(slot) >= first && row(slot) < first + count) continue;
    while (is_wanted[gap]) ++gap;
    trade_rows(slots_[slot], *by_row[gap++]);
  }
  return first;
}

void Cache::trade_rows(Slot& a, Slot& b) {
  Slot &longer = a.held > b.held ? a : b, &shorter = a.held > b.held ? b : a;
  int64_t both = shorter.held, rest = longer.held - both;
  grid.exchange(a.row, b.row, both);
  grid.copy({shorter.row, both}, grid, {longer.row, both}, rest);
  grid.discard({longer.row, both}, rest);
  std::swap(a.row, b.row);
}

}  // namespace asyncnnfw::generation
