// Helpers for using an engine outside a pool: on the thread that opens a session, and in a worker.
#pragma once

#include <fcntl.h>

#include "engines/engine.h"
#include "support/process.h"

namespace asyncnnfw {

inline std::shared_ptr<const Blob> make_blob(const void* data, size_t size) {
  try {
    return std::make_shared<Blob>(std::span(static_cast<const std::byte*>(data), size));
  } catch (...) {
    throw current_error(ErrorKind::model);
  }
}

// The descriptor stays the caller's.
inline std::shared_ptr<const Blob> make_blob(int fd) {
  try {
    return std::make_shared<Blob>(fcntl(fd, F_DUPFD_CLOEXEC, 0));
  } catch (...) {
    throw current_error(ErrorKind::model);
  }
}

inline std::unique_ptr<Runner> make_runner(Model& model) {
  EngineUse use;
  try {
    return model.make_runner();
  } catch (...) {
    throw current_error(ErrorKind::model);
  }
}

// Destroys what a smart pointer owns. Leaks it instead where the engine must not be entered: in
// another fork generation than the one that made it, or while the process exits.
template <class Owner>
void dispose(Owner& owner, unsigned generation) noexcept {
  try {
    EngineUse use;
    if (generation == fork_generation()) owner.reset();
  } catch (const Error&) {
  }
  if (owner) new Owner(std::move(owner));
}

}  // namespace asyncnnfw
