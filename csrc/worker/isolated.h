// A model and its runners in a worker process. To a pool they are like any others.
#pragma once

#include "support/spinner.h"
#include "worker/supervisor.h"

namespace asyncnnfw::worker {

// When the child dies, the next run starts another.
class IsolatedRunner final : public Runner {
 public:
  explicit IsolatedRunner(std::shared_ptr<Supervisor> supervisor);
  ~IsolatedRunner() override;

  // Waits until the child has the model, and a runner for this one. Throws what the engine threw,
  // or Crash.
  Description prepare();

  // One run with a time limit, and no second attempt after a Crash. Returns the seconds that it
  // took, not counting any start of a child.
  double run_trial(std::span<const TensorView> inputs, std::span<Tensor> outputs) override;

  void run(std::span<const TensorView> inputs, std::span<Tensor> outputs,
           std::stop_token stop) override;
  void run_suspect(std::span<const TensorView> inputs, std::span<Tensor> outputs,
                   std::stop_token stop) override {
    run_into(inputs, {}, outputs, stop);
  }
  // It has the model to itself, so it finds out at once whether a crash was this run's doing.
  void run_into(std::span<const TensorView> inputs, std::span<const TensorView> places,
                std::span<Tensor> outputs, std::stop_token stop) override;
  SharedHeap* share_memory() override;
  void use_threads(int threads) noexcept override { threads_ = threads; }
  std::shared_ptr<const CrashCount> crashes() const override { return supervisor_->crashes(); }

 private:
  using Turn = Supervisor::Turn;

  enum class Outcome {
    answered,
    died,       // The child did, and any run that it has been given may be the cause.
    dismissed,  // The child ended for a reason that is not this question.
    late,       // It was answered after its time was up. `ask` never returns this.
    overran,    // This question took too long. The child was killed, unless it stopped in time.
  };

  // Sends the channel's message. `read_answer` is called with a Reader, unless the child answers
  // with an error, which is thrown.
  Outcome ask(Turn& turn, double limit, const std::stop_token& stop, auto read_answer);
  Outcome wait_for_answer(Turn& turn, uint32_t question, double limit, const std::stop_token& stop);
  Outcome ask_to_prepare(Turn& turn);
  Outcome ask_to_run(Turn& turn, std::span<const TensorView> inputs,
                     std::span<const TensorView> places, std::span<Tensor> outputs, double limit,
                     const std::stop_token& stop);
  Outcome prepare_again(Turn& turn);
  bool is_new_shape(std::span<const TensorView> inputs);
  [[noreturn]] void throw_overrun(const std::stop_token& stop) const;
  Crash failure(const Turn& turn, Outcome outcome, const std::string& doing, double limit) const;

  std::shared_ptr<Supervisor> supervisor_;
  const Launch& launch_;
  Channel& channel_;
  Spinner spinner_;
  int threads_ = 1;
  bool lends_outputs_ = false;
  uint64_t prepared_in_ = 0;  // The number of a child.
  Description description_;
  std::vector<TensorView> results_;
  std::deque<std::vector<Shape>> compiled_;  // The inputs' shapes in this child's latest runs.
};

class IsolatedModel final : public Model {
 public:
  // Starts the child, and waits for it to load the model. Throws what the engine threw, or Crash.
  IsolatedModel(const std::string& engine, const ModelSpec& spec, const Launch& launch);

  // There can be `spec.runners` at a time. The child lives for as long as any of them, or this.
  std::unique_ptr<Runner> make_runner() override;

  std::vector<TensorSpec> stored_inputs, stored_outputs;  // As they are behind float_io.

 private:
  std::shared_ptr<Supervisor> supervisor_;
};

// Like `load_model`, which it has the child call.
std::shared_ptr<Model> load_isolated(const std::string& engine, const ModelSpec& spec,
                                     const Launch& launch);

}  // namespace asyncnnfw::worker
