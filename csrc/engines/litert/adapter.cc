#include "engines/litert/adapter.h"

#include <filesystem>
#include <mutex>

#include "engines/litert/copy_outputs.h"
#include "engines/litert/plan.h"
#include "engines/litert/weight_cache.h"
#include "engines/plan_cache.h"
#include "engines/turn.h"
#include "formats/tflite.h"
#include "formats/weight_files.h"

namespace asyncnnfw::litert {
namespace {

constexpr size_t kPlansOnAccelerator = 8;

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
  explicit LitertModel(const ModelSpec& spec) : settings_(spec.settings), threads_(spec.threads) {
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
    recipe_.environment.reset();
  }

  std::unique_ptr<Runner> make_runner() override;
  bool accelerated() const { return reshaping == Reshaping::costly; }

  std::unique_ptr<Plan> make_plan() {
    std::lock_guard lock(mutex_);  // Only one plan at a time may write the weight cache.
    return first_ ? std::move(first_) : std::make_unique<Plan>(recipe_, *this);
  }

  // Makes later plans able to return outputs that their operators allocate.
  void copy_outputs() {
    std::lock_guard lock(mutex_);
    if (copies_outputs_) return;
    recipe_.blob = std::make_shared<Blob>(with_copied_outputs(recipe_.blob->bytes(), subgraph_));
    set_cpu_options();
    first_.reset();
    copies_outputs_ = true;
  }

 private:
  void set_cpu_options() {
    std::string toml = "num_threads = " + std::to_string(threads_) + "\n";
    // A finished cache cannot take new weights. Beside an accelerator XNNPACK gets other operators
    // as shapes change, so only the CPU alone uses one.
    if (settings_.at("device") == "cpu" && fits_weight_cache(recipe_.blob->bytes())) {
      // XNNPACK packs the weights into this file once, and later plans map them from there.
      recipe_.weight_cache = std::make_shared<MemoryFile>();
      toml += "weight_cache_file_path = \"" + recipe_.weight_cache->path() + "\"\n";
    }
    // The first name is LiteRT 2.3's and the second 2.4's. Each ignores the other.
    recipe_.options["xnnpack"] = recipe_.options["cpu_options"] = toml;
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
      throw Error(ErrorKind::unsupported,
                  "cannot use the " + device + ": " + error.what() +
                      ", so its driver failed or it lacks some of the model's operators" +
                      (fallback ? "" : hint));
    }
  }

  Settings settings_;
  int threads_, subgraph_;
  std::mutex mutex_;  // Guards the rest.
  Recipe recipe_;
  bool copies_outputs_ = false;
  std::unique_ptr<Plan> first_;  // Compiled while loading, and kept for the first runner.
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

 private:
  void attempt(std::span<const TensorView> inputs, std::span<Tensor> outputs,
               const std::stop_token& stop) {
    Plan& plan = plan_for(inputs);
    try {
      plan.run(inputs, outputs, stop);
    } catch (...) {
      if (plan.broken()) plans_.drop_latest();
      throw;
    }
  }

  Plan& plan_for(std::span<const TensorView> inputs) {
    return plans_.get(
        [&](const Plan& plan) { return !model_->accelerated() || plan.suits(inputs); },
        [&] { return model_->make_plan(); });
  }

  std::shared_ptr<LitertModel> model_;
  PlanCache<Plan> plans_{kPlansOnAccelerator};
};

std::unique_ptr<Runner> LitertModel::make_runner() {
  return std::make_unique<LitertRunner>(std::static_pointer_cast<LitertModel>(shared_from_this()));
}

std::shared_ptr<Model> load(const ModelSpec& spec) {
  auto turn = take_turn(spec.settings.at("device") != "cpu");
  return std::make_shared<LitertModel>(spec);
}

}  // namespace

Engine engine() { return {load, nullptr}; }

}  // namespace asyncnnfw::litert
