// Everything that needs a call that only Linux has.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>

#include "support/clock.h"

namespace asyncnnfw {

class Descriptor {
 public:
  // Takes the result of the system call `call`, and throws if that failed. It moves off
  // the numbers of standard streams that are closed, since anything may still print to those.
  Descriptor(int fd, const char* call);
  Descriptor(Descriptor&& other) : fd_(std::exchange(other.fd_, -1)) {}
  ~Descriptor();
  int fd() const { return fd_; }
  Descriptor duplicate() const;
  void append(std::span<const std::byte> bytes) const;

 private:
  int fd_;
};

// A descriptor that is readable from `ring` until `clear`.
class Doorbell : public Descriptor {
 public:
  Doorbell();
  void ring() const;
  void clear() const;
};

// A file that lives in memory, has no name that others could find, and leaves nothing behind.
class MemoryFile : public Descriptor {
 public:
  MemoryFile();
  explicit MemoryFile(int inherited) : Descriptor(inherited, "inherit") {}
  size_t size() const;
  // Sets memory aside for this range, and grows the file to hold it. Throws std::bad_alloc.
  void allocate(size_t offset, size_t bytes) const;
  bool resize(size_t bytes) const;  // Returns whether it could.
  // For libraries that insist on a path. Valid while this object lives.
  std::string path() const;
};

// A part of a file, as every process that maps it sees it. A forked child does not have it.
class SharedMapping {
 public:
  SharedMapping() = default;
  SharedMapping(const Descriptor& file, size_t offset, size_t bytes);  // Throws std::bad_alloc.
  SharedMapping& operator=(SharedMapping&& other) {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~SharedMapping();
  std::byte* data() const { return bytes_.data(); }
  size_t size() const { return bytes_.size(); }

 private:
  std::span<std::byte> bytes_;
};

// Our own copy of a model's bytes, which no later change to the user's file can reach.
class Blob {
 public:
  explicit Blob(std::span<const std::byte> bytes);
  explicit Blob(int inherited);  // Takes a file that nothing will change, such as another Blob's.
  ~Blob();
  // Page-aligned, with zeros after the end for kernels that read a little too far. The mapping is
  // private, so an engine that writes to its model harms no other process.
  std::span<std::byte> bytes() const { return bytes_; }
  const MemoryFile& file() const { return file_; }

 private:
  void map();

  MemoryFile file_;
  std::span<std::byte> bytes_;
};

// For the body of a spin loop.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Sleeps while the word holds `seen`, and may return early. The word may be in shared memory.
void wait_on_word(const std::atomic<uint32_t>& word, uint32_t seen, Time until);
void wake_on_word(const std::atomic<uint32_t>& word);

void name_this_thread(const char* name);
// Has this process killed when the thread that started it ends. See ChildProcess.
void die_with_parent(int parent_id);
// The standard streams stay open too.
void close_descriptors_except(std::span<const int> kept);
size_t page_size();
// Frees the pages of a SharedMapping that begin in this range. They then read as zeros.
void discard_shared(std::byte* start, size_t bytes) noexcept;
// The bytes that this process has in memory, apart from those of files and shared mappings.
size_t private_memory();
// Returns to the system what `malloc` has kept of the memory that was freed.
void release_free_memory();
// Makes `exit` end the process before any library's static destructors run.
void skip_destructors_at_exit();

}  // namespace asyncnnfw
