#include "worker/channel.h"

#include <bit>

#include "support/buffer.h"

namespace asyncnnfw::worker {
namespace {

// The file grows in whole pages of any size. The signals have the first step to themselves, so that
// they never move.
constexpr size_t kStep = 64 << 10;

// Engines read their inputs in place, and a little past the end.
size_t with_spare(size_t bytes) { return (bytes + Buffer::kSpare + kStep - 1) / kStep * kStep; }

}  // namespace

void Bell::wait(uint32_t seen, Time until) {
  asleep_ = 1;
  wait_on_word(rings_, seen, until);
  asleep_ = 0;
}

void Bell::ring() {
  ++rings_;
  if (asleep_) wake_on_word(rings_);
}

void Bell::ring_loudly() {
  ++rings_;
  wake_on_word(rings_);
}

Channel::Channel() {
  file_.allocate(0, sizeof(Signals));
  signals_ = SharedMapping(file_, 0, sizeof(Signals));
  new (signals_.data()) Signals;
}

Channel::Channel(int fd, int heap_fd)
    : heap(heap_fd), file_(fd), signals_(file_, 0, sizeof(Signals)) {}

std::byte* Channel::reserve(size_t bytes) {
  if (size_t needed = with_spare(bytes); needed > assured_) {
    // A lack of memory is an error here, where it would be a SIGBUS on the first write.
    file_.allocate(kStep + assured_, needed - assured_);
    map(needed);
  }
  return message_.data();
}

std::span<std::byte> Channel::message() {
  size_t bytes = std::min<uint64_t>(signals().message_size, uint64_t{1} << 56);
  if (size_t needed = with_spare(bytes); needed > assured_) {
    if (kStep + needed > file_.size()) return {};
    map(needed);
  }
  return {message_.data(), bytes};
}

void Channel::trim() {
  if (std::exchange(oversized_, false)) file_.resize(kStep + kKeepBytes);
}

void Channel::map(size_t bytes) {
  if (bytes > message_.size()) message_ = SharedMapping(file_, kStep, std::bit_ceil(bytes));
  assured_ = std::min(bytes, kKeepBytes);
  oversized_ |= bytes > kKeepBytes;
}

}  // namespace asyncnnfw::worker
