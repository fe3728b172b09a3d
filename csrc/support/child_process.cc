#include "support/child_process.h"

#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <cstring>
#include <future>
#include <memory>
#include <system_error>

namespace asyncnnfw {
namespace {

void check(int error, const std::string& what) {
  if (error) throw std::system_error(error, std::generic_category(), what);
}

std::vector<char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  for (const std::string& each : strings) pointers.push_back(const_cast<char*>(each.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

std::pair<Descriptor, Descriptor> socket_pair() {
  int ends[2] = {-1, -1};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);
  return {Descriptor(ends[0], "socketpair"), Descriptor(ends[1], "socketpair")};
}

pid_t spawn(const Command& command, const Descriptor& input) {
  const std::string& program = command.arguments.at(0);
  posix_spawn_file_actions_t files;
  check(posix_spawn_file_actions_init(&files), program);
  std::unique_ptr<posix_spawn_file_actions_t, int (*)(posix_spawn_file_actions_t*)> owner(
      &files, posix_spawn_file_actions_destroy);
  // This clears close-on-exec. A copy straight onto itself does not in glibc 2.28.
  for (int fd : command.descriptors) {
    check(posix_spawn_file_actions_adddup2(&files, fd, 0), program);
    check(posix_spawn_file_actions_adddup2(&files, 0, fd), program);
  }
  check(posix_spawn_file_actions_adddup2(&files, input.fd(), 0), program);
  for (int standard : {1, 2}) {
    check(posix_spawn_file_actions_addopen(&files, standard, "/dev/null", O_RDWR, 0), program);
  }

  // In a group of its own, the child is spared the Ctrl-C that is meant for its parent.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
  pid_t pid;
  int error =
      posix_spawn(&pid, program.c_str(), &files, &attributes, c_strings(command.arguments).data(),
                  c_strings(command.environment).data());
  posix_spawnattr_destroy(&attributes);
  check(error, program);
  return pid;
}

std::string signal_name(int signal) {
  switch (signal) {
      // clang-format off
    case SIGABRT: return "SIGABRT";
    case SIGBUS: return "SIGBUS";
    case SIGFPE: return "SIGFPE";
    case SIGILL: return "SIGILL";
    case SIGKILL: return "SIGKILL";
    case SIGSEGV: return "SIGSEGV";
    case SIGSYS: return "SIGSYS";
    case SIGTERM: return "SIGTERM";
    case SIGTRAP: return "SIGTRAP";
    default: return "signal " + std::to_string(signal);
      // clang-format on
  }
}

}  // namespace

std::string ExitStatus::text() const {
  if (signal) return signal_name(signal) + ", " + strsignal(signal);
  return code < 0 ? "cause unknown" : "exit status " + std::to_string(code);
}

ChildProcess::ChildProcess(const Command& command, std::function<void(ExitStatus)> on_end) {
  std::promise<void> promise;
  std::future<void> started = promise.get_future();
  parent_ = std::thread([this, &command, promise = std::move(promise), on_end]() mutable {
    name_this_thread("asyncnnfw-wait");
    try {
      auto [ours, theirs] = socket_pair();
      lifeline_.emplace(std::move(ours));
      pid_ = spawn(command, theirs);
    } catch (...) {
      return promise.set_exception(std::current_exception());
    }
    promise.set_value();
    on_end(collect());
  });
  try {
    started.get();
  } catch (...) {
    parent_.join();
    throw;
  }
}

ChildProcess::~ChildProcess() {
  kill();
  parent_.join();
}

void ChildProcess::kill() {
  std::lock_guard lock(mutex_);
  if (!ended_) ::kill(pid_, SIGKILL);
  shutdown(lifeline_->fd(), SHUT_RDWR);
}

ExitStatus ChildProcess::collect() {
  siginfo_t info{};
  int result;
  do {
    result = waitid(P_PID, pid_, &info, WEXITED | WNOWAIT);
  } while (result != 0 && errno == EINTR);
  std::lock_guard lock(mutex_);
  ExitStatus status;
  if (result == 0) {
    (info.si_code == CLD_EXITED ? status.code : status.signal) = info.si_status;
    waitpid(pid_, nullptr, WNOHANG);
  }
  ended_ = true;
  return status;
}

}  // namespace asyncnnfw
