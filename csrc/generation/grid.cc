#include "generation/grid.h"

#include <cstring>

namespace asyncnnfw::generation {
namespace {

std::vector<size_t> starts(const std::vector<CacheTensor>& tensors, int64_t rows, int64_t width) {
  std::vector<size_t> starts{0};
  size_t page = page_size();
  for (const CacheTensor& tensor : tensors) {
    size_t bytes = TensorView{tensor.dtype, {rows, tensor.heads, width, tensor.size}}.bytes();
    // The page between tensors is for kernels that read a little too far.
    starts.push_back(starts.back() + (bytes / page + 2) * page);
    if (starts.back() > size_t{1} << 56) throw std::bad_alloc();
  }
  return starts;
}

}  // namespace

Grid::Grid(SharedHeap& heap, std::vector<CacheTensor> tensors, int64_t rows, int64_t most_width)
    : tensors_(std::move(tensors)),
      starts_(starts(tensors_, rows, most_width)),
      memory_(heap.take_lazily(starts_.back())),
      width_(most_width) {
  for (size_t i = 0; i < tensors_.size(); ++i) {
    for (int64_t head = 0; head < tensors_[i].heads; ++head) {
      token_bytes_ += lanes_.emplace_back(Lane{i, head, tensors_[i].token_bytes()}).token_bytes;
    }
  }
}

std::byte* Grid::at(const Lane& lane, Spot spot) const {
  int64_t lanes_before = spot.row * tensors_[lane.tensor].heads + lane.head;
  return memory_ + starts_[lane.tensor] +
         (lanes_before * width_ + spot.position) * lane.token_bytes;
}

TensorView Grid::view(size_t index, int64_t first_row, int64_t rows) const {
  const CacheTensor& tensor = tensors_[index];
  return {tensor.dtype,
          {rows, tensor.heads, width_, tensor.size},
          at({index, 0, tensor.token_bytes()}, {first_row})};
}

void Grid::copy(Spot to, const Grid& source, Spot from, int64_t tokens) {
  for (const Lane& lane : lanes_) {
    std::memcpy(at(lane, to), source.at(lane, from), tokens * lane.token_bytes);
  }
}

void Grid::exchange(int64_t row, int64_t other_row, int64_t tokens) {
  std::byte spare[4096];
  for (const Lane& lane : lanes_) {
    std::byte *a = at(lane, {row}), *b = at(lane, {other_row});
    for (size_t done = 0, all = tokens * lane.token_bytes; done < all; done += sizeof spare) {
      size_t bytes = std::min(all - done, sizeof spare);
      std::memcpy(spare, a + done, bytes);
      std::memcpy(a + done, b + done, bytes);
      std::memcpy(b + done, spare, bytes);
    }
  }
}

void Grid::zero(Spot spot, int64_t tokens) {
  for (const Lane& lane : lanes_) std::memset(at(lane, spot), 0, tokens * lane.token_bytes);
}

void Grid::save(Spot spot, int64_t tokens, std::byte* packed) const {
  for (const Lane& lane : lanes_) {
    packed = std::copy_n(at(lane, spot), tokens * lane.token_bytes, packed);
  }
}

void Grid::restore(Spot spot, int64_t tokens, const std::byte* packed) {
  for (const Lane& lane : lanes_) {
    std::memcpy(at(lane, spot), packed, tokens * lane.token_bytes);
    packed += tokens * lane.token_bytes;
  }
}

void Grid::discard(Spot spot, int64_t tokens) noexcept {
  for (const Lane& lane : lanes_) {
    if (width_ * lane.token_bytes % page_size() != 0) return;
  }
  if (spot.position > 0) {
    for (const Lane& lane : lanes_) SharedHeap::discard(at(lane, spot), tokens * lane.token_bytes);
    return;
  }
  for (size_t i = 0; i < tensors_.size(); ++i) {
    TensorView row = view(i, spot.row, 1);
    SharedHeap::discard(row.data, row.bytes());
  }
}

void Grid::discard_beyond(int64_t tokens) noexcept {
  for (size_t i = 0; i < tensors_.size(); ++i) {
    size_t start = starts_[i] + tokens * tensors_[i].heads * tensors_[i].token_bytes();
    if (start < starts_[i + 1]) SharedHeap::discard(memory_ + start, starts_[i + 1] - start);
  }
}

}  // namespace asyncnnfw::generation
