#pragma once

#include <sys/types.h>

#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "support/platform.h"

namespace asyncnnfw {

struct Command {
  std::vector<std::string> arguments;    // The first is the program's path.
  std::vector<std::string> environment;  // Each is NAME=value.
  std::vector<int> descriptors;          // The child has these under the same numbers.
};

// How a process ended. Neither is known if other code in this process collected it first.
struct ExitStatus {
  int signal = 0;
  int code = -1;

  std::string text() const;
};

// A program that runs until it ends by itself, or this object goes.
//
// A thread of its own starts the child and then waits for its end. The kernel takes that thread for
// the child's parent, so `die_with_parent` in the child takes effect when this process ends, and
// never earlier. Forks of this process change nothing about that.
//
// A process that has given up root can no longer signal its child, not even by dying. So the child
// also ends with its standard input, which is a socket that we hold.
class ChildProcess {
 public:
  // Calls `on_end` on that thread, once none of the child's threads will run again. Throws
  // std::system_error.
  ChildProcess(const Command& command, std::function<void(ExitStatus)> on_end);
  ~ChildProcess();

  void kill();

 private:
  ExitStatus collect();

  pid_t pid_ = 0;
  std::optional<Descriptor> lifeline_;
  std::mutex mutex_;  // Keeps `kill` from using the id after it has been given up.
  bool ended_ = false;
  std::thread parent_;
};

}  // namespace asyncnnfw
