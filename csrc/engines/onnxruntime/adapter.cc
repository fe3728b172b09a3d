#include <bit>
#include <optional>

#include "engines/fixed_shapes.h"
#include "engines/indices.h"
#include "engines/onnxruntime/helpers.h"
#include "engines/onnxruntime/session.h"
#include "engines/registry.h"
#include "engines/turn.h"
#include "formats/onnx.h"

namespace asyncnnfw::onnxruntime {
namespace {

using namespace std::string_literals;  // GCC 12 warns wrongly when a short literal is assigned.

class OnnxModel : public Model {
 public:
  explicit OnnxModel(const ModelSpec& spec) : api(Api::get(spec.settings.at("library"))) {
    if (!spec.signature.empty()) {
      throw Error(ErrorKind::model, "an ONNX model has no signatures, so leave signature out");
    }
    if (auto provider = spec.settings.find("provider"); provider != spec.settings.end()) {
      takes_turns = provider->second == "WebGPU";
      reshaping = Reshaping::costly;  // Kernels are compiled or tuned for each new shape.
    }
    auto turn = take_turn(takes_turns);
    Owned opened = open_session(api, spec, notes);
    describe(api, opened.get(), *this);
    if (outputs.empty()) throw Error(ErrorKind::model, "the model has no outputs");
    session = std::move(opened);
    if (int most = spec.most_threads(); most > 1) helpers.emplace(api, session.get(), most - 1);
  }

  ~OnnxModel() override {
    auto turn = take_turn(takes_turns);
    helpers.reset();
    session.reset();
  }

  std::unique_ptr<Runner> make_runner() override;

  const Api& api;
  Owned session{nullptr, nullptr};
  std::optional<Helpers> helpers;
  bool takes_turns = false;
};

class OnnxRunner : public Runner {
 public:
  explicit OnnxRunner(std::shared_ptr<OnnxModel> model)
      : model_(std::move(model)),
        api_(model_->api),
        options_(api_.create(kCreateRunOptions, kReleaseRunOptions)),
        memory_(api_.create(kCreateCpuMemoryInfo, kReleaseMemoryInfo, 0, 0)),
        bound_(model_->inputs.size()),
        input_values_(model_->inputs.size()) {
    api_.call(kRunOptionsSetRunLogSeverityLevel, options_.get(), kFatal);
    for (const TensorSpec& input : model_->inputs) input_names_.push_back(input.name.c_str());
    for (const TensorSpec& output : model_->outputs) output_names_.push_back(output.name.c_str());
  }

  void run(std::span<const TensorView> inputs, std::span<Tensor> outputs,
           std::stop_token stop) override {
    run_into(inputs, {}, outputs, stop);
  }

  void run_into(std::span<const TensorView> inputs, std::span<const TensorView> places,
                std::span<Tensor> outputs, std::stop_token stop) override {
    for (size_t i = 0; i < bound_.size(); ++i) bind(i, inputs[i]);
    std::vector<Owned> optional = bind_optional(inputs.subspan(bound_.size()));
    api_.call(kRunOptionsUnsetTerminate, options_.get());
    std::stop_callback terminate(
        stop, [this] { api_.ask<Handle>(kRunOptionsSetTerminate, options_.get()); });

    auto turn = take_turn(model_->takes_turns);
    std::optional<Helpers::Share> share;
    if (model_->helpers) share.emplace(*model_->helpers, threads_);
    // ONNX Runtime allocates the outputs that have no place, since only it can know their shapes.
    auto is_placed = [&](size_t i) { return i < places.size() && places[i].data; };
    std::vector<Owned> values;
    values.reserve(outputs.size());
    output_values_.assign(outputs.size(), nullptr);
    for (size_t i = 0; i < places.size(); ++i) {
      if (!is_placed(i)) continue;
      output_values_[i] = values.emplace_back(to_value(api_, memory_.get(), places[i])).get();
    }
    api_.call(kRun, model_->session.get(), options_.get(), input_names_.data(),
              input_values_.data(), input_values_.size(), output_names_.data(), outputs.size(),
              output_values_.data());
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!is_placed(i)) values.push_back(api_.own(output_values_[i], kReleaseValue));
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!is_placed(i)) copy_value(api_, output_values_[i], model_->outputs[i].dtype, outputs[i]);
    }
  }

  void use_threads(int threads) noexcept override { threads_ = threads; }

 private:
  // ONNX Runtime's view of our memory for one input, kept for as long as it stays right.
  struct Bound {
    TensorView view;
    Owned value{nullptr, nullptr};
  };

  void bind(size_t i, const TensorView& input) {
    Bound& bound = bound_[i];
    bool same_memory = bound.view.data == input.data && bound.view.shape == input.shape;
    if (same_memory && input.dtype != DType::text) return;
    bound.value = to_value(api_, memory_.get(), input);
    bound.view = input;
    input_values_[i] = bound.value.get();
  }

  // Takes what follows the required inputs. The values that it returns must outlive the run.
  std::vector<Owned> bind_optional(std::span<const TensorView> given) {
    input_names_.resize(bound_.size());
    input_values_.resize(bound_.size());
    std::vector<Owned> values;
    for (size_t i = 1; i < given.size(); ++i) {
      int32_t place = reinterpret_cast<const int32_t*>(given[0].data)[i - 1];
      input_names_.push_back(model_->optional_inputs.at(place).name.c_str());
      input_values_.push_back(values.emplace_back(to_value(api_, memory_.get(), given[i])).get());
    }
    return values;
  }

  std::shared_ptr<OnnxModel> model_;
  const Api& api_;
  int threads_ = 1;
  Owned options_, memory_;
  std::vector<Bound> bound_;
  std::vector<const char*> input_names_, output_names_;
  std::vector<Handle> input_values_, output_values_;
};

