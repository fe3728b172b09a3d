#include <filesystem>
#include <mutex>

#include "engines/litert/plan.h"
#include "engines/litert/workarounds.h"
#include "engines/plan_cache.h"
#include "engines/registry.h"
#include "engines/turn.h"
#include "formats/tflite.h"

namespace asyncnnfw::litert {
namespace {

constexpr size_t kPlansOnAccelerator = 8;
constexpr size_t kSmallModel = 8 << 20;  // Bytes. One more copy of such weights does not matter.

std::shared_ptr<void> make_environment(const Api& api, const Settings& settings,
                                       int32_t accelerators) {
  using enum EnvironmentOption::Tag;
  constexpr int kSilent = 4;
  std::string folder = std::filesystem::path(settings.at("library")).parent_path();
  std::vector<EnvironmentOption> options{
      {kAccelerators, accelerators}, {kLogLevel, kSilent}, {kLibraryFolder, folder}};
  if (accelerators & kNpu) {
    options.emplace_back(kDispatchFolder, settings.at("npu_dispatch"));
    if (auto compiler = settings.find("npu_compiler"); compiler != settings.end()) {
      options.emplace_back(kCompilerFolder, compiler->second);
    }
  }
  return create("start", api.CreateEnvironment, api.DestroyEnvironment, options.size(),
                options.data());
}

class LitertModel : public Model {
 public:
  explicit LitertModel(const ModelSpec& spec)
      : settings_(spec.settings), threads_(spec.threads), most_threads_(spec.most_threads()) {
    bool on_cpu = spec.settings.at("device") == "cpu";
    tflite::Graph graph = tflite::describe(spec.blob->bytes(), spec.signature, on_cpu);
    if (graph.max_rank > kMaxRank) {
      throw Error(ErrorKind::model, "LiteRT takes tensors of up to 8 dimensions, not " +
                                        std::to_string(graph.max_rank));
    }
    inputs = graph.inputs;
    outputs = graph.outputs;
    signatures = graph.signatures;
    subgraph_ = graph.subgraph;
    recipe_.variable_inputs = graph.variable_inputs;
    recipe_.api = &Api::get(spec.settings.at("library"));
    // LiteRT looks for a weight file in the working directory, unless the name is a whole path.
    auto bytes = spec.blob->bytes();
    recipe_.blob = tflite::weight_files(bytes).empty()
                       ? spec.blob
                       : std::make_shared<Blob>(tflite::with_weights_in(bytes, spec.folder));
    recipe_.signature = std::ranges::find(signatures, graph.signature) - signatures.begin();
    recipe_.options["runtime_options_string"] = "error_reporter_mode = 2\n";  // Buffers errors.
    set_cpu_options();
    if (!recipe_.weight_cache) notes.push_back("each worker needs its own copy of the weights");
    if (on_cpu) {
      compile_for_cpu();
    } else {
      compile_for_accelerator(spec.settings.at("device"));
    }
    try {
      first_->prepare();
    } catch (const Error& error) {
      // The file gives 1 for a dynamic dimension, which the model may well refuse.
      auto is_static = [](const TensorSpec& input) { return input.shape.is_static(); };
      if (error.kind() == ErrorKind::model || std::ranges::all_of(inputs, is_static)) {
        throw Error(ErrorKind::model, error.what());
      }
      first_.reset();
    }
  }

  ~LitertModel() override {
    auto turn = take_turn(accelerated());
    first_.reset();
    shared_plans_.clear();
    recipe_.environment.reset();
  }

  std::unique_ptr<Runner> make_runner() override;
  bool accelerated() const { return reshaping == Reshaping::costly; }

  std::unique_ptr<Plan> make_plan() {
    std::lock_guard lock(mutex_);  // Only one plan at a time may write the weight cache.
    return first_ ? std::move(first_) : std::make_unique<Plan>(recipe_, *this);
  }

  // A plan has threads of its own, so the runners share the plans that have several.
  struct SharedPlan {
    int threads;
    const Blob* made_from;
    std::unique_ptr<Plan> plan;
  };
  // Its `plan` is null if the model cannot have one.
  SharedPlan borrow_plan(int threads) {
    std::lock_guard lock(mutex_);
    auto found = std::ranges::find(shared_plans_, threads, &SharedPlan::threads);
    if (found != shared_plans_.end()) {
      SharedPlan plan = std::move(*found);
      shared_plans_.erase(found);
      return plan;
    }
    if (!recipe_.weight_cache && recipe_.blob->bytes().size() > kSmallModel) return {};
    Recipe recipe = recipe_;
    recipe.set_threads(threads);
    return {threads, recipe.blob.get(), std::make_unique<Plan>(recipe, *this)};
  }

  void return_plan(SharedPlan plan) {
    std::lock_guard lock(mutex_);
    if (plan.made_from != recipe_.blob.get()) return;  // See `copy_outputs`.
    shared_plans_.insert(shared_plans_.begin(), std::move(plan));
    int threads = 0;
    std::erase_if(shared_plans_, [&](const SharedPlan& each) {
      return (threads += each.threads) > 2 * most_threads_;
    });
  }

  void copy_outputs() {
    std::lock_guard lock(mutex_);
    if (copies_outputs_) return;
    recipe_.blob = std::make_shared<Blob>(with_copied_outputs(recipe_.blob->bytes(), subgraph_));
    set_cpu_options();
    first_.reset();
    shared_plans_.clear();
    copies_outputs_ = true;
  }

