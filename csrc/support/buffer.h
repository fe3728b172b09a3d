#pragma once

#include <cstdint>
#include <cstdlib>
#include <forward_list>
#include <memory>
#include <new>
#include <utility>

#include "support/shared_heap.h"
#include "support/tensor.h"

namespace asyncnnfw {

// Memory that any engine can use in place: LiteRT wants 64-byte alignment, and XNNPACK reads
// up to 16 bytes past the end.
class Buffer {
 public:
  static constexpr size_t kAlignment = 64;
  static constexpr size_t kSpare = 16;

  // From now on a large block comes from `heap`, which must outlive its use.
  void draw_from(SharedHeap* heap) { heap_ = heap; }
  // Stands for a block of a shared heap, until the next `reserve`.
  void borrow(std::byte* data) {
    block_.reset();
    shared_ = data;
    capacity_ = 0;
  }
  bool is_shared() const { return shared_; }

  // At least `bytes` bytes, never null. Growing loses the contents and moves the memory.
  std::byte* reserve(size_t bytes) {
    if (shared_ && heap_ && epoch_ == heap_->epoch() && bytes <= capacity_) return shared_;
    shared_ = nullptr;
    if (heap_ && bytes >= kLeastShared) {
      borrow(heap_->take(bytes));
      epoch_ = heap_->epoch();
      capacity_ = bytes;
    } else if (!block_ || bytes > capacity_) {
      block_.reset();
      // Aligned by hand, because aligned_alloc bypasses glibc's per-thread cache.
      block_.reset(std::malloc(bytes + kAlignment + kSpare));
      if (!block_) throw std::bad_alloc();
      capacity_ = bytes;
    }
    return data();
  }

  std::byte* data() const {
    if (shared_) return shared_;
    auto address = reinterpret_cast<uintptr_t>(block_.get());
    return reinterpret_cast<std::byte*>((address + kAlignment - 1) & ~(kAlignment - 1));
  }
  size_t capacity() const { return block_ ? capacity_ : 0; }
  void trim() {
    if (capacity() > kKeepBytes) block_.reset();
  }

  // Gives up the allocation that `data()` points into; free it with std::free.
  void* release() { return block_.release(); }

 private:
  static constexpr size_t kLeastShared = 16 << 10;  // Less is quicker to copy than to look up.

  struct Free {
    void operator()(void* block) const { std::free(block); }
  };
  std::unique_ptr<void, Free> block_;
  size_t capacity_ = 0;
  SharedHeap* heap_ = nullptr;
  std::byte* shared_ = nullptr;
  uint64_t epoch_ = 0;
};

// A tensor that owns its memory, and keeps it from one shape to the next.
struct Tensor {
  DType dtype = DType::f32;
  Shape shape;
  Buffer buffer;
  std::forward_list<std::string> kept;

  std::byte* allocate(DType new_dtype, const Shape& new_shape) {
    kept.clear();
    dtype = new_dtype;
    shape = new_shape;
    return buffer.reserve(bytes());
  }
  // A copy of the characters, which lasts until the next `allocate`.
  Text keep(Text text) { return kept.emplace_front(text); }
  // Becomes a copy that needs nothing of the original's memory.
  void assign(const TensorView& original) {
    std::byte* data = allocate(original.dtype, original.shape);
    std::copy_n(original.data, bytes(), data);
    if (dtype != DType::text) return;
    for (Text& text : view().texts()) text = keep(text);
  }
  void borrow(const TensorView& original) {
    dtype = original.dtype;
    shape = original.shape;
    buffer.borrow(original.data);
  }
  size_t bytes() const { return shape.elements() * item_size(dtype); }
  TensorView view() const { return {dtype, shape, buffer.data()}; }
};

}  // namespace asyncnnfw