std::unique_ptr<Runner> OnnxModel::make_runner() {
  return std::make_unique<OnnxRunner>(std::static_pointer_cast<OnnxModel>(shared_from_this()));
}

std::shared_ptr<Model> load_as_it_is(const ModelSpec& spec) {
  return std::make_shared<OnnxModel>(spec);
}

// Makes a session for each set of input shapes as a run brings it, for providers that need that.
class PerShapeModel final : public Model {
 public:
  explicit PerShapeModel(const ModelSpec& spec)
      : Model(*load_as_it_is(for_describing(spec))), spec_(spec) {
    reshaping = Reshaping::costly;
  }

  std::unique_ptr<Runner> make_runner() override;

  // QNN 2.7 keeps the low 32 bits of an integer.
  void check(std::span<const TensorView> given) const {
    if (given.size() > inputs.size()) {
      throw Error(ErrorKind::input,
                  "this device compiles the defaults of optional inputs into the model; "
                  "leave them out, or use the CPU");
    }
    for (size_t i = 0; i < inputs.size(); ++i) check_fits_int32(inputs[i], given[i], "an NPU");
  }

  std::shared_ptr<Model> compiled_for(const Shapes& shapes) {
    return compiled_.get(shapes, [&] { return compile(shapes); });
  }

 private:
  static ModelSpec for_describing(ModelSpec spec) {
    spec.settings.erase("provider");
    spec.settings["optimization"] = "0"s;
    spec.settings["session_config:session.disable_prepacking"] = "1"s;
    return spec;
  }

  ModelSpec with_shapes(const Shapes& shapes) const {
    std::vector<TensorSpec> fixed = inputs;
    for (size_t i = 0; i < fixed.size(); ++i) fixed[i].shape = shapes[i];
    std::string file = onnx::with_inputs(spec_.blob->bytes(), fixed);
    ModelSpec spec = spec_;
    spec.blob = std::make_shared<Blob>(std::as_bytes(std::span(file)));
    return spec;
  }

  std::shared_ptr<Model> import_saved(const ModelSpec& saved) const try {
    return load_as_it_is(saved);
  } catch (const Error&) {
    throw import_failure();
  }

  std::shared_ptr<Model> compile(const Shapes& shapes) const {
    ModelSpec saved = spec_;
    saved.blob = compiled_file(spec_.settings, shapes, [&](const std::string& path) {
      ModelSpec spec = with_shapes(shapes);
      spec.settings["session_config:ep.context_enable"] = "1"s;
      spec.settings["session_config:ep.context_embed_mode"] = "1"s;
      spec.settings["session_config:ep.context_file_path"] = path;
      load_as_it_is(spec);
    });
    auto model = saved.blob ? import_saved(saved) : load_as_it_is(with_shapes(shapes));
    auto name = &TensorSpec::name;
    if (!std::ranges::equal(model->inputs, inputs, {}, name, name) ||
        !std::ranges::equal(model->outputs, outputs, {}, name, name)) {
      throw Error(ErrorKind::model, "its compiled form has other inputs or outputs");
    }
    return model;
  }

