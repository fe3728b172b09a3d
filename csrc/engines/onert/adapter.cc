#include <cstring>

#include "engines/indices.h"
#include "engines/onert/contents.h"
#include "engines/onert/session.h"
#include "engines/plan_cache.h"
#include "engines/registry.h"

namespace asyncnnfw::onert {
namespace {

constexpr size_t kPlansPerRunner = 12;

// Everything that it takes to prepare a session. Runners share it.
struct Recipe {
  explicit Recipe(const ModelSpec& spec)
      : api(Api::open(spec.settings.at("library"))),
        package(spec.format == "nnpackage" ? spec.folder : ""),
        contents(inspect(*spec.blob, package, spec.signature)),
        blob(with_graph_first(spec.blob, contents.graph)),
        backends(spec.settings.at("backends")),
        threads(spec.threads),
        // A run whose shapes depend on the data can fail, which aborts under nnfw_run_async.
        runs_async(spec.settings.at("dispatch") == "run_async" &&
                   !contents.graph.shapes_may_follow_data),
        copies_outputs(!contents.is_chained &&
                       (backends == "cpu" || contents.graph.shapes_may_follow_data)) {}

  void load(Session& session) const {
    if (contents.is_chained || contents.is_opaque) {
      session.set_up(api.load_model_from_file, package.c_str());
    } else {
      session.load_from_buffer(blob->bytes());
    }
  }

  const Api& api;
  std::string package;
  Contents contents;
  std::shared_ptr<const Blob> blob;
  std::string backends;
  int threads;
  bool runs_async;
  // Only outputs that onert allocates may have a shape that depends on the data, and it cannot
  // allocate those of a chained package.
  bool copies_outputs;
};

// A session prepared for one set of input shapes. In 1.30 and 1.31, a change of shape after
// `prepare` overruns the scratch memory of some kernels (uint8 convolution, all of ruy's).
class Plan {
 public:
  Plan(const Recipe& recipe, std::span<const TensorView> inputs, size_t output_count)
      : recipe_(recipe), api_(recipe.api), session_(api_) {
    recipe.load(session_);
    session_.call(api_.set_available_backends, recipe.backends.c_str());
    // The environment could choose an executor that aborts after a failed run.
    session_.call(api_.set_config, "EXECUTOR", "Linear");
    if (recipe.copies_outputs) session_.call(api_.set_prepare_config, kInternalOutputs, "1");
    for (uint32_t i = 0; i < inputs.size(); ++i) {
      inputs_.push_back({inputs[i].shape, Info(inputs[i].dtype, inputs[i].shape)});
      if (inputs[i].bytes() == 0) {
        throw Error(ErrorKind::input, "onert cannot run an empty tensor, and input " +
                                          std::to_string(i) + " has shape " +
                                          inputs[i].shape.text());
      }
      // 1.30 refuses to be told of a scalar.
      if (inputs[i].shape.rank > 0) session_.call(api_.set_input_tensorinfo, i, &inputs_[i].info);
    }
    session_.config["NUM_THREADS"] = std::to_string(recipe.threads);
    session_.set_up(api_.prepare);
    for (uint32_t i = 0; i < output_count; ++i) {
      InfoOut info;
      session_.call(api_.output_tensorinfo, i, &info);
      if (recipe.copies_outputs) {
        session_.leave_output_inside(i, info);
      } else {
        outputs_.push_back({info.shape(), info});
      }
    }
  }

  bool fits(std::span<const TensorView> inputs) const {
    return std::ranges::equal(inputs, inputs_, {}, &TensorView::shape, &Binding::shape);
  }

  void run(std::span<const TensorView> inputs, std::span<Tensor> outputs) {
    for (uint32_t i = 0; i < inputs_.size(); ++i) {
      bind(api_.set_input, i, inputs_[i], inputs[i].data);
    }
    for (uint32_t i = 0; i < outputs_.size(); ++i) {
      Binding& output = outputs_[i];
      bind(api_.set_output, i, output, outputs[i].allocate(output.info.dtype(), output.shape));
    }
    // An error under nnfw_run_async aborts, so a plan makes its first run with nnfw_run.
    if (recipe_.runs_async && has_run_) {
      session_.start();
      session_.finish();
    } else {
      session_.call(api_.run);
      has_run_ = true;
    }
    for (uint32_t i = 0; i < outputs.size(); ++i) collect(i, outputs[i]);
  }

 private:
  struct Binding {
    Shape shape;
    Info info;
    std::byte* data = nullptr;
  };

  void bind(const auto& function, uint32_t index, Binding& binding, std::byte* data) {
    if (binding.data == data) return;
    size_t bytes = binding.shape.elements() * item_size(binding.info.dtype());
    session_.call(function, index, binding.info.type, data, bytes);
    binding.data = data;
  }

