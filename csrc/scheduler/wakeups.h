// When workers sleep, spin and wake. A state machine with no threads and no clock: the pool tells
// it what happened, under the pool's mutex, and does what it answers.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "scheduler/request.h"

namespace asyncnnfw {

// What is waiting for a worker.
struct Backlog {
  size_t requests = 0;
  int64_t full_batches = 0;
  // Whether every worker should look, however little there is: the devices differ, or workers wait
  // for their batches to fill.
  bool needs_everyone = false;
};

// Waking a thread costs more than running a small model, and a worker that is not needed competes
// with the event loop for a core. So as few workers as will do are kept awake.
//
// Invariants:
// - After `announce` of a backlog that is not empty, it has a worker that will look at it without
//   waiting for a batch to end: one that is looking, called, waking or standing by. The exception
//   is that all workers are busy.
// - At most one worker spins, and at most one stands by.
// - A worker stands by only while another is awake, so an idle pool has no timer.
// - `sleepers_` holds exactly the workers that are asleep or standing by.
class Wakeups {
 public:
  enum class State {
    looking,      // At the queue, or about to. Every worker starts here, and comes back here.
    busy,         // With a batch.
    spinning,     // Watching for a call, for a moment.
    called,       // It was spinning, and has been told to look.
    asleep,       // Until it is woken.
    standing_by,  // Asleep with a short timer, in case the batch ahead turns out to be slow.
    waking,       // It was asleep or standing by, and has been told to look.
  };

  // `quickest` tells, for each worker, whether no other device answers a lone request sooner.
  Wakeups(const std::vector<bool>& quickest, int cpus);

  State state(size_t worker) const { return workers_[worker].state; }
  size_t count(State state) const { return counts_[static_cast<size_t>(state)]; }

  // Whether the backlog would take longer than waking another worker does.
  bool help_pays(const Backlog& backlog) const;

  // The queue holds only the start of a burst. Workers leave it alone until the next `announce`.
  void hold_back() { held_back_ = true; }
  bool held_back() const { return held_back_; }

  // The queue has changed. Returns the worker to rouse, if one is needed.
  std::optional<size_t> announce(const Backlog& backlog);
  // Returns one more worker to rouse, or none once no worker spins or sleeps.
  std::optional<size_t> rouse_any();

  // A worker that is looking does one of these three. It found nothing to take in the last two, and
  // must look again by `until` at the latest.
  void begin_batch(size_t worker) { move(worker, State::busy); }
  // Returns when to stop spinning, or nothing if the worker should not spin.
  std::optional<Time> spin(size_t worker, Time now, Time until);
  // Returns when to wake unasked.
  Time sleep(size_t worker, Time now, Time until, const Backlog& backlog);

  // The worker is looking again.
  void end_batch(size_t worker) { move(worker, State::looking); }
  void end_rest(size_t worker, Time now);

  void record_run(double seconds);
  void set_quickest(size_t worker, bool quickest);

 private:
  struct Worker {
    bool quickest;
    State state = State::looking;
    Time rest_began = {};
  };

  void move(size_t worker, State state);

  const int cpus_;
  std::vector<Worker> workers_;
  std::array<size_t, static_cast<size_t>(State::waking) + 1> counts_{};
  std::vector<size_t> sleepers_;  // They wake from the back, where the warmest cache is.
  bool held_back_ = false;
  bool spin_pays_ = true;                // Whether work came within a spin's time of the last rest.
  std::optional<double> batch_seconds_;  // A moving average.
};

}  // namespace asyncnnfw
