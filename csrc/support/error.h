#pragma once

#include <memory>
#include <stdexcept>
#include <string>

namespace asyncnnfw {

enum class ErrorKind {
  model,  // A bad file, or an operator or type that the engine lacks (even if found in a run).
  unsupported,  // A device, version, option or tensor kind that cannot be had here.
  input,        // Values that were refused before they reached the engine.
  inference,    // Any other failure of a run.
  costly,       // One from which the engine is slow to recover. See KnownFailures.
  closed,
  deadline,
  // These three never reach a caller. See Crash.
  crash,
  overrun,
  not_started,
};

// The class in asyncnnfw/_errors.py that an error of this kind is raised as.
constexpr const char* exception_name(ErrorKind kind) {
  switch (kind) {
      // clang-format off
    case ErrorKind::model: return "ModelError";
    case ErrorKind::unsupported: return "UnsupportedError";
    case ErrorKind::input: return "InputError";
    case ErrorKind::inference: case ErrorKind::costly: return "InferenceError";
    case ErrorKind::closed: return "ClosedError";
    case ErrorKind::deadline: return "DeadlineError";
    case ErrorKind::crash: return "Crash";
    case ErrorKind::overrun: return "Overrun";
    case ErrorKind::not_started: return "NotStarted";
      // clang-format on
  }
  return "Error";
}

class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  // Shares the message of `other`.
  Error(ErrorKind kind, const std::runtime_error& other) : std::runtime_error(other), kind_(kind) {}
  ErrorKind kind() const { return kind_; }
  // The error of a request that has run alone. If that overran, it was the request's own doing.
  Error for_a_caller() const {
    return kind_ == ErrorKind::overrun ? Error(ErrorKind::costly, *this) : *this;
  }

  // Where the runner calls Python, a slot with the exception that it raised. Whoever reports the
  // error empties the slot. Any thread may drop it, under any lock.
  std::shared_ptr<void*> cause;

 private:
  ErrorKind kind_;
};

// The process that an engine ran in has died, has been killed for taking too long, or did not
// start.
class Crash : public Error {
 public:
  Crash(const std::string& message, ErrorKind kind = ErrorKind::crash) : Error(kind, message) {}
};

// These three need no memory, so a worker can use them when there is none.

Error out_of_memory(ErrorKind kind) noexcept;
// Its message is "out of memory" if there is none for `message`.
Error make_error(ErrorKind kind, const char* message) noexcept;
// The exception being handled, as an Error. Foreign exceptions get the kind `otherwise`.
Error current_error(ErrorKind otherwise) noexcept;

}  // namespace asyncnnfw
