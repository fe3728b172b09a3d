// The life of a stream. What the worker does is in worker.cc.
#include "generation/scheduler.h"

namespace asyncnnfw::generation {
namespace {

StreamPtr first_of(const RequestQueue& queue) {
  return queue.first() ? std::static_pointer_cast<Stream>(queue.first()->queued_self) : nullptr;
}

}  // namespace

Scheduler::Section::~Section() {
  scheduler_.fill_slots(*this);
  bool changed = scheduler_.changed_;
  lock.unlock();
  if (changed) scheduler_.alarm_.notify_one();
  CompletionPort::deliver(outbox);
}

Scheduler::Scheduler(Config& config)
    : max_streams_(config.max_streams),
      threads_(config.threads),
      share_cpus_(config.share_cpus),
      crashes_(config.decoder->crashes()),
      stepper_(std::make_unique<Stepper>(std::move(config.decoder), config.end_tokens,
                                         config.reuse_bytes)),
      admission_(config.limits) {
  running_.reserve(max_streams_);
}

std::shared_ptr<Scheduler> Scheduler::start(Config& config) {
  auto scheduler = std::make_shared<Scheduler>(config);
  try {
    scheduler->worker_ = std::thread([scheduler] { scheduler->work(); });
  } catch (const std::system_error& error) {
    throw Error(ErrorKind::unsupported,
                std::string("cannot start a worker thread: ") + error.what());
  }
  return scheduler;
}

Scheduler::~Scheduler() {
  if (worker_.joinable()) worker_.detach();
}

Scheduler::SubmitResult Scheduler::submit(const StreamPtr& stream, double timeout) {
  stream->prompt_length = stream->tokens.size();
  stream->arrival = Clock::now();
  stream->deadline = after(stream->arrival, timeout);

  Section section(*this);
  if (closed_) return SubmitResult::closed;
  if (admission_.limits.reject &&
      admission_.size() + parked_.size() >= admission_.limits.requests) {
    ++counts_.rejected;
    return SubmitResult::full;
  }
  stream->turn = turns_++;
  admission_.waiting.push(stream);
  if (stream->max_tokens == 0) {
    stream->finish = Finish::length;
    end(section, stream, std::nullopt);
  }
  return SubmitResult::accepted;
}

void Scheduler::acknowledge(Stream& stream) {
  std::lock_guard lock(mutex_);
  stream.announced = false;
}

Scheduler::Reading Scheduler::read(Stream& stream) {
  Section section(*this);
  Reading reading;
  if (!stream.unread.empty()) {
    reading.token = std::move(stream.unread.front());
    stream.unread.pop_front();
  }
  if (stream.paused && stream.unread.size() <= kBacklog / 2) resume(stream);
  reading.is_last = stream.ended && stream.unread.empty();
  return reading;
}

void Scheduler::withdraw(Stream& stream, Ending ending) {
  Section section(*this);
  if (stream.ended) return;
  StreamPtr kept = remove(stream);
  if (ending == Ending::expired) return expire(section, kept);
  ++(ending == Ending::stopped ? counts_.work.completed : counts_.cancelled);
}

void Scheduler::close(bool drain) {
  Section section(*this);
  closed_ = changed_ = true;
  while (StreamPtr stream = first_of(parked_)) resume(*stream);
  for (const StreamPtr& stream : running_) resume(*stream);
  if (drain) return;
  Error error = make_error(ErrorKind::closed, "the generator was closed before this stream ended");
  while (!running_.empty()) end(section, running_.back(), error);
  for (const RequestQueue* queue : {&admission_.ready, &admission_.waiting}) {
    while (StreamPtr stream = first_of(*queue)) end(section, stream, error);
  }
}

void Scheduler::join() {
  std::lock_guard lock(join_mutex_);
  if (worker_.joinable()) worker_.join();
}

Counts Scheduler::counts() {
  std::lock_guard lock(mutex_);
  counts_.queued = admission_.size() + parked_.size();
  counts_.running = running_.size();
  counts_.crashes = crashes_ ? crashes_->load() : 0;
  return counts_;
}

void Scheduler::fill_slots(Section& section) {
  for (;;) {
    admission_.admit(section.outbox);
    StreamPtr stream = first_of(admission_.ready);
    if (!stream) return;
    if (running_.size() == max_streams_) {
      auto paused = std::ranges::min_element(running_, {}, [](const StreamPtr& each) {
        return std::pair(!each->paused, each->priority);
      });
      if (!(*paused)->paused) return;
      parked_.push(*paused);
      running_.erase(paused);
    }
    admission_.ready.remove(*stream);
    if (!std::exchange(stream->started, true)) {
      stream->timing.queued = seconds_between(stream->arrival, Clock::now());
      counts_.work.queue_time.add(stream->timing.queued);
    }
    running_.push_back(std::move(stream));
    changed_ = true;
  }
}

void Scheduler::resume(Stream& stream) {
  stream.paused = false;
  // It was accepted long ago, so it needs no room in the queue, and keeps its turn.
  if (stream.queue == &parked_) admission_.ready.push(parked_.remove(stream));
  changed_ = true;
}

// Takes a stream out of the running for good, and returns the reference that was held to it.
StreamPtr Scheduler::remove(Stream& stream) {
  stream.progress = stream.started ? Progress::running : admission_.progress(stream);
  stream.total_seconds = seconds_between(stream.arrival, Clock::now());
  if (!stream.started) stream.timing.queued = stream.total_seconds;
  stream.ended = true;
  if (stream.queue) return std::static_pointer_cast<Stream>(stream.queue->remove(stream));
  auto place = std::ranges::find(running_, &stream, &StreamPtr::get);
  StreamPtr kept = std::move(*place);
  running_.erase(place);
  changed_ = true;
  auto is_wanted = [](const Stepper::Outcome& outcome) { return !outcome.stream->ended; };
  if (!in_step_.empty() && std::ranges::none_of(in_step_, is_wanted)) stop_.request_stop();
  return kept;
}

void Scheduler::end(Section& section, StreamPtr stream, std::optional<Error> error) {
  if (!stream->ended) remove(*stream);
  ++(error ? counts_.failed : counts_.work.completed);
  stream->error = std::move(error);
  announce(section, std::move(stream));
}

void Scheduler::expire(Section& section, StreamPtr stream) {
  ++counts_.expired;
  end(section, std::move(stream), make_error(ErrorKind::deadline, "the stream timed out"));
}

void Scheduler::announce(Section& section, StreamPtr stream) {
  if (std::exchange(stream->announced, true)) return;
  section.outbox.add(std::move(stream), &Request::ending);
}

}  // namespace asyncnnfw::generation
