#pragma once

#include <vector>

#include "support/shared_heap.h"
#include "support/tensor.h"

namespace asyncnnfw::generation {

// One tensor of a decoder's cache. Its shape is [rows, heads, tokens, size].
struct CacheTensor {
  DType dtype = DType::f32;
  int64_t heads = 0, size = 0;

  size_t token_bytes() const { return size * item_size(dtype); }  // In one head.
};

// All of a cache's tensors, for some rows. Only what is touched takes memory.
//
// A lane is one head of one tensor in one row. Its tokens are adjacent.
class Grid {
 public:
  // A token's place.
  struct Spot {
    int64_t row = 0, position = 0;
  };

  Grid(SharedHeap& heap, std::vector<CacheTensor> tensors, int64_t rows, int64_t most_width);

  // Sets the tokens in each lane, which moves all lanes but each tensor's first.
  void reshape(int64_t width) { width_ = width; }
  int64_t width() const { return width_; }
  size_t token_bytes() const { return token_bytes_; }  // In all lanes of a row.
  TensorView view(size_t tensor, int64_t first_row, int64_t rows) const;

  void copy(Spot to, const Grid& source, Spot from, int64_t tokens);
  void exchange(int64_t row, int64_t other_row, int64_t tokens);
  void zero(Spot spot, int64_t tokens);
  // These two use `tokens * token_bytes()` of packed memory.
  void save(Spot spot, int64_t tokens, std::byte* packed) const;
  void restore(Spot spot, int64_t tokens, const std::byte* packed);

  // Gives back the memory of so many tokens. No later token of the row may be in use. It does
  // nothing unless lanes are a whole number of pages.
  void discard(Spot spot, int64_t tokens) noexcept;
  // Gives back all memory that `rows * width <= tokens` would not use.
  void discard_beyond(int64_t tokens) noexcept;

 private:
  struct Lane {
    size_t tensor;
    int64_t head;
    size_t token_bytes;
  };
  std::byte* at(const Lane& lane, Spot spot) const;

  const std::vector<CacheTensor> tensors_;
  const std::vector<size_t> starts_;  // Each tensor's offset, and then the end.
  std::byte* const memory_;
  std::vector<Lane> lanes_;  // They make up one row.
  size_t token_bytes_ = 0;
  int64_t width_;
};

}  // namespace asyncnnfw::generation
