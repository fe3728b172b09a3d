#include "worker/serve.h"

#include <sys/resource.h>
#include <unistd.h>

#include <cstdio>
#include <deque>
#include <mutex>

#include "engines/direct.h"
#include "engines/float_io.h"
#include "support/spinner.h"
#include "worker/protocol.h"

namespace asyncnnfw::worker {
namespace {

// The model, or else why it did not load.
struct Loaded {
  Loaded(Job job, Loader load) {
    try {
      job.spec.blob = std::make_shared<Blob>(job.model_fd);
      if (job.weights_fd >= 0) job.spec.weights = std::make_shared<Blob>(job.weights_fd);
      auto stored = load(job.engine, job.spec);
      model = job.float_io ? with_float_io(stored) : stored;
      description = {model->inputs,     model->outputs, stored->inputs,   stored->outputs,
                     model->signatures, model->notes,   model->reshaping, model->optional_inputs};
    } catch (...) {
      error = current_error(ErrorKind::model);
    }
  }

  std::shared_ptr<Model> model;
  Description description;
  std::optional<Error> error;
};

// Answers the questions of one channel, with one runner.
class Responder {
 public:
  Responder(int fd, const Loaded& loaded) : channel_(fd), loaded_(loaded) {}

  void respond_for_ever() {
    name_this_thread("asyncnnfw");
    Signals& signals = channel_.signals();
    auto is_asked = [&] { return signals.asked != signals.answered; };
    for (Spinner spinner;;) {
      spinner.watch(is_asked);
      for (uint32_t seen; seen = signals.to_child.rings(), !is_asked();) {
        signals.to_child.wait(seen, kNever);
      }
      spinner.end_wait();
      uint32_t question = signals.asked;
      try {
        answer(begin(question));
      } catch (...) {
        Writer{channel_}(Answer::failed, current_error(ErrorKind::inference));
      }
      signals.answered = question;
      signals.to_parent.ring();
    }
  }

  // Any thread may call these two.
  void stop_if_unwanted() {
    std::lock_guard lock(mutex_);
    if (question_ != 0 && channel_.signals().unwanted == question_) stop_.request_stop();
  }
  // Whether it has had no question since the last call, and is not busy with an older one.
  bool stayed_idle() {
    uint32_t answered = channel_.signals().answered;
    return std::exchange(answered_before_, answered) == channel_.signals().asked;
  }

 private:
  std::stop_token begin(uint32_t question) {
    std::lock_guard lock(mutex_);
    if (stop_.stop_requested()) stop_ = {};
    question_ = question;
    if (channel_.signals().unwanted == question) stop_.request_stop();
    return stop_.get_token();
  }

  void answer(const std::stop_token& stop) {
    if (loaded_.error) throw *loaded_.error;
    Reader read(channel_);
    if (read.next<Question>() == Question::prepare) {
      if (!runner_) runner_ = make_runner(*loaded_.model);
      return Writer{channel_}(Answer::done, loaded_.description);
    }
    runner_->use_threads(read.next<int>());
    read(inputs_);
    outputs_.resize(loaded_.model->outputs.size());
    runner_->run(inputs_, outputs_, stop);
    Writer{channel_}(Answer::done, outputs_);
    for (Tensor& output : outputs_) output.buffer.trim();
  }

  Channel channel_;
  const Loaded& loaded_;
  std::unique_ptr<Runner> runner_;
  std::vector<TensorView> inputs_;
  std::vector<Tensor> outputs_;
  uint32_t answered_before_ = 0;
  std::mutex mutex_;  // Guards the rest.
  uint32_t question_ = 0;
  std::stop_source stop_;
};

}  // namespace

void serve(int argc, char** argv, Loader load) {
  if (argc != 3) {
    std::fputs("This program is a part of asyncnnfw, which starts it when it is needed.\n", stderr);
    _exit(2);
  }
  die_with_parent(std::stoi(argv[1]));
  rlimit no_core{0, 0};
  setrlimit(RLIMIT_CORE, &no_core);

  Channel control(std::stoi(argv[2]));
  auto job = Reader(control).next<Job>();
  std::vector<int> own = job.channels;
  own.insert(own.end(), {control.fd(), job.model_fd, job.weights_fd});
  close_descriptors_except(own);  // One of the parent's sockets would otherwise stay open here.

  Loaded loaded(job, load);
  release_free_memory();
  std::deque<Responder> responders;
  try {
    for (int fd : job.channels) {
      std::thread(&Responder::respond_for_ever, &responders.emplace_back(fd, loaded)).detach();
    }
  } catch (const std::exception&) {
    _exit(1);
  }
  Bell& bell = control.signals().to_child;
  for (Time next_look = after(Clock::now(), job.idle_seconds);;) {
    uint32_t seen = bell.rings();
    for (Responder& responder : responders) responder.stop_if_unwanted();
    bell.wait(seen, next_look);
    if (Clock::now() < next_look) continue;
    if (std::ranges::count_if(responders, &Responder::stayed_idle) == std::ssize(responders)) {
      _exit(kIdleExit);
    }
    next_look = after(Clock::now(), job.idle_seconds);
  }
}

}  // namespace asyncnnfw::worker