  const ModelSpec spec_;
  ShapeCache<Model> compiled_;
};

class PerShapeRunner final : public Runner {
 public:
  explicit PerShapeRunner(std::shared_ptr<PerShapeModel> model) : model_(std::move(model)) {}

  void run(std::span<const TensorView> inputs, std::span<Tensor> outputs,
           std::stop_token stop) override {
    model_->check(inputs);
    if (!runner_ || !std::ranges::equal(inputs, shapes_, {}, &TensorView::shape)) {
      runner_.reset();
      shapes_.clear();
      for (const TensorView& input : inputs) shapes_.push_back(input.shape);
      runner_ = model_->compiled_for(shapes_)->make_runner();
    }
    runner_->run(inputs, outputs, stop);
  }

 private:
  std::shared_ptr<PerShapeModel> model_;
  Shapes shapes_;
  std::unique_ptr<Runner> runner_;  // For `shapes_`. Making one compiles nothing.
};

std::unique_ptr<Runner> PerShapeModel::make_runner() {
  return std::make_unique<PerShapeRunner>(
      std::static_pointer_cast<PerShapeModel>(shared_from_this()));
}

// Has a session for each of the pool's batch sizes, so that no convolution on CUDA sees its input
// change size. Each has a copy of the weights, and is loaded when its first batch comes.
class PerSizeModel final : public Model {
 public:
  // One for each of 1, 4, 16, 64 and 256 rows, and one for more.
  static constexpr size_t kSessions = 6;

  PerSizeModel(std::shared_ptr<Model> first, const ModelSpec& spec)
      : Model(*first), spec_(spec), sessions_{first} {}

  std::unique_ptr<Runner> make_runner() override;

  static size_t place_of(std::span<const TensorView> inputs) {
    bool has_rows = !inputs.empty() && inputs[0].shape.rank > 0 && inputs[0].shape[0] > 0;
    uint64_t rows = has_rows ? inputs[0].shape[0] : 1;
    return std::min<size_t>((std::bit_width(rows - 1) + 1) / 2, kSessions - 1);
  }

  std::unique_ptr<Runner> runner_for(size_t place) {
    std::lock_guard lock(mutex_);
    try {
      if (!sessions_[place]) sessions_[place] = load_as_it_is(spec_);
    } catch (const Error&) {  // The device has no room for another copy, so sizes must share.
      sessions_[place] = sessions_[0];
    }
    return sessions_[place]->make_runner();
  }

 private:
  const ModelSpec spec_;
  std::mutex mutex_;  // Guards the rest.
  std::array<std::shared_ptr<Model>, kSessions> sessions_;
};

class PerSizeRunner final : public Runner {
 public:
  explicit PerSizeRunner(std::shared_ptr<PerSizeModel> model) : model_(std::move(model)) {}

  void run(std::span<const TensorView> inputs, std::span<Tensor> outputs,
           std::stop_token stop) override {
    size_t place = PerSizeModel::place_of(inputs);
    if (!runners_[place]) runners_[place] = model_->runner_for(place);
    runners_[place]->run(inputs, outputs, stop);
  }

 private:
  std::shared_ptr<PerSizeModel> model_;
  std::array<std::unique_ptr<Runner>, PerSizeModel::kSessions> runners_;
};

std::unique_ptr<Runner> PerSizeModel::make_runner() {
  return std::make_unique<PerSizeRunner>(
      std::static_pointer_cast<PerSizeModel>(shared_from_this()));
}

std::shared_ptr<Model> load(const ModelSpec& spec) {
  if (spec.settings.contains("session_per_size") && !spec.settings.contains("fixed_shapes")) {
    return std::make_shared<PerSizeModel>(load_as_it_is(spec), spec);
  }
  if (!spec.settings.contains("fixed_shapes")) return load_as_it_is(spec);
  // A file in ONNX Runtime's own format, and a compiled one, have their shapes fixed already.
  auto bytes = spec.blob->bytes();
  std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if ((text.size() >= 8 && text.substr(4, 4) == "ORTM") || onnx::is_compiled(bytes)) {
    return load_as_it_is(spec);
  }
  return std::make_shared<PerShapeModel>(spec);
}

}  // namespace

Engine engine() { return {load, backends}; }

}  // namespace asyncnnfw::onnxruntime
