// Defined in platform.cc.
#pragma once

#include <cstddef>
#include <span>

namespace asyncnnfw {

// A range of addresses that reads as zeros, and takes memory only for the pages that are written.
// A forked child does not have it.
class LazyMemory {
 public:
  explicit LazyMemory(size_t bytes);  // Throws std::bad_alloc.
  LazyMemory(const LazyMemory&) = delete;
  ~LazyMemory();
  std::byte* data() const { return bytes_.data(); }
  // Gives back the pages that begin in this range. Whatever else they hold is lost too.
  static void discard(std::byte* start, size_t bytes) noexcept;
  static size_t page_size();

 private:
  std::span<std::byte> bytes_;
};

}  // namespace asyncnnfw
