#include "engines/onnxruntime/adapter.h"

#include <cstring>

#include "engines/onnxruntime/session.h"
#include "engines/turn.h"
#include "formats/onnx.h"

namespace asyncnnfw::onnxruntime {
namespace {

Shape shape_of(const Api& api, Handle info) {
  std::array<int64_t, kMaxRank> dims;
  auto rank = api.fetch<size_t>(kGetDimensionsCount, info);
  api.call(kGetDimensions, info, dims.data(), std::min(rank, dims.size()));
  return {dims.data(), rank};
}

std::string element_name(int element) {
  switch (element) {
      // clang-format off
    case 8: return "string";
    case 14: return "complex64";
    case 15: return "complex128";
    case 16: return "bfloat16";
    default: return "number " + std::to_string(element);
      // clang-format on
  }
}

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
    inputs = describe(opened.get(), "input", kSessionGetInputCount, kSessionGetInputName,
                      kSessionGetInputTypeInfo);
    outputs = describe(opened.get(), "output", kSessionGetOutputCount, kSessionGetOutputName,
                       kSessionGetOutputTypeInfo);
    if (outputs.empty()) throw Error(ErrorKind::model, "the model has no outputs");
    session = std::move(opened);
  }

  ~OnnxModel() override {
    auto turn = take_turn(takes_turns);
    session.reset();
  }

  std::unique_ptr<Runner> make_runner() override;

  const Api& api;
  Owned session{nullptr, nullptr};
  bool takes_turns = false;

 private:
  std::vector<TensorSpec> describe(Handle opened, const std::string& role, Function get_count,
                                   Function get_name, Function get_type) const {
    auto allocator = api.fetch<Handle>(kGetAllocatorWithDefaultOptions);
    std::vector<TensorSpec> specs(api.fetch<size_t>(get_count, opened));
    for (size_t i = 0; i < specs.size(); ++i) {
      auto name = api.fetch<char*>(get_name, opened, i, allocator);
      specs[i].name = name;
      api.call(kAllocatorFree, allocator, name);
      auto refuse = [&](const std::string& kind) {
        throw Error(ErrorKind::unsupported, role + " '" + specs[i].name + "' " + kind +
                                                "; only tensors of booleans, integers and floats "
                                                "are supported");
      };
      Owned type = api.create(get_type, kReleaseTypeInfo, opened, i);
      switch (api.fetch<int>(kGetOnnxTypeFromTypeInfo, type.get())) {
          // clang-format off
        case 1: break;
        case 2: refuse("is a sequence"); break;
        case 3: refuse("is a map"); break;
        default: refuse("is not a plain tensor");
          // clang-format on
      }
      auto info = api.fetch<Handle>(kCastTypeInfoToTensorInfo, type.get());
      int element = api.fetch<int>(kGetTensorElementType, info);
      auto known = dtype_of(onnx::kTypeCodes, element);
      if (!known) refuse("has type " + element_name(element));
      specs[i].dtype = *known;
      specs[i].shape = shape_of(api, info);
      for (int64_t& size : specs[i].shape.dims) size = std::max(size, kDynamic);
    }
    return specs;
  }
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
    for (size_t i = 0; i < inputs.size(); ++i) bind(i, inputs[i]);
    api_.call(kRunOptionsUnsetTerminate, options_.get());
    std::stop_callback terminate(
        stop, [this] { api_.ask<Handle>(kRunOptionsSetTerminate, options_.get()); });

    // ONNX Runtime allocates the outputs, since only it can know their shapes.
    auto turn = take_turn(model_->takes_turns);
    output_values_.assign(outputs.size(), nullptr);
    api_.call(kRun, model_->session.get(), options_.get(), input_names_.data(),
              input_values_.data(), inputs.size(), output_names_.data(), outputs.size(),
              output_values_.data());
    std::vector<Owned> results;
    results.reserve(outputs.size());
    for (Handle value : output_values_) results.push_back(api_.own(value, kReleaseValue));
    for (size_t i = 0; i < outputs.size(); ++i) {
      Handle value = results[i].get();
      Owned info = api_.create(kGetTensorTypeAndShape, kReleaseTensorTypeAndShapeInfo, value);
      std::byte* data = outputs[i].allocate(model_->outputs[i].dtype, shape_of(api_, info.get()));
      if (size_t bytes = outputs[i].bytes()) {
        std::memcpy(data, api_.fetch<void*>(kGetTensorMutableData, value), bytes);
      }
    }
  }

 private:
  // ONNX Runtime's view of our memory for one input, kept for as long as it stays right.
  struct Bound {
    TensorView view;
    Owned value{nullptr, nullptr};
  };

  void bind(size_t i, const TensorView& input) {
    Bound& bound = bound_[i];
    if (bound.view.data == input.data && bound.view.shape == input.shape) return;
    bound.value = api_.create(kCreateTensorWithData, kReleaseValue, memory_.get(), input.data,
                              input.bytes(), input.shape.begin(), size_t(input.shape.rank),
                              code_of(onnx::kTypeCodes, input.dtype).value());
    bound.view = input;
    input_values_[i] = bound.value.get();
  }

  std::shared_ptr<OnnxModel> model_;
  const Api& api_;
  Owned options_, memory_;
  std::vector<Bound> bound_;
  std::vector<const char*> input_names_, output_names_;
  std::vector<Handle> input_values_, output_values_;
};

std::unique_ptr<Runner> OnnxModel::make_runner() {
  return std::make_unique<OnnxRunner>(std::static_pointer_cast<OnnxModel>(shared_from_this()));
}

std::shared_ptr<Model> load(const ModelSpec& spec) { return std::make_shared<OnnxModel>(spec); }

// The providers that are built into the library, whether or not their hardware is here.
std::vector<Backend> backends(const Settings& settings) {
  const Api& api = Api::get(settings.at("library"));
  char** names = nullptr;
  int count = api.fetch<int>(kGetAvailableProviders, &names);
  std::vector<Backend> found;
  for (const char* name : std::span(names, count)) found.push_back({name, ""});
  api.call(kReleaseAvailableProviders, names, count);
  return found;
}

}  // namespace

Engine engine() { return {load, backends}; }

}  // namespace asyncnnfw::onnxruntime
