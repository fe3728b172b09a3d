#include "worker/isolated.h"

#include <signal.h>

#include <sstream>

namespace asyncnnfw::worker {
namespace {

constexpr int kMostStarts = 3;       // For one run, before it fails for want of a child.
constexpr size_t kShapesKept = 8;    // Every engine keeps its plans for at least so many.
constexpr double kTimeToStop = 0.5;  // Seconds that a run gets for that, once it has overrun.

std::string text_of(double seconds) { return (std::ostringstream() << seconds << " s").str(); }

// These come from outside: SIGKILL, for one, from a kernel that is short of memory.
bool was_killed(ExitStatus status) { return status.signal == SIGKILL || status.signal == SIGTERM; }

std::string fate(ExitStatus status) {
  if (was_killed(status)) return "was killed (" + status.text() + ")";
  return (status.code < 0 ? "crashed (" : "ended (") + status.text() + ")";
}

}  // namespace

IsolatedRunner::IsolatedRunner(std::shared_ptr<Supervisor> supervisor)
    : supervisor_(std::move(supervisor)),
      launch_(supervisor_->launch),
      channel_(supervisor_->lend_channel()) {}

IsolatedRunner::~IsolatedRunner() { supervisor_->take_back(channel_); }

IsolatedRunner::Outcome IsolatedRunner::wait_for_answer(Turn& turn, uint32_t question, double limit,
                                                        const std::stop_token& stop) {
  Signals& signals = channel_.signals();
  auto is_answered = [&] { return signals.answered == question; };
  if (turn.began_with_no_other()) {
    spinner_.nap_and_watch(is_answered, [&](Time until) {
      uint32_t seen = signals.to_parent.rings();
      if (!is_answered()) signals.to_parent.wait(seen, until);
    });
  } else {
    spinner_.watch(is_answered);
  }
  if (is_answered()) return Outcome::answered;

  bool has_runner = prepared_in_ == turn.child_number();
  Time until = after(Clock::now(), limit);
  std::stop_callback wake(stop, [&] { signals.to_parent.ring_loudly(); });
  std::optional<Turn::Overdue> overdue;
  for (bool unwanted = false;;) {
    uint32_t seen = signals.to_parent.rings();
    bool ended = turn.child_ended();  // Read first, because the child may answer and then end.
    // A child that does not even listen has been stopped, which is not the run's fault.
    bool is_at_fault = !has_runner || signals.heard == question;
    if (is_answered()) return overdue && is_at_fault ? Outcome::late : Outcome::answered;
    if (ended) return turn.child_was_dismissed() ? Outcome::dismissed : Outcome::died;
    if (Clock::now() >= until && (unwanted || !has_runner)) {
      // Of several runs that are overdue, one may only have been waiting for another.
      is_at_fault &= !overdue || overdue->is_the_only_one();
      turn.kill(Turn::Reason::overran, signals.to_parent);
      return is_at_fault ? Outcome::overran : Outcome::dismissed;
    }
    if (!unwanted && Clock::now() >= until) overdue.emplace(turn);
    if (!unwanted && (overdue || stop.stop_requested())) {
      unwanted = true;
      signals.unwanted = question;
      turn.announce_unwanted();
      until = overdue ? after(Clock::now(), kTimeToStop)
                      : std::min(until, after(Clock::now(), launch_.grace));
    }
    signals.to_parent.wait(seen, until);
  }
}

IsolatedRunner::Outcome IsolatedRunner::ask(Turn& turn, double limit, const std::stop_token& stop,
                                            auto read_answer) {
  Signals& signals = channel_.signals();
  uint32_t question = signals.answered + 1;
  if (question == 0) ++question;
  signals.unwanted = signals.heard = 0;
  signals.asked = question;
  signals.to_child.ring();
  if (meanwhile) meanwhile();
  Outcome outcome = wait_for_answer(turn, question, limit, stop);
  spinner_.end_wait();

  std::unique_ptr<Channel, void (*)(Channel*)> trim(&channel_, [](Channel* it) { it->trim(); });
  try {
    if (outcome == Outcome::answered || outcome == Outcome::late) {
      Reader read(channel_);
      auto answer = read.next<Answer>();
      if (answer == Answer::done) {
        read_answer(read);
        return Outcome::answered;
      }
      if (answer != Answer::failed) throw Garbled();
      channel_.heap.distrust();
      if (outcome == Outcome::late) return Outcome::overran;
      throw read.error();
    }
  } catch (const Garbled&) {
    turn.kill(Turn::Reason::unknown, signals.to_parent);
    outcome = Outcome::died;
  }
  channel_.heap.distrust();
  return outcome;
}

IsolatedRunner::Outcome IsolatedRunner::ask_to_prepare(Turn& turn) {
  if (prepared_in_ == turn.child_number()) return Outcome::answered;
  Writer{channel_}(Question::prepare);
  Outcome outcome = ask(turn, launch_.step_limit, {}, [&](Reader& read) { read(description_); });
  if (outcome == Outcome::answered) prepared_in_ = turn.child_number();
  compiled_.clear();
  return outcome;
}

IsolatedRunner::Outcome IsolatedRunner::ask_to_run(Turn& turn, std::span<const TensorView> inputs,
                                                   std::span<const TensorView> places,
                                                   std::span<Tensor> outputs, double limit,
                                                   const std::stop_token& stop) {
  // Its callers may have left during a wait for the child, and it might cost another one its life.
  if (stop.stop_requested()) throw unwanted_run();
  if (description_.reshaping == Reshaping::costly && is_new_shape(inputs)) {
    limit += launch_.step_limit;  // The time to compile it is not the request's fault.
  }
  SharedHeap& heap = channel_.heap;
  Writer{channel_}(Question::run, threads_, heap.epoch(), inputs, places);
  turn.count_run();
  return ask(turn, limit, stop, [&](Reader& read) {
    read(results_);
    if (results_.size() != outputs.size()) throw Garbled();
    for (size_t i = 0; i < outputs.size(); ++i) {
      const TensorView& result = results_[i];
      if (i < places.size() && places[i].data) continue;
      if (!result.data) throw Garbled();
      if (lends_outputs_ && heap.offset_of(result.data)) {
        outputs[i].borrow(result);
      } else {
        outputs[i].assign(result);
      }
    }
    if (!lends_outputs_) heap.trim();
    supervisor_->record_success();
  });
}

bool IsolatedRunner::is_new_shape(std::span<const TensorView> inputs) {
  std::vector<Shape> shapes;
  for (const TensorView& input : inputs) shapes.push_back(input.shape);
  bool is_new = std::erase(compiled_, shapes) == 0;
  compiled_.push_front(std::move(shapes));
  if (compiled_.size() > kShapesKept) compiled_.pop_back();
  return is_new;
}

SharedHeap* IsolatedRunner::share_memory() {
  lends_outputs_ = true;
  return &channel_.heap;
}

void IsolatedRunner::throw_overrun(const std::stop_token& stop) const {
  if (stop.stop_requested()) throw unwanted_run();
  throw Crash("the request ran for longer than max_run_seconds, " + text_of(launch_.run_limit) +
                  ", and was ended; other requests are not affected",
              ErrorKind::overrun);
}

Crash IsolatedRunner::failure(const Turn& turn, Outcome outcome, const std::string& doing,
                              double limit) const {
  std::string what = doing + " " + launch_.label + " in a worker process";
  if (outcome == Outcome::overran) {
    return {
        supervisor_->engine() + " was still " + what + " after " + text_of(static_cast<int>(limit)),
        ErrorKind::overrun};
  }
  ExitStatus status = turn.child_status();
  std::string cause = was_killed(status) ? "; the machine may be short of memory" : "";
  if (doing == "loading" && cause.empty() && status.code < 0) {
    cause = "; the file is corrupt, or this engine cannot run it";
  }
  return {supervisor_->engine() + " " + fate(status) + " while " + what + cause};
}

Description IsolatedRunner::prepare() {
  for (;;) {
    Turn turn(*supervisor_, false, {});
    Outcome outcome = ask_to_prepare(turn);
    if (outcome == Outcome::answered) return description_;
    if (outcome != Outcome::dismissed) throw failure(turn, outcome, "loading", launch_.step_limit);
  }
}

double IsolatedRunner::run_trial(std::span<const TensorView> inputs, std::span<Tensor> outputs) {
  for (;;) {
    Turn turn(*supervisor_, false, {});
    Outcome outcome = ask_to_prepare(turn);
    if (outcome == Outcome::dismissed) continue;
    if (outcome != Outcome::answered) throw failure(turn, outcome, "loading", launch_.step_limit);
    Time start = Clock::now();
    outcome = ask_to_run(turn, inputs, {}, outputs, launch_.step_limit, {});
    if (outcome == Outcome::answered) return seconds_between(start, Clock::now());
    if (outcome != Outcome::dismissed) throw failure(turn, outcome, "running", launch_.step_limit);
  }
}

// The model has loaded before, so if it does not now, another child may do better.
IsolatedRunner::Outcome IsolatedRunner::prepare_again(Turn& turn) {
  try {
    return ask_to_prepare(turn);
  } catch (const Error& error) {
    turn.kill(Turn::Reason::useless, channel_.signals().to_parent);
    throw Crash(std::string("the model did not load again: ") + error.what());
  }
}

void IsolatedRunner::run(std::span<const TensorView> inputs, std::span<Tensor> outputs,
                         std::stop_token stop) {
  // After one interruption the run has the child to itself, so that it is sure to finish.
  for (bool alone = false;; alone = true) {
    Turn turn(*supervisor_, alone, stop);
    Outcome outcome = prepare_again(turn);
    if (outcome == Outcome::overran) throw Crash("the model took too long to load again");
    if (outcome == Outcome::answered) {
      outcome = ask_to_run(turn, inputs, {}, outputs, launch_.run_limit, stop);
    }
    if (outcome == Outcome::answered) return;
    if (outcome == Outcome::overran) throw_overrun(stop);
    if (outcome == Outcome::died) throw failure(turn, outcome, "running", kNoLimit);
  }
}

// An earlier run may have corrupted the child's memory, and left a later one to crash on that. So
// a run is blamed only for the death of a child that was given no other. A kill from outside may
// be a coincidence, so that must happen twice.
void IsolatedRunner::run_into(std::span<const TensorView> inputs,
                              std::span<const TensorView> places, std::span<Tensor> outputs,
                              std::stop_token stop) {
  std::optional<Turn> turn;
  bool killed_before = false;
  for (int failed_starts = 0;;) {
    try {
      if (!turn) turn.emplace(*supervisor_, true, stop);
      turn->revive(stop);
      Outcome outcome = prepare_again(*turn);
      if (outcome != Outcome::answered)
        throw failure(*turn, outcome, "loading", launch_.step_limit);
    } catch (const Crash& crash) {
      supervisor_->record_failure();
      if (++failed_starts < kMostStarts) continue;
      throw Error(
          ErrorKind::inference,
          std::string("the worker process died, and no other would start: ") + crash.what());
    }
    Outcome outcome = ask_to_run(*turn, inputs, places, outputs, launch_.run_limit, stop);
    if (outcome == Outcome::answered) return;
    if (outcome == Outcome::overran) throw_overrun(stop);
    if (outcome == Outcome::dismissed || turn->runs() > 1) continue;
    if (was_killed(turn->child_status()) && !std::exchange(killed_before, true)) continue;
    supervisor_->record_failure();
    throw Error(ErrorKind::costly,
                supervisor_->engine() + " " + fate(turn->child_status()) +
                    " on this request, in its worker process; other requests are not affected");
  }
}

IsolatedModel::IsolatedModel(const std::string& engine, const ModelSpec& spec, const Launch& launch)
    : supervisor_(std::make_shared<Supervisor>(engine, spec, launch)) {
  Description description = IsolatedRunner(supervisor_).prepare();
  inputs = std::move(description.inputs);
  outputs = std::move(description.outputs);
  optional_inputs = std::move(description.optional_inputs);
  stored_inputs = std::move(description.stored_inputs);
  stored_outputs = std::move(description.stored_outputs);
  signatures = std::move(description.signatures);
  notes = std::move(description.notes);
  reshaping = description.reshaping;
}

std::unique_ptr<Runner> IsolatedModel::make_runner() {
  auto runner = std::make_unique<IsolatedRunner>(supervisor_);
  runner->prepare();
  return runner;
}

std::shared_ptr<Model> load_isolated(const std::string& engine, const ModelSpec& spec,
                                     const Launch& launch) {
  try {
    return std::make_shared<IsolatedModel>(engine, spec, launch);
  } catch (...) {
    throw current_error(ErrorKind::model);
  }
}

}  // namespace asyncnnfw::worker
