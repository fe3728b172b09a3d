// Memory that a process shares with its worker process, and how each tells the other to look.
#pragma once

#include <atomic>
#include <cstdint>

#include "support/clock.h"
#include "support/shared_heap.h"

namespace asyncnnfw::worker {

// One thread waits, and any thread of either process rings. Read `rings`, test what you wait for,
// and then wait: a ring in between is not lost.
class Bell {
 public:
  uint32_t rings() const { return rings_; }
  void wait(uint32_t seen, Time until);
  // Makes no system call unless the other thread is asleep.
  void ring();
  // Does not trust the shared memory to tell whether it is.
  void ring_loudly();

 private:
  std::atomic<uint32_t> rings_{0}, asleep_{0};
};

// Questions are numbered from 1. The message belongs to the child while `asked` and `answered`
// differ, and otherwise to the parent.
struct Signals {
  alignas(64) Bell to_child;
  std::atomic<uint32_t> asked{0};
  std::atomic<uint32_t> unwanted{0};  // A question whose answer nobody wants any more.
  alignas(64) Bell to_parent;
  std::atomic<uint32_t> answered{0};
  std::atomic<uint32_t> heard{0};  // The last value of `unwanted` that the child has seen.
  std::atomic<uint64_t> message_size{0};
};

// Carries one message at a time. The answer is written over the question. Large tensors lie in
// the heap, and the message only says where.
class Channel {
 public:
  Channel();                     // The parent's end.
  Channel(int fd, int heap_fd);  // The child's.

  int fd() const { return file_.fd(); }
  Signals& signals() const { return *reinterpret_cast<Signals*>(signals_.data()); }

  // The first `bytes` bytes of the message, to write. Growing keeps the contents but moves them.
  std::byte* reserve(size_t bytes);
  // What the other process wrote. Empty if its size cannot be true.
  std::span<std::byte> message();
  // Gives back the memory that one huge message needed.
  void trim();

  SharedHeap heap;

 private:
  void map(size_t bytes);

  MemoryFile file_;
  SharedMapping signals_, message_;
  size_t assured_ = 0;  // So much of a message is known to fit, whatever the other end has trimmed.
  bool oversized_ = false;
};

}  // namespace asyncnnfw::worker
