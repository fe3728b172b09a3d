// What a pool's workers do. Wakeups decides when they rest and wake.
#include "scheduler/pool.h"

namespace asyncnnfw {

void Pool::work(Worker& worker) noexcept {
  name_this_thread("asyncnnfw");
  Choice choice;
  Batch batch;
  {
    Section section(mutex_);
    while (!finished()) {
      if (wakeups_.held_back()) {
        rest(section, worker, kNever);
        continue;
      }
      Time now = Clock::now();
      if (!plan(section, worker, now, choice, batch)) continue;
      take(section, worker, choice, now, batch);
      if (!batch.empty()) {
        std::stop_token stop = worker.stop.get_token();
        take_threads(worker, batch);
        section.leave();
        worker.executor->execute(batch, stop);
        section.enter();
        add_cpu_use({-1, -worker.threads});
        Time done = Clock::now();
        learn_from(worker, batch, seconds_between(now, done));
        settle(section, worker, batch, done);
      } else if (choice.expired.empty()) {
        rest(section, worker, choice.ready_at);
      }
    }
  }
  worker.executor.reset();
  if (++workers_gone_ == workers_.size()) release_free_memory();
}

// Chooses the next batch, and makes room to hold it. With no memory for that, it fails the first
// request and returns false.
bool Pool::plan(Section& section, Worker& worker, Time now, Choice& choice, Batch& batch) {
  size_t not_busy = workers_.size() - wakeups_.count(Wakeups::State::busy);
  int free_workers = wakeups_.help_pays(backlog()) ? not_busy : 1;
  try {
    choose(admission_.ready, layout_, policies_[worker.device], now, free_workers, closed_, choice);
    batch.reserve(choice.parts.size());
    worker.running.reserve(choice.parts.size());
    if (worker.stopped && !choice.parts.empty()) {
      worker.stop = {};
      worker.stopped = false;
    }
    return true;
  } catch (const std::bad_alloc&) {
    // Nothing above allocates for an empty queue.
    end(section, admission_.ready.first()->queued_self, out_of_memory(ErrorKind::inference), now);
    stop_unwanted_runs(section);
    after_change(section);
    return false;
  }
}

void Pool::take(Section& section, Worker& worker, const Choice& choice, Time now, Batch& batch) {
  if (choice.parts.empty() && choice.expired.empty()) return;
  for (Request* request : choice.expired) {
    end(section, request->queued_self, make_error(ErrorKind::deadline, "timed out"), now);
  }
  Histogram& queue_time = stats_.devices[worker.device].queue_time;
  for (auto [request, rows] : choice.parts) {
    if (request->rows_taken == 0) {
      request->first_taken = now;
      queue_time.add(seconds_between(request->arrival, now));
    }
    request->last_taken = now;
    worker.running.push_back(request);
    batch.push_back(admission_.ready.take(*request, rows));
  }
  if (!batch.empty()) wakeups_.begin_batch(worker.index);
  if (!choice.expired.empty()) stop_unwanted_runs(section);
  after_change(section);
}

void Pool::take_threads(Worker& worker, const Batch& batch) {
  const std::vector<int>& steps = policies_[worker.device].threads;
  worker.threads = steps[0];
  if (steps.size() > 1) {
    worker.bytes = 0;
    for (const Slice& slice : batch) {
      worker.bytes += slice.request->bytes / slice.request->rows * slice.rows;
    }
    int64_t not_busy = workers_.size() - wakeups_.count(Wakeups::State::busy);
    int waiting = std::min(admission_.ready.rows(), not_busy);
    worker.spare_threads = spare_threads(cpus_, cpu_use(), waiting);
    worker.threads = thread_choosers_[worker.device].choose(worker.bytes, worker.spare_threads);
    worker.executor->use_threads(worker.threads);
    if (worker.threads > 1) ++stats_.devices[worker.device].wide_batches;
  }
  add_cpu_use({1, worker.threads});
}

void Pool::learn_from(Worker& worker, const Batch& batch, double seconds) {
  const std::vector<RunRecord>& runs = worker.executor->runs;
  bool failed = std::ranges::any_of(batch, [](auto& slice) { return slice.error.has_value(); });
  if (runs.empty() || failed || worker.stopped) return;
  RunRecord run = runs[0];
  if (runs.size() == 1) {
    thread_choosers_[worker.device].record(worker.bytes, worker.spare_threads, worker.threads,
                                           run.seconds);
  } else {  // The batch failed and no request did, so its size may be to blame for all that time.
    run.seconds = seconds;
  }
  DevicePolicy& policy = policies_[worker.device];
  if (worker.threads != policy.threads[0]) return;  // Under load, a batch would not have those.
  size_choosers_[worker.device].record(run);
  policy.max_rows = size_choosers_[worker.device].limit();
}

void Pool::settle(Section& section, Worker& worker, Batch& batch, Time now) {
  wakeups_.end_batch(worker.index);
  worker.running.clear();

  DeviceStats& stats = stats_.devices[worker.device];
  for (const RunRecord& run : worker.executor->runs) {
    wakeups_.record_run(run.seconds);
    stats.add(run);
    if (!ranking_.record_run(worker.device, run.seconds)) continue;
    for (Worker& each : workers_)
      wakeups_.set_quickest(each.index, ranking_.is_quickest(each.device));
  }
  worker.executor->runs.clear();

  bool part_failed = false;
  for (Slice& slice : batch) {
    Request& request = *slice.request;
    if (request.ended) continue;
    request.rows_done += slice.rows;
    if (slice.batch_size > request.timing.batch_size) {
      request.timing.batch_size = slice.batch_size;
      request.timing.device = worker.device;
    }
    if (slice.error) {
      part_failed |= !slice.whole();
    } else if (request.rows_done == request.rows) {
      ++stats.completed;
    } else {
      continue;
    }
    end(section, std::move(slice.request), std::move(slice.error), now);
  }
  batch.clear();
  if (part_failed) {
    stop_unwanted_runs(section);
    after_change(section);
  }
}

// Returns when there may be work, or at `until`.
void Pool::rest(Section& section, Worker& worker, Time until) {
  Time now = Clock::now();
  worker.roused = false;
  if (auto end = wakeups_.spin(worker.index, now, until)) {
    section.leave();
    while (!worker.roused && Clock::now() < *end) std::this_thread::yield();
    section.enter();
  } else if (section.has_deferred_work()) {
    section.leave();  // Results must go out before any sleep, and the queue may change meanwhile.
    return section.enter();
  } else {
    until = wakeups_.sleep(worker.index, now, until, backlog());
    auto roused = [&] { return worker.roused.load(); };
    if (until == kNever) {
      worker.alarm.wait(section.lock, roused);
    } else {
      worker.alarm.wait_until(section.lock, until, roused);
    }
  }
  wakeups_.end_rest(worker.index, Clock::now());
}

Backlog Pool::backlog() const {
  const DevicePolicy& policy = policies_[0];
  const RequestQueue& ready = admission_.ready;
  return {.requests = ready.size(),
          .full_batches = policy.merge ? ready.rows() / policy.max_rows : std::ssize(ready),
          .needs_everyone = policies_.size() > 1 || policy.max_delay > 0};
}

// Makes sure that a worker will come for what is in the queue.
void Pool::announce(Section& section) {
  if (auto worker = wakeups_.announce(backlog())) rouse(section, *worker);
}

void Pool::rouse(Section& section, size_t index) {
  Worker& worker = workers_[index];
  worker.roused = true;
  if (wakeups_.state(index) == Wakeups::State::waking) section.wake(worker);
}

}  // namespace asyncnnfw
