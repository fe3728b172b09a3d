#include "support/error.h"

namespace asyncnnfw {
namespace {

// It is never destroyed, because workers may still be running at exit.
const std::runtime_error& no_memory = *new std::runtime_error("out of memory");

}  // namespace

Error out_of_memory(ErrorKind kind) noexcept { return {kind, no_memory}; }

Error make_error(ErrorKind kind, const char* message) noexcept {
  try {
    return {kind, message};
  } catch (const std::bad_alloc&) {
    return out_of_memory(kind);
  }
}

Error current_error(ErrorKind otherwise) noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return out_of_memory(otherwise);
  } catch (const std::exception& error) {
    return make_error(otherwise, error.what());
  } catch (...) {
    return make_error(otherwise, "the engine threw an unknown exception");
  }
}

}  // namespace asyncnnfw
