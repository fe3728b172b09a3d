#include "engines/onnxruntime/per_shape.h"

#include "engines/fixed_shapes.h"
#include "engines/indices.h"
#include "formats/onnx_shapes.h"

namespace asyncnnfw::onnxruntime {
namespace {

using namespace std::string_literals;

class PerShapeModel final : public Model {
 public:
  PerShapeModel(const ModelSpec& spec, decltype(Engine::load) load)
      : Model(*load(for_describing(spec))), spec_(spec), load_(load) {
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
    for (size_t i = 0; i < inputs.size(); ++i) {
      check_fits_int32(inputs[i], given[i], "an NPU");
      if (float16_inputs_) check_fits_float16(inputs[i], given[i]);
    }
  }

  std::shared_ptr<Model> compiled_for(const Shapes& shapes) {
    return compiled_.get(shapes, [&] { return compile(shapes); });
  }

 private:
  // The CPU tells the inputs and outputs, as it would if it served.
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
    return load_(saved);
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
      load_(spec);
    });
    auto model = saved.blob ? import_saved(saved) : load_(with_shapes(shapes));
    auto name = &TensorSpec::name;
    if (!std::ranges::equal(model->inputs, inputs, {}, name, name) ||
        !std::ranges::equal(model->outputs, outputs, {}, name, name)) {
      throw Error(ErrorKind::model, "its compiled form has other inputs or outputs");
    }
    return model;
  }

  const ModelSpec spec_;
  const decltype(Engine::load) load_;
  const bool float16_inputs_ = spec_.settings.contains("float16_inputs");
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

}  // namespace

std::shared_ptr<Model> load_per_shape(const ModelSpec& spec, decltype(Engine::load) load) {
  // The shapes of these two are settled: a file in ONNX Runtime's own format, and a compiled one.
  auto bytes = spec.blob->bytes();
  std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if ((text.size() >= 8 && text.substr(4, 4) == "ORTM") || onnx::is_compiled(bytes)) {
    return load(spec);
  }
  return std::make_shared<PerShapeModel>(spec, load);
}

}  // namespace asyncnnfw::onnxruntime
