// Process-wide state that keeps fork and exit safe.
#pragma once

namespace asyncnnfw {

// How many forks lie between the process that loaded this library and this one. An object made
// in an earlier generation has lost its threads and may hold locks: leak it, never use it.
unsigned fork_generation();

// Held by any thread that may be inside an engine. `exit` runs engines' static destructors, which
// crash such a thread.
class EngineUse {
 public:
  EngineUse();  // Throws ErrorKind::closed once the process is exiting.
  EngineUse(const EngineUse&) : EngineUse() {}
  ~EngineUse();
};

// Call once the interpreter is finished. Gives engines a moment to come to rest, and otherwise
// arranges to exit without running their destructors.
void prepare_for_exit();

}  // namespace asyncnnfw
