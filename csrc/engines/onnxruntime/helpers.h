#pragma once

#include <algorithm>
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
  Helpers(const Api& api, Handle session, int count)
      : api_(api),
        session_(session),
        count_(count),
        options_(api.create(kCreateRunOptions, kReleaseRunOptions)) {
    api.call(kRunOptionsSetRunLogSeverityLevel, options_.get(), kFatal);
  }

  ~Helpers() {
    std::unique_lock lock(mutex_);
    should_wait_ = 0;
    changed_.notify_all();
    changed_.wait(lock, [&] { return sent_ == 0; });
  }

  // It is held for the length of a run that may have so many threads, its own included.
  class Share {
   public:
    Share(Helpers& helpers, int threads) : helpers_(helpers), threads_(threads) {
      helpers.begin_run(threads);
    }
    Share(const Share&) = delete;
    ~Share() {
      std::lock_guard lock(helpers_.mutex_);
      helpers_.asked_for_ -= threads_ - 1;
      --helpers_.runs_;
    }

   private:
    Helpers& helpers_;
    int threads_;
  };

 private:
  // Nothing changes when a run ends, since the next is likely to want the same.
  void begin_run(int threads) {
    std::unique_lock lock(mutex_);
    asked_for_ += threads - 1;
    // Each further run takes a core from the helpers, even in the middle of another.
    int may_help = std::max(0, std::min(asked_for_, count_ - runs_++));
    should_wait_ = count_ - may_help;
    if (waiting_ > should_wait_) changed_.notify_all();
    if (waiting_ >= should_wait_) return;
    int to_send = std::min(should_wait_, kMostSentForEach * count_ - sent_);
    sent_ += to_send;
    lock.unlock();
    while (to_send-- > 0) send_to_wait();
  }

  // A run that asks for no outputs is refused before it does any work.
  void send_to_wait() {
    is_sending = true;
    Handle status = api_.ask<Handle>(kRunAsync, session_, options_.get(), nullptr, nullptr,
                                     size_t{0}, nullptr, size_t{0}, nullptr, &wait_here, this);
    if (status) wait_here(this, nullptr, 0, status);
    is_sending = false;
  }

  static void wait_here(void* self, Handle*, size_t, Handle status) noexcept {
    Helpers& helpers = *static_cast<Helpers*>(self);
    helpers.api_.own(status, kReleaseStatus).reset();
    std::unique_lock lock(helpers.mutex_);
    if (!is_sending) {
      ++helpers.waiting_;
      helpers.changed_.wait(lock, [&] { return helpers.waiting_ > helpers.should_wait_; });
      --helpers.waiting_;
    }
    if (--helpers.sent_ == 0) helpers.changed_.notify_all();
  }

  // Each callback goes to a thread chosen at random, and may queue behind one that already waits.
  static constexpr int kMostSentForEach = 8;
  // The pool calls back at once, on the sender's own thread, if it has no room.
  static inline thread_local bool is_sending = false;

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
