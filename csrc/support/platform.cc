#include "support/platform.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <system_error>
#include <thread>
#include <vector>

namespace asyncnnfw {
namespace {

constexpr size_t kBlobSpare = 64;

[[noreturn]] void fail(const char* call) {
  int error = errno;
  const char* advice = error == EMFILE ? " (raise `ulimit -n`, or lower workers=)" : "";
  throw std::system_error(error, std::generic_category(), std::string(call) + advice);
}

}  // namespace

Descriptor::Descriptor(int fd, const char* call) : fd_(fd) {
  if (fd < 0) fail(call);
  if (fd > STDERR_FILENO) return;
  fd_ = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  close(fd);
  if (fd_ < 0) fail(call);
}

Descriptor::~Descriptor() {
  if (fd_ >= 0) close(fd_);
}

Descriptor Descriptor::duplicate() const {
  return {fcntl(fd_, F_DUPFD_CLOEXEC, STDERR_FILENO + 1), "dup"};
}

Doorbell::Doorbell() : Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd") {}

void Doorbell::ring() const { eventfd_write(fd(), 1); }

void Doorbell::clear() const {
  eventfd_t count;
  eventfd_read(fd(), &count);
}

MemoryFile::MemoryFile() : Descriptor(memfd_create("asyncnnfw", MFD_CLOEXEC), "memfd_create") {}

size_t MemoryFile::size() const {
  struct stat status;
  if (fstat(fd(), &status) != 0) fail("fstat");
  return status.st_size;
}

void MemoryFile::allocate(size_t offset, size_t bytes) const {
  // The kernel refuses an absurd size of private memory, but would fill a file until none is left.
  void* probe = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (probe == MAP_FAILED) throw std::bad_alloc();
  munmap(probe, bytes);
  while (fallocate(fd(), 0, offset, bytes) != 0) {
    if (errno != EINTR) throw std::bad_alloc();
  }
}

bool MemoryFile::resize(size_t bytes) const { return ftruncate(fd(), bytes) == 0; }

void Descriptor::append(std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    ssize_t written = write(fd(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail("write");
    if (written > 0) bytes = bytes.subspan(written);
  }
}

std::string MemoryFile::path() const { return "/proc/self/fd/" + std::to_string(fd()); }

SharedMapping::SharedMapping(const Descriptor& file, size_t offset, size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.fd(), offset);
  if (start == MAP_FAILED) throw std::bad_alloc();
  bytes_ = {static_cast<std::byte*>(start), bytes};
  madvise(start, bytes, MADV_NOHUGEPAGE);  // One written byte would take 2 MB.
  madvise(start, bytes, MADV_DONTFORK);
}

SharedMapping::~SharedMapping() {
  if (data()) munmap(data(), size());
}

void discard_shared(std::byte* start, size_t bytes) noexcept {
  size_t skipped = -reinterpret_cast<uintptr_t>(start) % page_size();
  if (bytes > skipped) madvise(start + skipped, bytes - skipped, MADV_REMOVE);
}

size_t private_memory() {
  size_t all = 0, resident = 0, shared = 0;
  std::ifstream("/proc/self/statm") >> all >> resident >> shared;
  return (resident - shared) * page_size();
}

size_t page_size() {
  static const size_t size = sysconf(_SC_PAGESIZE);
  return size;
}

Blob::Blob(std::span<const std::byte> bytes) {
  file_.append(bytes);
  map();
}

Blob::Blob(int inherited) : file_(inherited) { map(); }

void Blob::map() {
  size_t size = file_.size();
  // The file is mapped over a slightly longer run of zero pages.
  constexpr int access = PROT_READ | PROT_WRITE;
  void* start = mmap(nullptr, size + kBlobSpare, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) fail("mmap");
  if (size > 0 && mmap(start, size, access, MAP_PRIVATE | MAP_FIXED, file_.fd(), 0) == MAP_FAILED) {
    munmap(start, size + kBlobSpare);
    fail("mmap");
  }
  bytes_ = {static_cast<std::byte*>(start), size};
}

Blob::~Blob() { munmap(bytes_.data(), bytes_.size() + kBlobSpare); }

void wait_on_word(const std::atomic<uint32_t>& word, uint32_t seen, Time until) {
  auto left = std::chrono::nanoseconds(until - Clock::now()).count();
  if (left <= 0) return;
  timespec timeout{left / 1'000'000'000, left % 1'000'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT, seen, until == kNever ? nullptr : &timeout);
}

void wake_on_word(const std::atomic<uint32_t>& word) { syscall(SYS_futex, &word, FUTEX_WAKE, 1); }

void name_this_thread(const char* name) { pthread_setname_np(pthread_self(), name); }

void die_with_parent(int parent_id) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent_id) _exit(1);  // It had died already.
  try {
    std::thread([] {
      for (char byte; read(STDIN_FILENO, &byte, 1) < 0 && errno == EINTR;) continue;
      raise(SIGKILL);
    }).detach();
  } catch (const std::exception&) {
    _exit(1);
  }
}

void close_descriptors_except(std::span<const int> kept) {
  std::vector<int> open;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    open.push_back(std::stoi(entry.path().filename()));
  }
  for (int fd : open) {
    if (fd > STDERR_FILENO && std::ranges::count(kept, fd) == 0) close(fd);
  }
}

void release_free_memory() { malloc_trim(0); }

void skip_destructors_at_exit() {
  // Exit handlers run last in, first out, so this one precedes every destructor registered so far.
  on_exit(
      [](int status, void*) {
        std::fflush(nullptr);
        _exit(status);
      },
      nullptr);
}

}  // namespace asyncnnfw