 private:
  void set_cpu_options() {
    // A finished cache cannot take new weights. Beside an accelerator XNNPACK gets other operators
    // as shapes change, so only the CPU alone uses one.
    if (settings_.at("device") == "cpu" && fits_weight_cache(recipe_.blob->bytes())) {
      recipe_.weight_cache = std::make_shared<MemoryFile>();
    } else {
      recipe_.weight_cache = nullptr;
    }
    recipe_.set_threads(threads_);
  }

  void compile_first(int32_t registered) {
    recipe_.environment = make_environment(*recipe_.api, settings_, registered);
    first_ = make_plan();
  }

  void compile_for_cpu() {
    try {
      return compile_first(kCpu);
    } catch (const Error&) {
      notes.push_back("XNNPACK refused the model, so it runs on LiteRT's slower kernels");
    }
    try {
      compile_first(0);
    } catch (const Error& error) {
      throw Error(ErrorKind::model,
                  error.what() + std::string(": it lacks an operator or a kind "
                                             "of quantization in it, or the file is corrupt"));
    }
  }

  void compile_for_accelerator(const std::string& device) {
    bool fallback = settings_.contains("cpu_fallback");
    recipe_.accelerators = (device == "gpu" ? kGpu : kNpu) | (fallback ? kCpu : 0);
    recipe_.options["gpu_options"] =
        settings_.at("precision") == "float16" ? "precision = 1\n" : "precision = 2\n";
    reshaping = Reshaping::costly;
    try {
      compile_first(recipe_.accelerators);
    } catch (const Error& error) {
      std::string hint = "; engine_options={'cpu_fallback': True} lets the CPU run such operators";
      std::string lacking = fallback ? "" : lacking_operators();
      if (lacking.empty()) {
        lacking = error.what() +
                  std::string(", so its driver failed or it lacks some of the model's operators");
      }
      throw Error(ErrorKind::unsupported,
                  "cannot use the " + device + ": " + lacking + (fallback ? "" : hint));
    }
  }

  // LiteRT keeps an accelerator's reasons only if the model compiles, so this lets the CPU help.
  std::string lacking_operators() const try {
    Recipe helped = recipe_;
    helped.accelerators |= kCpu;
    helped.environment = make_environment(*helped.api, settings_, helped.accelerators);
    helped.only_asking = true;
    return Plan(helped, *this).take_messages();
  } catch (const Error&) {
    return "";
  }

  Settings settings_;
  int threads_, most_threads_, subgraph_;
  std::mutex mutex_;  // Guards the rest.
  Recipe recipe_;
  bool copies_outputs_ = false;
  std::unique_ptr<Plan> first_;           // Compiled while loading, and kept for the first runner.
  std::vector<SharedPlan> shared_plans_;  // The most recently used comes first.
};

// On the CPU a resize costs less than running one row, so one plan serves every shape. An
// accelerator gets a plan for each: resized after a run, LiteRT 2.4's GPU keeps its old buffers,
// and returns zeros for the new rows.
class LitertRunner : public Runner {
 public:
  explicit LitertRunner(std::shared_ptr<LitertModel> model) : model_(std::move(model)) {
    auto turn = take_turn(model_->accelerated());
    plan_for({});
  }

  ~LitertRunner() override {
    auto turn = take_turn(model_->accelerated());
    plans_.clear();
  }

  void run(std::span<const TensorView> inputs, std::span<Tensor> outputs,
           std::stop_token stop) override {
    auto turn = take_turn(model_->accelerated());
    try {
      attempt(inputs, outputs, stop);
    } catch (const DynamicOutput&) {
      model_->copy_outputs();
      attempt(inputs, outputs, stop);
    }
  }

  void use_threads(int threads) noexcept override { threads_ = threads; }

 private:
  void attempt(std::span<const TensorView> inputs, std::span<Tensor> outputs,
               const std::stop_token& stop) {
    if (threads_ > 1 && attempt_with_threads(inputs, outputs, stop)) return;
    Plan& plan = plan_for(inputs);
    try {
      plan.run(inputs, outputs, stop);
    } catch (...) {
      if (plan.broken()) plans_.drop_latest();
      throw;
    }
  }

  bool attempt_with_threads(std::span<const TensorView> inputs, std::span<Tensor> outputs,
                            const std::stop_token& stop) {
    LitertModel::SharedPlan shared{};
    try {
      shared = model_->borrow_plan(threads_);
    } catch (const std::exception&) {  // The runner's own plan needs no more threads or memory.
    }
    if (!shared.plan) return false;
    try {
      shared.plan->run(inputs, outputs, stop);
    } catch (...) {
      if (!shared.plan->broken()) model_->return_plan(std::move(shared));
      throw;
    }
    model_->return_plan(std::move(shared));
    return true;
  }

  Plan& plan_for(std::span<const TensorView> inputs) {
    return plans_.get(
        [&](const Plan& plan) { return !model_->accelerated() || plan.suits(inputs); },
        [&] { return model_->make_plan(); });
  }

  std::shared_ptr<LitertModel> model_;
  int threads_ = 1;
  PlanCache<Plan> plans_{kPlansOnAccelerator};
};

std::unique_ptr<Runner> LitertModel::make_runner() {
  return std::make_unique<LitertRunner>(std::static_pointer_cast<LitertModel>(shared_from_this()));
}

}  // namespace

Engine engine() {
  auto load = [](const ModelSpec& spec) -> std::shared_ptr<Model> {
    auto turn = take_turn(spec.settings.at("device") != "cpu");
    return std::make_shared<LitertModel>(spec);
  };
  return {load, nullptr};
}

}  // namespace asyncnnfw::litert
