// What a generator's worker does.
#include "engines/direct.h"
#include "generation/scheduler.h"
#include "scheduler/threads.h"

namespace asyncnnfw::generation {

void Scheduler::work() noexcept {
  name_this_thread("asyncnnfw");
  for (std::vector<Stepper::Running> running;; running.clear()) {
    try {
      if (!wait_for_work(running)) break;
      step(running);
    } catch (const std::bad_alloc&) {
      // It was no one stream's doing. The latest to start makes way.
      Section section(*this);
      changed_ = true;
      if (!running_.empty()) end(section, running_.back(), out_of_memory(ErrorKind::inference));
    }
  }
  dispose(stepper_, fork_generation());
  release_free_memory();
}

// Gives the streams that are to have slots. Returns false once there will be no more.
bool Scheduler::wait_for_work(std::vector<Stepper::Running>& running) {
  Section section(*this);
  alarm_.wait(section.lock, [&] { return changed_; });
  // A stream's loop ends it on time too, but a loop may be blocked.
  Time now = Clock::now();
  for (size_t i = 0; i < running_.size();) {
    if (running_[i]->deadline > now) {
      ++i;
    } else {
      expire(section, running_[i]);
      fill_slots(section);
      i = 0;
    }
  }
  for (const StreamPtr& stream : running_) running.push_back({stream, stream->paused});
  changed_ = false;
  if (!closed_ || !running_.empty()) return true;
  counts_.held_tokens = counts_.reuse_bytes = 0;
  return false;
}

void Scheduler::step(std::span<const Stepper::Running> running) {
  std::vector<Stepper::Outcome> outcomes = stepper_->plan(running);
  if (!outcomes.empty()) {
    std::stop_source stop;
    {
      std::lock_guard lock(mutex_);
      in_step_ = outcomes;
      stop_ = stop;
      if (std::ranges::all_of(outcomes, [](auto& each) { return each.stream->ended.load(); })) {
        stop.request_stop();
      }
    }
    int threads = share_cpus_ ? spare_threads(threads_, cpu_use(), 0) : threads_;
    add_cpu_use({1, threads});
    stepper_->run(outcomes, threads, stop.get_token());
    add_cpu_use({-1, -threads});
  }
  settle(outcomes);
}

void Scheduler::settle(std::span<Stepper::Outcome> outcomes) {
  Section section(*this);
  in_step_ = {};
  changed_ |= !outcomes.empty();

  Stepper::Tally tally = std::exchange(stepper_->tally, {});
  for (const RunRecord& run : tally.runs) counts_.work.add(run);
  counts_.prompt_tokens += tally.prompt_tokens;
  counts_.reused_tokens += tally.reused_tokens;
  counts_.held_tokens = stepper_->held_tokens();
  counts_.reuse_bytes = stepper_->reuse_bytes();

  for (auto& [stream, token, end_token, finish, error] : outcomes) {
    if (stream->ended) continue;
    stream->end_token = end_token;
    if ((token || end_token) && !stream->first_token_seconds) {
      stream->first_token_seconds = seconds_between(stream->arrival, Clock::now());
    }
    if (token) {
      try {
        stream->unread.push_back(std::move(*token));
      } catch (const std::bad_alloc&) {
        error = out_of_memory(ErrorKind::inference);
      }
      ++counts_.generated_tokens;
      stream->paused = !closed_ && stream->unread.size() >= kBacklog;
      announce(section, stream);
    }
    if (!error) stream->finish = finish;
    if (error || finish != Finish::none) end(section, stream, std::move(error));
  }
}

}  // namespace asyncnnfw::generation
