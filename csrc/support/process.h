// Process-wide state: what keeps fork and exit safe, and what the workers of all pools are using.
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

// The runs under way in all of this process's pools, and the threads that they were given.
struct CpuUse {
  int runs = 0, threads = 0;
};
CpuUse cpu_use();
// Both are negative at the end of a run.
void add_cpu_use(CpuUse change);

// Call once the interpreter is finished. Gives engines a moment to come to rest, and otherwise
// arranges to exit without running their destructors.
void prepare_for_exit();

}  // namespace asyncnnfw
