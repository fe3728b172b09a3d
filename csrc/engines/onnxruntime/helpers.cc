#include "engines/onnxruntime/helpers.h"

#include <algorithm>

namespace asyncnnfw::onnxruntime {
namespace {

// Each callback goes to a thread chosen at random, and may queue behind one that already waits.
constexpr int kMostSentForEach = 8;

// The pool calls back at once, on the sender's own thread, if it has no room.
thread_local bool is_sending = false;

}  // namespace

Helpers::Helpers(const Api& api, Handle session, int count)
    : api_(api),
      session_(session),
      count_(count),
      options_(api.create(kCreateRunOptions, kReleaseRunOptions)) {
  api.call(kRunOptionsSetRunLogSeverityLevel, options_.get(), kFatal);
}

Helpers::~Helpers() {
  std::unique_lock lock(mutex_);
  should_wait_ = 0;
  changed_.notify_all();
  changed_.wait(lock, [&] { return sent_ == 0; });
}

// Nothing changes when a run ends, since the next is likely to want the same.
Helpers::Share::Share(Helpers& helpers, int threads) : helpers_(helpers), threads_(threads) {
  std::unique_lock lock(helpers.mutex_);
  helpers.asked_for_ += threads - 1;
  // Each further run takes a core from the helpers, even in the middle of another.
  int may_help = std::max(0, std::min(helpers.asked_for_, helpers.count_ - helpers.runs_++));
  helpers.should_wait_ = helpers.count_ - may_help;
  if (helpers.waiting_ > helpers.should_wait_) helpers.changed_.notify_all();
  if (helpers.waiting_ >= helpers.should_wait_) return;
  int to_send = std::min(helpers.should_wait_, kMostSentForEach * helpers.count_ - helpers.sent_);
  helpers.sent_ += to_send;
  lock.unlock();
  while (to_send-- > 0) helpers.send_to_wait();
}

Helpers::Share::~Share() {
  std::lock_guard lock(helpers_.mutex_);
  helpers_.asked_for_ -= threads_ - 1;
  --helpers_.runs_;
}

// A run that asks for no outputs is refused before it does any work.
void Helpers::send_to_wait() {
  is_sending = true;
  Handle status = api_.ask<Handle>(kRunAsync, session_, options_.get(), nullptr, nullptr, size_t{0},
                                   nullptr, size_t{0}, nullptr, &wait_here, this);
  if (status) wait_here(this, nullptr, 0, status);
  is_sending = false;
}

void Helpers::wait_here(void* self, Handle*, size_t, Handle status) noexcept {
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

}  // namespace asyncnnfw::onnxruntime
