#pragma once

#include <condition_variable>

#include "generation/stepper.h"
#include "scheduler/admission.h"
#include "scheduler/completion_port.h"

namespace asyncnnfw::generation {

// A stream pauses when its reader is so many tokens behind, and goes on at half of that.
inline constexpr size_t kBacklog = 64;

struct Config {
  std::unique_ptr<Decoder> decoder;  // It has a slot for each of `max_streams`, at least.
  std::vector<int32_t> end_tokens;
  size_t max_streams = 1;
  size_t reuse_bytes = 0;
  Limits limits;
  int threads = 1;
  bool share_cpus = false;  // Whether a step takes fewer threads while other runs are under way.
};

struct Counts {
  uint64_t failed = 0, expired = 0, cancelled = 0, rejected = 0, queued = 0, running = 0;
  uint64_t prompt_tokens = 0, reused_tokens = 0, generated_tokens = 0;
  uint64_t held_tokens = 0, reuse_bytes = 0, crashes = 0;
  DeviceStats work;
};

// A generator's streams, and the one worker that computes their tokens. Any thread may call any
// method. Each stream that is accepted ends exactly once.
class Scheduler {
 public:
  // The worker keeps the scheduler alive until it is closed and has finished.
  static std::shared_ptr<Scheduler> start(Config& config);
  explicit Scheduler(Config& config);
  ~Scheduler();

  enum class SubmitResult { accepted, full, closed };
  SubmitResult submit(const StreamPtr& stream, double timeout);

  // Call when the stream has come to its port, and before reading.
  void acknowledge(Stream& stream);
  struct Reading {
    std::optional<Token> token;
    bool is_last = false;  // The stream has ended, and has nothing more to read.
  };
  Reading read(Stream& stream);

  enum class Ending { cancelled, expired, stopped };
  // Ends a stream on its caller's behalf, unless it has ended. It counts as completed if `stopped`.
  void withdraw(Stream& stream, Ending ending);

  // Accepts no more streams. With `drain` the others finish, whether or not they are being read.
  // Without, they fail.
  void close(bool drain);
  // Blocks until the scheduler is closed and its worker has released the engine.
  void join();
  Counts counts();

 private:
  // Holds the mutex. Before it lets go it fills the free slots, and after, it sends the news.
  class Section {
   public:
    explicit Section(Scheduler& scheduler) : lock(scheduler.mutex_), scheduler_(scheduler) {}
    ~Section();
    std::unique_lock<std::mutex> lock;
    RequestList outbox;

   private:
    Scheduler& scheduler_;
  };

  void work() noexcept;
  bool wait_for_work(std::vector<Stepper::Running>& running);
  void step(std::span<const Stepper::Running> running);
  void settle(std::span<Stepper::Outcome> outcomes);

  void fill_slots(Section& section);
  void resume(Stream& stream);
  void end(Section& section, StreamPtr stream, std::optional<Error> error);
  void expire(Section& section, StreamPtr stream);
  void announce(Section& section, StreamPtr stream);
  StreamPtr remove(Stream& stream);

  const size_t max_streams_;
  const int threads_;
  const bool share_cpus_;
  const std::shared_ptr<const CrashCount> crashes_;
  std::unique_ptr<Stepper> stepper_;  // Only the worker uses it.
  std::thread worker_;
  std::mutex join_mutex_;

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable alarm_;
  bool changed_ = false;  // Since the worker last looked.
  bool closed_ = false;
  uint64_t turns_ = 0;
  Counts counts_;
  // Until it ends, a stream is in one of these three.
  Admission admission_;
  std::vector<StreamPtr> running_;  // They have slots, or get them before the next step.
  RequestQueue parked_;             // They were paused, and gave their slots to others.
  std::span<const Stepper::Outcome> in_step_;
  std::stop_source stop_;  // It stops that step.
};

}  // namespace asyncnnfw::generation
