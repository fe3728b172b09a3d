#include "worker/supervisor.h"

#include <unistd.h>

namespace asyncnnfw::worker {
namespace {

constexpr double kFirstPause = 0.025, kLongestPause = 1;  // Seconds.

}  // namespace

Supervisor::Supervisor(const std::string& engine, const ModelSpec& spec, Launch given)
    : launch(std::move(given)),
      job_{.engine = engine, .spec = spec, .float_io = launch.float_io},
      files_(spec.folder),
      channels_(spec.runners) {
  job_.spec.blob = job_.spec.weights = nullptr;
  job_.model_fd = model_file_.emplace(spec.blob->file().duplicate()).fd();
  if (spec.weights) job_.weights_fd = weights_file_.emplace(spec.weights->file().duplicate()).fd();
  for (Channel& channel : channels_) {
    job_.channels.insert(job_.channels.end(), {channel.fd(), channel.heap.fd()});
    spare_channels_.push_back(&channel);
  }
}

Supervisor::~Supervisor() {
  reason_ = Turn::Reason::useless;
  child_.reset();
}

Channel& Supervisor::lend_channel() {
  std::lock_guard lock(mutex_);
  if (spare_channels_.empty()) {
    throw Error(ErrorKind::unsupported, "the worker process was started for fewer runners");
  }
  Channel* channel = spare_channels_.back();
  spare_channels_.pop_back();
  return *channel;
}

void Supervisor::take_back(Channel& channel) {
  std::lock_guard lock(mutex_);
  spare_channels_.push_back(&channel);  // The vector has held them all, so this cannot throw.
}

void Supervisor::record_failure() {
  std::lock_guard lock(mutex_);
  int earlier = failures_++;
  double pause = earlier ? kFirstPause * (1 << std::min(earlier - 1, 20)) : 0;
  next_start_ = after(Clock::now(), std::min(pause, kLongestPause));
}

void Supervisor::record_success() {
  if (failures_ > 0) failures_ = 0;  // The test spares the workers a shared cache line to write.
}

void Supervisor::start() {
  child_.reset();
  files_.restore();
  // The last child may have written anything here, and the next must not find its questions.
  new (&control_.signals()) Signals;
  for (Channel& channel : channels_) new (&channel.signals()) Signals;
  Writer{control_}(job_);
  runs_ = 0;
  reason_ = Turn::Reason::unknown;
  ++child_number_;

  Command command{{launch.program, std::to_string(getpid()), std::to_string(control_.fd()),
                   std::to_string(control_.heap.fd())},
                  launch.environment,
                  job_.channels};
  for (int fd : {control_.fd(), control_.heap.fd(), job_.model_fd, job_.weights_fd}) {
    if (fd >= 0) command.descriptors.push_back(fd);
  }
  has_child_ = true;
  try {
    child_ = std::make_unique<ChildProcess>(command, [this](ExitStatus status) { on_end(status); });
  } catch (...) {
    has_child_ = false;
    throw;
  }
}

// It takes no lock, because `start` waits for it under the mutex.
void Supervisor::on_end(ExitStatus status) {
  if (reason_ != Turn::Reason::useless) ++*crashes_;
  status_ = status;
  has_child_ = false;
  for (Channel& channel : channels_) channel.signals().to_parent.ring_loudly();
}

Supervisor::Turn::Turn(Supervisor& supervisor, bool alone, const std::stop_token& stop)
    : supervisor_(supervisor) {
  Supervisor& s = supervisor;
  auto is_free = [&] {
    if (alone) return s.turns_ == 0;
    return s.waiting_to_be_alone_ == 0 && (s.turns_ == 0 || (!s.turn_is_alone_ && s.has_child_));
  };
  {
    std::unique_lock lock(s.mutex_);
    s.waiting_to_be_alone_ += alone;
    bool granted = is_free() || s.changed_.wait(lock, stop, is_free);
    s.waiting_to_be_alone_ -= alone;
    if (!granted) {
      s.changed_.notify_all();
      throw unwanted_run();
    }
    began_with_no_other_ = s.turns_++ == 0;
    s.turn_is_alone_ = alone;
    if (s.has_child_) return;
  }
  try {
    revive(stop);
  } catch (...) {
    leave();
    throw;
  }
}

Supervisor::Turn::~Turn() { leave(); }

void Supervisor::Turn::leave() {
  std::lock_guard lock(supervisor_.mutex_);
  if (--supervisor_.turns_ == 0) supervisor_.changed_.notify_all();
}

void Supervisor::Turn::revive(const std::stop_token& stop) {
  Supervisor& s = supervisor_;
  std::unique_lock lock(s.mutex_);
  if (s.has_child_ || s.turns_ > 1) return;
  // No other turn can begin during the pause, because there is no child.
  s.changed_.wait_until(lock, stop, Time(s.next_start_), [] { return false; });
  if (stop.stop_requested()) throw unwanted_run();
  try {
    s.start();
  } catch (const std::system_error& error) {
    throw Crash(std::string("cannot start a worker process: ") + error.what(),
                ErrorKind::not_started);
  }
  s.changed_.notify_all();
}

bool Supervisor::Turn::child_was_dismissed() const {
  return supervisor_.reason_ != Reason::unknown;
}

void Supervisor::Turn::kill(Reason reason, Bell& bell) {
  if (!child_ended()) supervisor_.reason_ = reason;
  supervisor_.child_->kill();
  for (uint32_t seen; seen = bell.rings(), !child_ended();) bell.wait(seen, kNever);
}

}  // namespace asyncnnfw::worker
