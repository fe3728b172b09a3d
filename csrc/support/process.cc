#include "support/process.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "support/error.h"
#include "support/platform.h"

namespace asyncnnfw {
namespace {

using namespace std::chrono_literals;

std::atomic<unsigned> forks{0};
std::atomic<int> users{0};
std::atomic<int> runs{0}, threads{0};
std::atomic<bool> exiting{false};
std::atomic<bool> forked_in_use{false};

[[maybe_unused]] const int fork_hook = pthread_atfork(nullptr, nullptr, [] {
  ++forks;
  runs = threads = 0;
  if (users.exchange(0) > 0) forked_in_use = true;
});

}  // namespace

unsigned fork_generation() { return forks.load(std::memory_order_relaxed); }

EngineUse::EngineUse() {
  ++users;
  if (exiting) {
    --users;
    throw Error(ErrorKind::closed, "the process is exiting");
  }
}

EngineUse::~EngineUse() { --users; }

CpuUse cpu_use() { return {runs, threads}; }

void add_cpu_use(CpuUse change) {
  runs += change.runs;
  threads += change.threads;
}

void prepare_for_exit() {
  exiting = true;
  auto give_up = std::chrono::steady_clock::now() + 200ms;
  while (users > 0 && std::chrono::steady_clock::now() < give_up) std::this_thread::sleep_for(1ms);
  // In a forked child, destructors would wait for engine threads that only the parent has.
  if (users > 0 || forked_in_use) skip_destructors_at_exit();
}

}  // namespace asyncnnfw
