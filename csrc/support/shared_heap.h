#pragma once

#include <deque>
#include <optional>

#include "support/platform.h"

namespace asyncnnfw {

// Memory that one huge request needed is not kept for the next.
inline constexpr size_t kKeepBytes = 64 << 20;

// Memory for tensors that two processes both see, so that none is copied from one to the other.
// They take turns to use it. Blocks are never freed singly: `trim` frees them all.
class SharedHeap {
 public:
  SharedHeap() = default;
  explicit SharedHeap(int inherited) : file_(inherited) {}
  int fd() const { return file_.fd(); }

  // A block that lasts until the epoch changes. Both of these throw std::bad_alloc.
  std::byte* take(size_t bytes);
  // Zeros that last as long as the heap, and take memory only for the pages that are touched. No
  // block of `take` may be in use.
  std::byte* take_lazily(size_t bytes);
  // Gives back the pages that begin in this part of a block. Whatever else they hold is lost too.
  static void discard(std::byte* start, size_t bytes) noexcept { discard_shared(start, bytes); }

  // Only the process that made the heap trims it. The other is told the new epoch.
  void trim() noexcept;
  // Has the next `trim` free every block. A run that failed may have left some that nobody knows.
  void distrust() { distrusted_ = true; }
  uint64_t epoch() const { return epoch_; }
  void follow(uint64_t epoch) noexcept;

  // How one process tells the other where a tensor is. Each gives nothing for what lies outside.
  std::optional<size_t> offset_of(const std::byte* data) const;
  std::byte* at(size_t offset, size_t bytes);

 private:
  std::byte* see(size_t size);

  MemoryFile file_;
  // The last covers the whole file. The others stay for the pointers that were given out earlier.
  std::deque<SharedMapping> mappings_;
  size_t size_ = 0;  // The file is known to be this large.
  size_t lazy_size_ = 0, lazy_mappings_ = 0;
  uint64_t epoch_ = 0;
  bool distrusted_ = false;
};

}  // namespace asyncnnfw