  void collect(uint32_t index, Tensor& output) {
    InfoOut info;
    if (!recipe_.copies_outputs) {
      session_.call(api_.output_tensorinfo, index, &info);
      output.shape = info.shape();  // A larger one would have failed the run.
      return;
    }
    const void* data = nullptr;
    session_.call(api_.get_output, index, &info, &data);
    output.allocate(info.dtype(), info.shape());
    if (output.bytes() == 0) return;
    if (!data)
      throw Error(ErrorKind::model, "onert left output " + std::to_string(index) + " unset");
    std::memcpy(output.buffer.data(), data, output.bytes());
  }

  const Recipe& recipe_;
  const Api& api_;
  Session session_;
  std::vector<Binding> inputs_, outputs_;
  bool has_run_ = false;
};

class OnertRunner : public Runner {
 public:
  explicit OnertRunner(std::shared_ptr<const Recipe> recipe) : recipe_(std::move(recipe)) {}

  void run(std::span<const TensorView> inputs, std::span<Tensor> outputs,
           std::stop_token) override {
    // The checks that every engine gets do not follow the inputs of a chained package.
    if (recipe_->contents.is_chained) check_indices(recipe_->contents.graph, inputs);
    auto fits = [&](const Plan& plan) { return plan.fits(inputs); };
    plans_.get(fits, [&] { return prepare(inputs, outputs.size()); }).run(inputs, outputs);
  }

 private:
  std::unique_ptr<Plan> prepare(std::span<const TensorView> inputs, size_t output_count) const {
    try {
      return std::make_unique<Plan>(*recipe_, inputs, output_count);
    } catch (const Error& error) {
      bool as_declared = std::ranges::equal(inputs, recipe_->contents.graph.inputs, {},
                                            &TensorView::shape, &TensorSpec::shape);
      if (error.kind() != ErrorKind::inference || !as_declared) throw;
      // The declared shapes failed, so the model is at fault.
      throw Error(ErrorKind::model, error.what());
    }
  }

  std::shared_ptr<const Recipe> recipe_;
  PlanCache<Plan> plans_{kPlansPerRunner};
};

class OnertModel : public Model {
 public:
  explicit OnertModel(const ModelSpec& spec) : recipe_(std::make_shared<Recipe>(spec)) {
    const Api& api = recipe_->api;
    Session session(api);
    recipe_->load(session);
    // With no kernel for it, onert crashes in nnfw_prepare.
    if (const auto& custom = recipe_->contents.graph.custom_operators; !custom.empty()) {
      throw Error(ErrorKind::model, "onert does not support the custom operator '" + custom[0] +
                                        "'; asyncnnfw.nnfw.Session can register a kernel for it");
    }
    // Asking onert also refuses the types that its API cannot pass.
    inputs = ask(session, api.input_size, api.input_tensorinfo, "input");
    outputs = ask(session, api.output_size, api.output_tensorinfo, "output");
    if (!recipe_->contents.is_opaque) {
      inputs = recipe_->contents.graph.inputs;
      outputs = recipe_->contents.graph.outputs;
    }
    signatures = recipe_->contents.graph.signatures;
    // Each plan of a chained package has its own weights, and a GPU's has its own kernels.
    bool on_cpu = recipe_->backends == "cpu";
    reshaping = on_cpu && !recipe_->contents.is_chained ? Reshaping::cached : Reshaping::costly;
    if (!on_cpu) check_backends_load();
  }

  std::unique_ptr<Runner> make_runner() override { return std::make_unique<OnertRunner>(recipe_); }

 private:
  // onert opens a backend only in nnfw_prepare, and an absent device must fail the load.
  void check_backends_load() const {
    std::vector<TensorView> shapes;
    for (const TensorSpec& input : inputs) {
      Shape& shape = shapes.emplace_back(TensorView{input.dtype, input.shape}).shape;
      std::ranges::replace(shape.dims, kDynamic, 1);
    }
    try {
      Plan trial(*recipe_, shapes, outputs.size());
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::unsupported) throw;  // Other failures may be the shape's.
    }
  }

  static std::vector<TensorSpec> ask(Session& session, const auto& count, const auto& describe,
                                     const std::string& side) {
    uint32_t size = 0;
    session.call(count, &size);
    std::vector<TensorSpec> specs;
    for (uint32_t i = 0; i < size; ++i) {
      InfoOut info;
      session.call(describe, i, &info);
      specs.push_back({side + std::to_string(i), "", info.dtype(), info.shape()});
    }
    return specs;
  }

  std::shared_ptr<const Recipe> recipe_;
};

std::shared_ptr<Model> load(const ModelSpec& spec) { return std::make_shared<OnertModel>(spec); }

}  // namespace

Engine engine() { return {load, nullptr}; }

}  // namespace asyncnnfw::onert
