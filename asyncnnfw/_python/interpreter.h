// How threads of ours use the interpreter, and stay harmless while it exits.
#pragma once

#include <Python.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <exception>
#include <memory>
#include <thread>
#include <utility>

#include "support/clock.h"
#include "support/process.h"

namespace asyncnnfw::python {

// Exit cannot wait for a user's function, which may never return. Python ends a thread that wants
// the GIL too late by unwinding its stack. The first `noexcept` frame, PyTorch's or ours, then
// calls std::terminate. So from `begin_exit` on, that call puts such a thread to sleep instead.
class Exit {
 public:
  static void park_this_thread_if_ended() { parks_ = true; }

  // Returns false once no more calls may start. Otherwise call `leave` afterwards.
  static bool enter() {
    ++inside_;
    if (!begun_) return true;
    --inside_;
    return false;
  }
  static void leave() { --inside_; }

  // Call from `atexit`, without the GIL. Calls under way get a moment to finish, so that few are
  // cut off while they hold a lock, such as that of sys.stdout.
  static void begin() {
    if (begun_.exchange(true)) return;
    previous_ = std::set_terminate([] {
      while (parks_) pause();
      previous_();
    });
    Time give_up = after(Clock::now(), 0.5);
    while (inside_ > 0 && Clock::now() < give_up)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }

 private:
  static inline thread_local bool parks_ = false;
  static inline std::atomic<int> inside_{0};
  static inline std::atomic<bool> begun_{false};
  static inline std::terminate_handler previous_;
  static inline const int fork_hook_ = pthread_atfork(nullptr, nullptr, [] { inside_ = 0; });
};

// A worker keeps one thread state for life, so that a function's `threading.local` data lasts.
class ThreadState {
 public:
  ThreadState() {
    PyGILState_Ensure();
    state_ = PyEval_SaveThread();
  }
  ~ThreadState() {
    if (!Exit::enter()) return;
    PyEval_RestoreThread(state_);
    PyGILState_Release(PyGILState_UNLOCKED);
    Exit::leave();
  }

 private:
  PyThreadState* state_;
};

// Calls `body` with the GIL. Returns false, and does not call it, if the interpreter is exiting.
bool with_gil(auto body) noexcept {
  if (!Exit::enter()) return false;
  Exit::park_this_thread_if_ended();
  if (!PyGILState_GetThisThreadState()) thread_local ThreadState kept;
  PyGILState_STATE gil = PyGILState_Ensure();
  body();
  PyGILState_Release(gil);
  Exit::leave();
  return true;
}

// Holds the exception behind an Error. A worker may drop it under the pool's mutex, which the GIL's
// holder may be waiting for. So dropping only puts it on a list, for `release_dropped`.
class Cause {
 public:
  // Needs the GIL.
  static std::shared_ptr<void*> hold(PyObject* exception) {
    std::shared_ptr<Cause> cause(new Cause, drop);
    cause->slot_ = Py_NewRef(exception);
    return {cause, &cause->slot_};
  }

  // Needs the GIL.
  static void release_dropped() {
    for (Cause* cause = dropped_.exchange(nullptr); cause;) {
      Py_DECREF(static_cast<PyObject*>(cause->slot_));
      delete std::exchange(cause, cause->next_);
    }
  }

 private:
  static void drop(Cause* cause) {
    if (!cause->slot_) return delete cause;
    cause->next_ = dropped_;
    while (!dropped_.compare_exchange_weak(cause->next_, cause)) {
    }
  }

  void* slot_ = nullptr;
  Cause* next_ = nullptr;
  static inline std::atomic<Cause*> dropped_{nullptr};
};

}  // namespace asyncnnfw::python
