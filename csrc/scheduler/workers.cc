// What a pool's workers do, and when they sleep and wake.
#include "scheduler/pool.h"

namespace asyncnnfw {
namespace {

using namespace std::chrono_literals;

// About what it costs to wake a thread. Less work than this is left to whoever is already awake,
// since another worker would only compete with the event loop for a core.
constexpr double kWakeSeconds = 50e-6;
// How long work that was left that way can wait, should the run ahead of it turn out to be slow.
constexpr auto kStandby = 1ms;
// How long a worker looks out for its callers' next requests before it sleeps.
constexpr auto kSpin = 150us;

}  // namespace

void Pool::work(Worker& worker) {
  name_this_thread("asyncnnfw");
  Choice choice;
  Batch batch;
  {
    Section section(mutex_);
    while (!finished()) {
      if (unannounced_) {
        rest(section, worker, kNever);
        continue;
      }
      Time now = Clock::now();
      int free_workers = help_pays() ? workers_.size() - busy_ : 1;
      choose(admission_.ready, layout_, policies_[worker.device], now, free_workers, closed_,
             choice);
      take(section, worker, choice, now, batch);
      if (!batch.empty()) {
        std::stop_token stop = worker.stop.get_token();
        section.leave();
        worker.executor->execute(batch, stop);
        section.enter();
        settle(section, worker, batch);
      } else if (choice.expired.empty()) {
        rest(section, worker, choice.ready_at);
      }
    }
  }
  worker.executor.reset();
}

void Pool::take(Section& section, Worker& worker, const Choice& choice, Time now, Batch& batch) {
  if (choice.parts.empty() && choice.expired.empty()) return;
  for (Request* request : choice.expired) {
    end(section, request->queued_self,
        Error(ErrorKind::deadline, "the request timed out before a worker was free"));
  }
  Histogram& queue_time = stats_.devices[worker.device].queue_time;
  for (auto [request, rows] : choice.parts) {
    if (request->rows_taken == 0) queue_time.add(seconds_between(request->arrival, now));
    worker.running.push_back(request);
    batch.push_back(admission_.ready.take(*request, rows));
  }
  if (!batch.empty()) ++busy_;
  if (!choice.expired.empty()) stop_unwanted_runs(section);
  advance(section);
}

void Pool::settle(Section& section, Worker& worker, Batch& batch) {
  --busy_;
  worker.running.clear();
  if (std::exchange(worker.stopped, false)) worker.stop = {};

  DeviceStats& stats = stats_.devices[worker.device];
  for (const RunRecord& run : worker.executor->runs) {
    batch_seconds_ += (run.seconds - batch_seconds_) / (stats.batch_size.total == 0 ? 1 : 8);
    stats.add(run);
  }
  worker.executor->runs.clear();

  bool part_failed = false;
  for (Slice& slice : batch) {
    Request& request = *slice.request;
    if (request.ended) continue;
    request.rows_done += slice.rows;
    if (slice.error) {
      part_failed |= !slice.whole();
    } else if (request.rows_done == request.rows) {
      ++stats.completed;
    } else {
      continue;
    }
    end(section, std::move(slice.request), std::move(slice.error));
  }
  batch.clear();
  if (part_failed) {
    stop_unwanted_runs(section);
    advance(section);
  }
}

// Returns when there may be work, or at `until`.
void Pool::rest(Section& section, Worker& worker, Time until) {
  Time start = Clock::now();
  bool first_choice = policies_[worker.device].quickest;
  // Spinning must leave a core for each busy worker and one for the event loop.
  bool spin = first_choice && spin_pays_ && !spinning_ && until == kNever &&
              static_cast<int>(busy_) + 2 <= cpus_;
  if (spin || section.has_errands()) {
    if (spin) spinning_ = true, called_ = false;
    section.leave();
    while (spin && !called_ && Clock::now() < start + kSpin) std::this_thread::yield();
    section.enter();
    if (spin) spinning_ = false, spin_pays_ = called_;
    return;
  }

  // A worker stands by only while another is awake, so an idle pool has no timer.
  bool stand_by = !standing_by_ && (busy_ > 0 || spinning_ || waking_ > 0) && !help_pays();
  if (stand_by) standing_by_ = true, until = std::min(until, start + kStandby);
  worker.woken = false;
  asleep_.insert(stand_by || !first_choice ? asleep_.begin() : asleep_.end(), &worker);
  auto woken = [&] { return worker.woken; };
  if (until == kNever) {
    worker.alarm.wait(section.lock, woken);
  } else {
    worker.alarm.wait_until(section.lock, until, woken);
  }
  if (stand_by) standing_by_ = false;
  if (worker.woken) {
    --waking_;
    if (Clock::now() < start + 2 * kSpin) spin_pays_ = true;
  } else {
    std::erase(asleep_, &worker);
  }
}

bool Pool::help_pays() const {
  const Policy& policy = policies_[0];
  if (policies_.size() > 1 || policy.max_delay > 0) return true;
  int64_t batches = policy.merge ? admission_.ready.rows() / policy.max_rows
                                 : static_cast<int64_t>(admission_.ready.size());
  return batch_seconds_ * (batches + 1) > kWakeSeconds;
}

// Sees to it that somebody will come for what is in the queue.
void Pool::call_for_help(Section& section) {
  unannounced_ = false;
  if (admission_.ready.size() == 0) return;
  if (spinning_) {
    called_ = true;  // It calls for more help, if need be, when it has taken its share.
  } else if (!asleep_.empty() && waking_ == 0 && (busy_ == 0 || !standing_by_ || help_pays())) {
    wake(section);
  }
}

void Pool::wake(Section& section) {
  Worker* worker = asleep_.back();
  asleep_.pop_back();
  worker->woken = true;
  ++waking_;
  section.to_wake.push_back(worker);
}

}  // namespace asyncnnfw
