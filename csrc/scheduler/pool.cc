// The life of a request in a pool. What the workers do is in workers.cc.
#include "scheduler/pool.h"

namespace asyncnnfw {
namespace {

Ranking rank(const PoolConfig& config) {
  std::vector<double> seconds;
  for (const DeviceWorkers& device : config.devices) seconds.push_back(device.policy.seconds);
  return Ranking(seconds);
}

std::vector<bool> quickest_workers(const PoolConfig& config, const Ranking& ranking) {
  std::vector<bool> quickest;
  for (size_t i = 0; const DeviceWorkers& device : config.devices) {
    quickest.insert(quickest.end(), device.runners.size(), ranking.is_quickest(i++));
  }
  return quickest;
}

}  // namespace

void Pool::Section::enter() {
  // Holders leave within a microsecond or two, and sleeping on the mutex costs many times that.
  for (int tries = 0; tries < 200; ++tries) {
    if (lock.try_lock()) return;
    relax();
  }
  lock.lock();
}

void Pool::Section::leave() {
  lock.unlock();
  for (Worker* worker : to_wake_) worker->alarm.notify_one();
  to_wake_.clear();
  for (std::stop_source& stop : to_stop_) stop.request_stop();
  to_stop_.clear();
  CompletionPort::deliver(outbox);
}

void Pool::Section::wake(Worker& worker) noexcept {
  try {
    to_wake_.push_back(&worker);
  } catch (const std::bad_alloc&) {
    worker.alarm.notify_one();
  }
}

void Pool::Section::stop(Worker& worker) noexcept {
  try {
    to_stop_.push_back(worker.stop);
  } catch (const std::bad_alloc&) {
    worker.stop.request_stop();
  }
}

Pool::Pool(PoolConfig& config)
    : layout_(config.layout),
      cpus_(config.cpus),
      failures_(config.devices.size()),
      admission_(config.limits),
      ranking_(rank(config)),
      wakeups_(quickest_workers(config, ranking_), config.cpus) {
  for (DeviceWorkers& device : config.devices) policies_.push_back(device.policy);
  for (DevicePolicy& policy : policies_) {
    thread_choosers_.emplace_back(policy.threads);
    policy.max_rows = size_choosers_.emplace_back(policy).limit();
  }
  stats_.devices.resize(policies_.size());
  for (size_t device = 0; device < policies_.size(); ++device) {
    if (auto count = config.devices[device].runners.at(0)->crashes()) {
      crash_counts_.emplace_back(count, count->load());
    }
    for (auto& runner : config.devices[device].runners) {
      Worker& worker = workers_.emplace_back();
      worker.index = workers_.size() - 1;
      worker.device = device;
      worker.executor.emplace(layout_, policies_[device], failures_[device], std::move(runner),
                              config.devices[device].guard);
    }
    config.devices[device].guard.reset();  // Its engine goes with the last of those workers.
  }
}

std::shared_ptr<Pool> Pool::start(PoolConfig& config) {
  auto pool = std::make_shared<Pool>(config);
  try {
    for (Worker& worker : pool->workers_) {
      worker.thread = std::thread([pool, &worker] { pool->work(worker); });
    }
  } catch (const std::exception& error) {
    pool->close(false);
    pool->join();
    throw Error(ErrorKind::unsupported,
                std::string("cannot start a worker thread: ") + error.what() + "; lower workers=");
  }
  return pool;
}

Pool::~Pool() {
  for (Worker& worker : workers_) {
    if (worker.thread.joinable()) worker.thread.detach();
  }
}

Pool::SubmitResult Pool::submit(const RequestPtr& request, double timeout, bool in_burst) {
  if (!layout_.measure(*request)) return SubmitResult::wrong_shape;
  if (request->bytes > admission_.limits.bytes) return SubmitResult::too_large;
  request->arrival = Clock::now();
  request->deadline = after(request->arrival, timeout);

  Section section(mutex_);
  if (closed_) return SubmitResult::closed;
  request->turn = turns_++;
  if (!admission_.open_to(*request)) {
    if (admission_.limits.reject) {
      ++stats_.rejected;
      return SubmitResult::full;
    }
    admission_.waiting.push(request);
    // It may outrank a larger request that was holding up the line.
    if (admission_.waiting.first() == request.get()) after_change(section);
    return SubmitResult::waiting;
  }
  if (request->deferred) {
    admission_.invited.push(request);
    return SubmitResult::invited;
  }
  admission_.ready.push(request);
  // The loop cannot take a result before its burst ends, so a quick model loses nothing by
  // starting then, with a whole batch.
  const DevicePolicy& policy = policies_[0];
  if (in_burst && policy.merge && admission_.ready.rows() < policy.max_rows &&
      !wakeups_.help_pays(backlog())) {
    if (admission_.ready.size() == 1) wakeups_.hold_back();
    return SubmitResult::queued_quietly;
  }
  announce(section);
  return SubmitResult::queued;
}

void Pool::nudge() {
  Section section(mutex_);
  announce(section);
}

void Pool::supply(Request& request) {
  layout_.read_values(request);
  Section section(mutex_);
  if (request.ended) return;
  admission_.ready.push(admission_.invited.remove(request));
  announce(section);
}

bool Pool::withdraw(Request& request, Ending ending) {
  Section section(mutex_);
  if (request.ended) return false;
  take_out(request, Clock::now());
  request.ended = true;
  if (ending == Ending::cancelled) ++stats_.cancelled;
  if (ending == Ending::expired) ++stats_.failed, ++stats_.expired;
  if (request.rows_taken > 0) stop_unwanted_runs(section);
  after_change(section);
  return true;
}

void Pool::close(bool drain) {
  Section section(mutex_);
  closed_ = true;
  if (!drain) {
    Error error =
        make_error(ErrorKind::closed, "the session was closed before this request started");
    for (RequestQueue* queue : {&admission_.waiting, &admission_.invited, &admission_.ready}) {
      for (Request *request = queue->first(), *next; request; request = next) {
        next = queue->next(*request);
        if (request->rows_taken == 0) end(section, request->queued_self, error, Clock::now());
      }
    }
  }
  after_change(section);
}

void Pool::join() {
  std::lock_guard lock(join_mutex_);
  for (Worker& worker : workers_) {
    if (worker.thread.joinable()) worker.thread.join();
  }
}

Stats Pool::stats() {
  Section section(mutex_);
  stats_.queued = admission_.size();
  stats_.crashes = 0;
  for (const auto& [count, before] : crash_counts_) stats_.crashes += *count - before;
  return stats_;
}

bool Pool::is_at_rest() {
  using enum Wakeups::State;
  Section section(mutex_);
  return wakeups_.count(asleep) + wakeups_.count(standing_by) == workers_.size();
}

void Pool::end(Section& section, RequestPtr request, std::optional<Error> error, Time now) {
  take_out(*request, now);
  if (error) {
    ++stats_.failed;
    if (error->kind() == ErrorKind::deadline) ++stats_.expired;
    request->error = std::move(error);
  }
  request->ended = true;
  section.outbox.add(std::move(request), &Request::ending);
}

// Notes how far a request that is ending has come, and takes it out of any queue.
void Pool::take_out(Request& request, Time now) {
  Time taken = request.rows_taken > 0 ? request.first_taken : now;
  request.timing.queued = seconds_between(request.arrival, taken);
  request.timing.computed = seconds_between(taken, now);
  request.progress = admission_.progress(request);
  if (request.queue) request.queue->remove(request);
}

void Pool::stop_unwanted_runs(Section& section) {
  for (Worker& worker : workers_) {
    if (worker.running.empty() || worker.stopped) continue;
    if (std::ranges::all_of(worker.running, [](Request* r) { return r->ended.load(); })) {
      worker.stopped = true;
      section.stop(worker);
    }
  }
}

// Call after any change that may have made room in the queue, or left requests in it that no worker
// knows of.
void Pool::after_change(Section& section) {
  admission_.admit(section.outbox);
  announce(section);
  if (!closed_) return;
  while (auto worker = wakeups_.rouse_any()) rouse(section, *worker);
}

}  // namespace asyncnnfw
