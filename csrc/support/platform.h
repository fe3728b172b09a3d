// Everything that needs a call that only Linux has.
#pragma once

#include <cstddef>
#include <span>
#include <string>

namespace asyncnnfw {

class Descriptor {
 public:
  // Takes the result of the system call `call`, and throws if that failed.
  Descriptor(int fd, const char* call);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();
  int fd() const { return fd_; }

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
  void append(std::span<const std::byte> bytes) const;
  // For libraries that insist on a path. Valid while this object lives.
  std::string path() const;
};

// Our own copy of a model's bytes, which no later change to the user's file can reach.
class Blob {
 public:
  explicit Blob(std::span<const std::byte> bytes);
  ~Blob();
  // Page-aligned, with zeros after the end for kernels that read a little too far. The mapping is
  // private, so an engine that writes to its model harms no other process.
  std::span<std::byte> bytes() const { return bytes_; }
  const MemoryFile& file() const { return file_; }

 private:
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

void name_this_thread(const char* name);
void die_with_parent();
// Makes `exit` end the process before any library's static destructors run.
void skip_destructors_at_exit();

}  // namespace asyncnnfw
