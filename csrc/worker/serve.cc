#include "worker/serve.h"

#include <sys/resource.h>
#include <unistd.h>

#include <cstdio>
#include <deque>
#include <mutex>

#include "engines/direct.h"
#include "engines/float_io.h"
#include "support/spinner.h"
#include "worker/files.h"
#include "worker/protocol.h"

namespace asyncnnfw::worker {
namespace {

constexpr uint32_t kShortRun = 1000;       // Microseconds. It cannot have touched much memory.
constexpr size_t kLeastGrowth = 96 << 20;  // Bytes that are worth loading the model again.
constexpr int kFirstWait = 2, kLongestWait = 600;  // Seconds.

// The microseconds of the longest run since this was last set to 0, if it was not short.
std::atomic<uint32_t> longest_run{0};

// Notes the time from its making to its end in `longest_run`.
struct Stopwatch {
  ~Stopwatch() {
    auto taken = static_cast<uint32_t>(std::min(seconds_between(start, Clock::now()) * 1e6, 4e9));
    if (taken > kShortRun && taken > longest_run && longest_run.exchange(taken) == 0) {
      wake_on_word(longest_run);
    }
  }
  Time start = Clock::now();
};

// The model, or else why it did not load.
struct Loaded {
  Loaded(Job job, Loader load) {
    try {
      job.spec.blob = std::make_shared<Blob>(dup(job.model_fd));
      if (job.weights_fd >= 0) job.spec.weights = std::make_shared<Blob>(dup(job.weights_fd));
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
  Responder(int fd, int heap_fd, Loaded loaded)
      : channel_(fd, heap_fd), loaded_(std::move(loaded)) {}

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
    Signals& signals = channel_.signals();
    uint32_t unwanted = signals.heard = signals.unwanted.load();
    if (question_ != 0 && unwanted == question_) stop_.request_stop();
  }
  void switch_to(Loaded loaded) {
    std::unique_ptr<Runner> runner = make_runner(*loaded.model);
    std::lock_guard between_runs(running_);
    std::swap(runner_, runner);
    std::swap(loaded_, loaded);
    outputs_.clear();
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
    std::lock_guard lock(running_);
    if (loaded_.error) throw *loaded_.error;
    Reader read(channel_);
    if (read.next<Question>() == Question::prepare) {
      if (!runner_) runner_ = make_runner(*loaded_.model);
      return Writer{channel_}(Answer::done, loaded_.description);
    }
    runner_->use_threads(read.next<int>());
    channel_.heap.follow(read.next<uint64_t>());
    read(inputs_, places_);
    outputs_.resize(loaded_.model->outputs.size());
    for (size_t i = 0; i < outputs_.size(); ++i) {
      if (loaded_.model->outputs[i].dtype != DType::text)
        outputs_[i].buffer.draw_from(&channel_.heap);
    }
    Stopwatch stopwatch;
    if (places_.empty()) {
      runner_->run(inputs_, outputs_, stop);
    } else {
      runner_->run_into(inputs_, places_, outputs_, stop);
    }
    Writer{channel_}(Answer::done, outputs_);
    for (Tensor& output : outputs_) output.buffer.trim();
  }

  Channel channel_;
  std::mutex running_;  // Guards the next four.
  Loaded loaded_;
  std::unique_ptr<Runner> runner_;
  std::vector<TensorView> inputs_, places_;
  std::vector<Tensor> outputs_;
  std::mutex mutex_;  // Guards the rest.
  uint32_t question_ = 0;
  std::stop_source stop_;
};

// Engines keep the memory that their largest run needed, each in places of its own. So once runs
// that long have ceased, a process that has grown much loads the model afresh, beside the old one.
// It waits longer each time, in case such runs are the rule.
void give_memory_back(const Job& job, Loader load, std::deque<Responder>& responders) try {
  name_this_thread("asyncnnfw");
  const KeptFiles files(job.spec.folder);
  size_t at_first = private_memory();
  for (std::chrono::seconds wait(kFirstWait);;) {
    while (longest_run == 0) wait_on_word(longest_run, 0, kNever);
    for (uint32_t longest = 0; longest_run > longest / 4; std::this_thread::sleep_for(wait)) {
      longest = std::max(longest, longest_run.exchange(0));
    }
    auto has_grown = [&] {
      return private_memory() > at_first + std::max(kLeastGrowth, 2 * at_first);
    };
    if (has_grown()) release_free_memory();
    if (!has_grown()) continue;
    wait = std::min(2 * wait, std::chrono::seconds(kLongestWait));
    try {
      files.restore();
      if (Loaded loaded(job, load); loaded.model) {
        for (Responder& responder : responders) responder.switch_to(loaded);
      }
    } catch (const std::exception&) {  // The old one goes on serving.
    }
    release_free_memory();
  }
} catch (const std::exception&) {  // The process serves on, and keeps its memory.
}

}  // namespace

void serve(int argc, char** argv, Loader load) {
  if (argc != 4) {
    std::fputs("This program is a part of asyncnnfw, which starts it when it is needed.\n", stderr);
    _exit(2);
  }
  die_with_parent(std::stoi(argv[1]));
  rlimit no_core{0, 0};
  setrlimit(RLIMIT_CORE, &no_core);

  Channel control(std::stoi(argv[2]), std::stoi(argv[3]));
  auto job = Reader(control).next<Job>();
  std::vector<int> own = job.channels;
  own.insert(own.end(), {control.fd(), control.heap.fd(), job.model_fd, job.weights_fd});
  close_descriptors_except(own);  // One of the parent's sockets would otherwise stay open here.

  std::deque<Responder> responders;
  try {
    Loaded loaded(job, load);
    release_free_memory();
    for (size_t i = 0; i < job.channels.size(); i += 2) {
      Responder& responder = responders.emplace_back(job.channels[i], job.channels[i + 1], loaded);
      std::thread(&Responder::respond_for_ever, &responder).detach();
    }
    // An accelerator would have to compile each shape again.
    if (loaded.model && loaded.model->reshaping != Reshaping::costly) {
      std::thread(give_memory_back, job, load, std::ref(responders)).detach();
    }
  } catch (const std::exception&) {
    _exit(1);
  }
  for (Bell& bell = control.signals().to_child;;) {
    uint32_t seen = bell.rings();
    for (Responder& responder : responders) responder.stop_if_unwanted();
    bell.wait(seen, kNever);
  }
}

}  // namespace asyncnnfw::worker
