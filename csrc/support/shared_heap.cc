#include "support/shared_heap.h"

namespace asyncnnfw {
namespace {

// With a page to spare, because engines read a little past the end of a tensor.
size_t in_pages(size_t bytes) {
  if (bytes > size_t{1} << 56) throw std::bad_alloc();
  return (bytes / page_size() + 2) * page_size();
}

}  // namespace

std::byte* SharedHeap::take(size_t bytes) try {
  size_t start = file_.size();
  // A lack of memory is an error here, where it would be a SIGBUS on the first write.
  file_.allocate(start, in_pages(bytes));
  return see(start + in_pages(bytes)) + start;
} catch (...) {
  distrust();
  throw;
}

std::byte* SharedHeap::take_lazily(size_t bytes) {
  size_t start = file_.size(), end = start + in_pages(bytes);
  if (!file_.resize(end)) throw std::bad_alloc();
  std::byte* block = see(end) + start;
  lazy_size_ = end;
  lazy_mappings_ = mappings_.size();
  return block;
}

std::byte* SharedHeap::see(size_t size) {
  if (mappings_.empty() || size > mappings_.back().size()) {
    mappings_.emplace_back(file_, 0, size + kKeepBytes);
  }
  size_ = size;
  return mappings_.back().data();
}

void SharedHeap::trim() noexcept {
  bool is_due = std::exchange(distrusted_, false) || size_ - lazy_size_ > kKeepBytes;
  if (is_due && file_.resize(lazy_size_)) follow(epoch_ + 1);
}

void SharedHeap::follow(uint64_t epoch) noexcept {
  if (std::exchange(epoch_, epoch) == epoch) return;
  size_ = lazy_size_;
  while (mappings_.size() > lazy_mappings_) mappings_.pop_back();
}

std::optional<size_t> SharedHeap::offset_of(const std::byte* data) const {
  for (const SharedMapping& mapping : mappings_) {
    auto offset = reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(mapping.data());
    if (offset < mapping.size()) return offset;
  }
  return std::nullopt;
}

std::byte* SharedHeap::at(size_t offset, size_t bytes) {
  auto is_inside = [&](size_t size) { return offset < size && bytes < size - offset; };
  if (is_inside(size_)) return mappings_.back().data() + offset;
  size_t size = file_.size();
  return is_inside(size) ? see(size) + offset : nullptr;
}

}  // namespace asyncnnfw
