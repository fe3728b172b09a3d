// The native half of asyncnnfw.nnfw.Session: a Session that is safe at exit, and can run any model
// in the background.
#pragma once

#include <future>
#include <optional>

#include "engines/onert/contents.h"
#include "engines/onert/session.h"
#include "support/process.h"

namespace asyncnnfw::onert {

class DirectSession {
 public:
  // `model` outlives the session, which may borrow its weights.
  DirectSession(const Api& api, std::shared_ptr<const Blob> model) : model_(std::move(model)) {
    EngineUse use;
    session_.emplace(api);
  }

  Session& session() { return *session_; }

  void call(const auto&... arguments) {
    EngineUse use;
    session_->call(arguments...);
  }

  void set_up(const auto&... arguments) {
    EngineUse use;
    session_->set_up(arguments...);
  }

  void load_from_buffer() {
    EngineUse use;
    session_->load_from_buffer(model_->bytes());
  }

  // An error under nnfw_run_async aborts, so a run that may fail uses nnfw_run on another thread.
  void start(bool may_fail) {
    EngineUse use;
    if (may_fail) {
      result_ = std::async(std::launch::async, [this] { call(session_->api.run); });
    } else {
      session_->start();
      running_.emplace();
    }
  }

  void finish() {
    if (result_.valid()) return result_.get();
    session_->finish();
    running_.reset();
  }

 private:
  std::shared_ptr<const Blob> model_;
  std::optional<EngineUse> running_;
  std::optional<Session> session_;
  std::future<void> result_;  // Last, so that it is waited for first.
};

}  // namespace asyncnnfw::onert
