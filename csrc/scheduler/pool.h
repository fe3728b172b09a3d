#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "scheduler/admission.h"
#include "scheduler/completion_port.h"
#include "scheduler/executor.h"
#include "scheduler/ranking.h"
#include "scheduler/sizes.h"
#include "scheduler/wakeups.h"

namespace asyncnnfw {

// One device's part of a pool.
struct DeviceWorkers {
  DevicePolicy policy;
  std::vector<std::unique_ptr<Runner>> runners;  // One for each worker.
  std::shared_ptr<DeviceGuard> guard = {};
};

struct PoolConfig {
  BatchLayout layout;
  std::vector<DeviceWorkers> devices;
  Limits limits;
  int cpus = 1;  // The process may use so many.
};

// A queue and the workers that serve it. Any thread may call any method. Each request that is
// accepted ends exactly once, and goes to its port then unless its caller withdrew it.
class Pool {
 public:
  // The workers keep the pool alive until it is closed and they have finished.
  static std::shared_ptr<Pool> start(PoolConfig& config);
  explicit Pool(PoolConfig& config);
  ~Pool();

  enum class SubmitResult {
    queued,
    queued_quietly,  // No worker was told: call `nudge` when the burst is over.
    waiting,         // For room. A deferred request goes to its port when that is held for it.
    invited,         // The request is deferred and its room is held: call `supply`.
    wrong_shape,
    too_large,
    full,
    closed,
  };
  // `in_burst` says that the caller's loop is about to submit more.
  SubmitResult submit(const RequestPtr& request, double timeout, bool in_burst);
  void nudge();
  // Queues an invited request, now that its inputs point to data.
  void supply(Request& request);

  // A deferred request is `refused` if its data turns out not to convert.
  enum class Ending { cancelled, expired, refused };
  // Ends a request on its caller's behalf. Returns false if it had already ended.
  bool withdraw(Request& request, Ending ending);

  // Accepts no more requests. Without `drain`, those of which no row has started fail.
  void close(bool drain);
  // Blocks until the pool is closed and its workers have released their engines and gone.
  void join();
  Stats stats();
  // Whether every worker is asleep.
  bool is_at_rest();

 private:
  struct Worker {
    size_t index, device;
    std::optional<Executor> executor;
    std::thread thread;
    // Guarded by the pool's mutex.
    std::condition_variable alarm;
    std::vector<Request*> running;
    std::stop_source stop;
    bool stopped = false;
    int64_t bytes = 0;                   // Its batch has so many.
    int spare_threads = 0, threads = 0;  // What that batch could have had, and has.
    // Set under the mutex. A worker that spins watches it without, so it has its own cache line.
    alignas(64) std::atomic<bool> roused{false};
  };

  // Holds the mutex. Whatever could wake another thread is collected, and done after the release,
  // so that the thread does not wake only to wait for the mutex.
  class Section {
   public:
    explicit Section(std::mutex& mutex) : lock(mutex, std::defer_lock) { enter(); }
    ~Section() { leave(); }
    void enter();
    void leave();
    bool has_deferred_work() const {
      return outbox.size() > 0 || !to_wake_.empty() || !to_stop_.empty();
    }
    // With no memory to note them in, these act at once.
    void wake(Worker& worker) noexcept;
    void stop(Worker& worker) noexcept;

    std::unique_lock<std::mutex> lock;
    RequestList outbox;

   private:
    std::vector<Worker*> to_wake_;
    std::vector<std::stop_source> to_stop_;
  };

  // Requests, in pool.cc.
  void end(Section& section, RequestPtr request, std::optional<Error> error, Time now);
  void take_out(Request& request, Time now);
  void stop_unwanted_runs(Section& section);
  void after_change(Section& section);

  // Workers, in workers.cc. All that a worker allocates for itself is in `plan`.
  void work(Worker& worker) noexcept;
  bool plan(Section& section, Worker& worker, Time now, Choice& choice, Batch& batch);
  void take(Section& section, Worker& worker, const Choice& choice, Time now, Batch& batch);
  void take_threads(Worker& worker, const Batch& batch);
  void learn_from(Worker& worker, const Batch& batch, double seconds);
  void settle(Section& section, Worker& worker, Batch& batch, Time now);
  void rest(Section& section, Worker& worker, Time until);
  void announce(Section& section);
  void rouse(Section& section, size_t worker);
  Backlog backlog() const;
  bool finished() const { return closed_ && admission_.size() == 0; }

  const BatchLayout layout_;
  const int cpus_;
  std::vector<DevicePolicy> policies_;
  std::deque<KnownFailures> failures_;  // For each device.
  std::deque<Worker> workers_;
  std::mutex join_mutex_;
  std::atomic<size_t> workers_gone_{0};
  // For each device that has a worker process: its count, and what that was before the pool began.
  std::vector<std::pair<std::shared_ptr<const CrashCount>, uint64_t>> crash_counts_;

  std::mutex mutex_;  // Guards the rest.
  Admission admission_;
  Stats stats_;
  bool closed_ = false;
  uint64_t turns_ = 0;
  Ranking ranking_;
  Wakeups wakeups_;
  // For each device. A policy's `max_rows` follows its SizeChooser.
  std::vector<ThreadChooser> thread_choosers_;
  std::vector<SizeChooser> size_choosers_;
};

}  // namespace asyncnnfw
