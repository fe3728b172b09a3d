// Keeps one model's worker process running, and decides who may use it.
#pragma once

#include <condition_variable>
#include <deque>

#include "support/child_process.h"
#include "worker/files.h"
#include "worker/protocol.h"

namespace asyncnnfw::worker {

struct Launch {
  std::string program;
  std::vector<std::string> environment;
  std::string label;  // The model, as messages name it.
  bool float_io = false;
  // All in seconds.
  double step_limit = kNoLimit;  // For a load, or a run that nobody could cancel.
  double run_limit = kNoLimit;   // For any other run.
  double grace = kNoLimit;       // How long a run may outlast its callers.
};

// What a runner throws once its `stop` has been requested.
inline Error unwanted_run() { return {ErrorKind::inference, "nobody waits for this run"}; }

// Any thread may call any method.
class Supervisor {
 public:
  // Makes a channel for each of the spec's runners, and starts no child yet. It shares the memory
  // of the spec's blobs, but does not keep them mapped.
  Supervisor(const std::string& engine, const ModelSpec& spec, Launch launch);
  ~Supervisor();

  const Launch launch;
  const std::string& engine() const { return job_.engine; }
  // The children that died, or had to be killed.
  std::shared_ptr<const CrashCount> crashes() const { return crashes_; }

  // Each channel has one user at a time.
  Channel& lend_channel();
  void take_back(Channel& channel);

  // The right to ask the child questions. While two turns overlap the child is not replaced, so the
  // channels are never reset under a thread that is using one.
  class Turn {
   public:
    // Waits for the turn, and for a child. A turn that is `alone` overlaps no other. Throws if
    // `stop` is requested first, or no process can be started.
    Turn(Supervisor& supervisor, bool alone, const std::stop_token& stop);
    Turn(const Turn&) = delete;
    ~Turn();

    // Replaces a child that has ended, if no other turn is under way.
    void revive(const std::stop_token& stop);
    bool began_with_no_other() const { return began_with_no_other_; }
    // These describe the child that the turn began with, or was last given by `revive`.
    uint64_t child_number() const { return supervisor_.child_number_; }
    bool child_ended() const { return !supervisor_.has_child_; }
    ExitStatus child_status() const { return supervisor_.status_; }
    // Whether it ended for a reason that is known, and so has nothing to do with a run in flight.
    bool child_was_dismissed() const;

    // How many runs the child has been given.
    uint64_t runs() const { return supervisor_.runs_; }
    void count_run() { ++supervisor_.runs_; }
    // Has the child look for questions that are no longer wanted.
    void announce_unwanted() { supervisor_.control_.signals().to_child.ring(); }

    // Marks a run as past its time limit.
    class Overdue {
     public:
      explicit Overdue(Turn& turn) : count_(turn.supervisor_.overdue_) { ++count_; }
      ~Overdue() { --count_; }
      bool is_the_only_one() const { return count_ == 1; }

     private:
      std::atomic<int>& count_;
    };

    enum class Reason {
      unknown,
      overran,  // A run or a load went on for too long.
      useless,  // It could not load the model, or is no longer needed. That is no crash.
    };
    // Ends the child, and waits for that. `bell` is that of the caller's channel.
    void kill(Reason reason, Bell& bell);

   private:
    void leave();

    Supervisor& supervisor_;
    bool began_with_no_other_;
  };

  // Failures with no good run between them put off the next start, for longer each time.
  void record_failure();
  void record_success();

 private:
  void start();
  void on_end(ExitStatus status);

  Job job_;
  const KeptFiles files_;
  std::optional<Descriptor> model_file_, weights_file_;
  Channel control_;
  std::deque<Channel> channels_;
  std::shared_ptr<CrashCount> crashes_ = std::make_shared<CrashCount>();
  std::atomic<uint64_t> runs_{0};
  std::atomic<Turn::Reason> reason_{Turn::Reason::unknown};  // Why this child was killed.
  std::atomic<int> failures_{0}, overdue_{0};
  std::atomic<bool> has_child_{false};
  ExitStatus status_;  // Written before `has_child_` turns false.

  std::mutex mutex_;  // Guards the rest. The holder of a turn may read the last two without it.
  std::condition_variable_any changed_;
  std::vector<Channel*> spare_channels_;
  int turns_ = 0, waiting_to_be_alone_ = 0;
  bool turn_is_alone_ = false;
  Time next_start_;
  uint64_t child_number_ = 0;
  std::unique_ptr<ChildProcess> child_;
};

}  // namespace asyncnnfw::worker
