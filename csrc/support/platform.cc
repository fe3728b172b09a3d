#include "support/platform.h"

#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>

namespace asyncnnfw {
namespace {

constexpr size_t kBlobSpare = 64;

[[noreturn]] void fail(const char* call) {
  throw std::system_error(errno, std::generic_category(), call);
}

}  // namespace

Descriptor::Descriptor(int fd, const char* call) : fd_(fd) {
  if (fd < 0) fail(call);
}

Descriptor::~Descriptor() { close(fd_); }

Doorbell::Doorbell() : Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd") {}

void Doorbell::ring() const { eventfd_write(fd(), 1); }

void Doorbell::clear() const {
  eventfd_t count;
  eventfd_read(fd(), &count);
}

MemoryFile::MemoryFile() : Descriptor(memfd_create("asyncnnfw", MFD_CLOEXEC), "memfd_create") {}

void MemoryFile::append(std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    ssize_t written = write(fd(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail("write");
    if (written > 0) bytes = bytes.subspan(written);
  }
}

std::string MemoryFile::path() const { return "/proc/self/fd/" + std::to_string(fd()); }

Blob::Blob(std::span<const std::byte> bytes) {
  file_.append(bytes);
  // The file is mapped over a slightly longer run of zero pages.
  constexpr int access = PROT_READ | PROT_WRITE;
  void* start =
      mmap(nullptr, bytes.size() + kBlobSpare, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) fail("mmap");
  if (!bytes.empty() &&
      mmap(start, bytes.size(), access, MAP_PRIVATE | MAP_FIXED, file_.fd(), 0) == MAP_FAILED) {
    munmap(start, bytes.size() + kBlobSpare);
    fail("mmap");
  }
  bytes_ = {static_cast<std::byte*>(start), bytes.size()};
}

Blob::~Blob() { munmap(bytes_.data(), bytes_.size() + kBlobSpare); }

void name_this_thread(const char* name) { pthread_setname_np(pthread_self(), name); }

void die_with_parent() { prctl(PR_SET_PDEATHSIG, SIGKILL); }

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
