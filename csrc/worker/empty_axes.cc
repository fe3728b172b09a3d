#include "worker/empty_axes.h"

#include "worker/isolated.h"

namespace asyncnnfw::worker {
namespace {

constexpr double kIdleSeconds = 2;
constexpr size_t kMostPatterns = 1024;  // Any more are tried each time.

// For each input, a bit for each axis that is empty.
using Pattern = std::vector<uint8_t>;
static_assert(kMaxRank <= 8);

uint8_t empty_axes(const Shape& shape) {
  uint8_t bits = 0;
  for (int axis = 0; axis < shape.rank; ++axis) bits |= (shape[axis] == 0) << axis;
  return bits;
}

class GuardedModel final : public Model {
 public:
  GuardedModel(std::shared_ptr<Model> model, std::shared_ptr<Supervisor> supervisor)
      : Model(*model), model_(std::move(model)), child_(std::move(supervisor)) {}

  std::unique_ptr<Runner> make_runner() override;

  // Returns false, having run nothing, if this process is known to survive the pattern.
  bool run_in_child(std::span<const TensorView> given, std::span<Tensor> results,
                    const std::stop_token& stop) {
    Pattern pattern;
    for (const TensorView& input : given) pattern.push_back(empty_axes(input.shape));
    std::unique_lock lock(mutex_);
    changed_.wait(lock, stop, [&] { return !child_is_busy_ || causes_.contains(pattern); });
    if (auto known = causes_.find(pattern); known != causes_.end()) {
      if (known->second.empty()) return false;
      refuse(given, known->second);
    }
    if (child_is_busy_) throw unwanted_run();

    child_is_busy_ = true;
    lock.unlock();
    std::string cause;
    std::exception_ptr error;
    try {
      cause = cause_of_death(given, results, stop);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    child_is_busy_ = false;
    changed_.notify_all();
    // An error shows nothing, since the run may have ended before the operator that would abort.
    if (error) std::rethrow_exception(error);
    if (causes_.size() < kMostPatterns) causes_.emplace(pattern, cause);
    if (!cause.empty()) refuse(given, cause);
    return true;
  }

 private:
  // Empty if the run succeeded. An earlier run may be the cause of a first death, but not of the
  // second, which is that of a new process.
  std::string cause_of_death(std::span<const TensorView> given, std::span<Tensor> results,
                             const std::stop_token& stop) {
    for (bool is_new = false;; is_new = true) {
      try {
        child_.prepare();
      } catch (const Error& error) {
        throw Error(ErrorKind::inference,
                    std::string("cannot try an empty input in another process: ") + error.what());
      }
      try {
        child_.run_trial(given, results, stop);
        return "";
      } catch (const Crash& crash) {
        if (crash.kind() != ErrorKind::crash) throw Error(ErrorKind::inference, crash.what());
        if (is_new) return crash.what();
      }
    }
  }

  [[noreturn]] void refuse(std::span<const TensorView> given, const std::string& cause) const {
    std::string shapes;
    for (size_t i = 0; i < given.size(); ++i) {
      if (!empty_axes(given[i].shape)) continue;
      std::string name = i < inputs.size() ? "'" + inputs[i].name + "'" : "an optional input";
      shapes += (shapes.empty() ? "" : " and ") + name + " of shape " + given[i].shape.text();
    }
    throw Error(ErrorKind::input, "this model cannot take an empty input such as " + shapes + ": " +
                                      cause + "; give each axis at least one element");
  }

  std::shared_ptr<Model> model_;
  IsolatedRunner child_;  // For the thread that set `child_is_busy_`.
  std::mutex mutex_;      // Guards the rest.
  std::condition_variable_any changed_;
  bool child_is_busy_ = false;
  std::map<Pattern, std::string> causes_;  // Why each killed the child. Empty if it is safe.
};

class GuardedRunner final : public Runner {
 public:
  GuardedRunner(std::shared_ptr<GuardedModel> model, std::unique_ptr<Runner> runner)
      : model_(std::move(model)), runner_(std::move(runner)) {}

  void run(std::span<const TensorView> inputs, std::span<Tensor> outputs,
           std::stop_token stop) override {
    bool any_empty = std::ranges::any_of(inputs, empty_axes, &TensorView::shape);
    if (any_empty && model_->run_in_child(inputs, outputs, stop)) return;
    runner_->run(inputs, outputs, std::move(stop));
  }

  void use_threads(int threads) noexcept override { runner_->use_threads(threads); }

 private:
  std::shared_ptr<GuardedModel> model_;
  std::unique_ptr<Runner> runner_;
};

std::unique_ptr<Runner> GuardedModel::make_runner() {
  auto self = std::static_pointer_cast<GuardedModel>(shared_from_this());
  return std::make_unique<GuardedRunner>(self, model_->make_runner());
}

}  // namespace

std::shared_ptr<Model> with_empty_axes_tried(std::shared_ptr<Model> model,
                                             const std::string& engine, const ModelSpec& spec,
                                             Launch launch) {
  auto is_static = [](const TensorSpec& input) {
    return input.has_rank && input.shape.is_static();
  };
  if (std::ranges::all_of(model->inputs, is_static) &&
      std::ranges::all_of(model->optional_inputs, is_static))
    return model;
  launch.label = "the model";  // A server's clients read these errors, and need not see its path.
  launch.idle_limit = kIdleSeconds;
  launch.trial_limit = kNoLimit;  // These are callers' requests, which they can cancel.
  try {
    auto supervisor = std::make_shared<Supervisor>(engine, spec, std::move(launch));
    return std::make_shared<GuardedModel>(std::move(model), std::move(supervisor));
  } catch (...) {
    throw current_error(ErrorKind::model);
  }
}

}  // namespace asyncnnfw::worker
