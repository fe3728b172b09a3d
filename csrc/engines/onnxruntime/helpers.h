#pragma once

#include <condition_variable>
#include <mutex>

#include "engines/onnxruntime/api.h"

namespace asyncnnfw::onnxruntime {

// Decides how many threads of a session's pool may help its runs.
//
// ONNX Runtime fixes a session's threads when it loads, and a second session would hold a second
// copy of the weights. But a run does for itself whatever the pool's threads are too busy to take,
// and RunAsync calls back on one of those threads. So a callback that waits keeps that thread out
// of all runs. Only speed depends on how many are waiting.
class Helpers {
 public:
  // `count` is the threads in the session's pool. Destroy this before the session.
  Helpers(const Api& api, Handle session, int count);
  ~Helpers();

  // Held for the length of a run that may have so many threads, its own included.
  class Share {
   public:
    Share(Helpers& helpers, int threads);
    Share(const Share&) = delete;
    ~Share();

   private:
    Helpers& helpers_;
    int threads_;
  };

 private:
  void send_to_wait();
  static void wait_here(void* self, Handle*, size_t, Handle status) noexcept;

  const Api& api_;
  const Handle session_;
  const int count_;
  Owned options_;
  std::mutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  int runs_ = 0, asked_for_ = 0;  // The runs under way, and the helpers that they may have.
  int should_wait_ = 0, waiting_ = 0;
  int sent_ = 0;  // Callbacks that have not returned.
};

}  // namespace asyncnnfw::onnxruntime
