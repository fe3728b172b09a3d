#include "engines/armnn/adapter.h"

#include <armnn/ArmNN.hpp>
#include <armnnTfLiteParser/ITfLiteParser.hpp>
#include <mutex>
#include <set>
#include <sstream>

#include "formats/tflite.h"

namespace asyncnnfw::armnn {
namespace {

using ::armnn::BindingPointInfo;

// There is one, never destroyed, because a runtime's end unloads backends for the whole process.
struct Runtime {
  static Runtime& get() {
    static auto* runtime = new Runtime;
    return *runtime;
  }
  ::armnn::IRuntime* engine = ::armnn::IRuntime::CreateRaw({});
  std::mutex mutex;  // Held for every call but a run.
};

class ArmNnModel final : public Model {
 public:
  explicit ArmNnModel(const ModelSpec& spec)
      : graph(tflite::describe(spec.blob->bytes(), spec.signature)) {
    tflite::refuse_weight_files(spec.blob->bytes(), "Arm NN");
    std::istringstream names(spec.settings.at("backends"));
    for (std::string name; std::getline(names, name, ';');) backends_.emplace_back(name);
    auto* start = reinterpret_cast<const uint8_t*>(spec.blob->bytes().data());
    auto parser = armnnTfLiteParser::ITfLiteParser::Create();
    try {
      network_ = parser->CreateNetworkFromBinary({start, start + spec.blob->bytes().size()});
    } catch (const ::armnn::Exception& error) {
      std::string message = error.what();
      throw Error(ErrorKind::model, "Arm NN: " + message.substr(0, message.find("  at function ")));
    }
    if (graph.subgraph != 0) throw Error(ErrorKind::model, "Arm NN runs only the first signature");
    inputs = graph.inputs;
    outputs = graph.outputs;
    signatures = graph.signatures;
    input_bindings =
        bind(inputs, [&](auto& n) { return parser->GetNetworkInputBindingInfo(0, n); });
    output_bindings =
        bind(outputs, [&](auto& n) { return parser->GetNetworkOutputBindingInfo(0, n); });
  }

  std::unique_ptr<Runner> make_runner() override;

  ::armnn::NetworkId load_copy() const {
    Runtime& runtime = Runtime::get();
    std::lock_guard lock(runtime.mutex);
    std::vector<std::string> messages;
    auto optimized = ::armnn::Optimize(*network_, backends_, runtime.engine->GetDeviceSpec(),
                                       ::armnn::OptimizerOptions(), messages);
    ::armnn::NetworkId id;
    std::string message = messages.empty() ? "Arm NN cannot run this model" : messages.front();
    if (!optimized || runtime.engine->LoadNetwork(id, std::move(optimized), message) !=
                          ::armnn::Status::Success) {
      throw Error(ErrorKind::model, message);
    }
    return id;
  }

  const tflite::Graph graph;
  std::vector<BindingPointInfo> input_bindings, output_bindings;

 private:
  // Arm NN has no dynamic dimensions: each keeps the size that the file stores, as a rule 1.
  static std::vector<BindingPointInfo> bind(std::vector<TensorSpec>& specs, auto find) {
    std::vector<BindingPointInfo> bindings;
    std::set<::armnn::LayerBindingId> ids;
    for (TensorSpec& spec : specs) {
      auto [id, info] = bindings.emplace_back(find(spec.alias.empty() ? spec.name : spec.alias));
      for (int axis = 0; axis < spec.shape.rank; ++axis) {
        if (spec.shape[axis] == kDynamic) spec.shape[axis] = info.GetShape()[axis];
      }
      if (!ids.insert(id).second) {
        throw Error(ErrorKind::model, "Arm NN cannot tell two tensors called '" + spec.name +
                                          "' apart; use another engine");
      }
      if (info.GetNumBytes() != spec.shape.elements() * item_size(spec.dtype)) {
        throw Error(ErrorKind::model, "Arm NN gives '" + spec.name +
                                          "' another type or shape than the file does; "
                                          "use another engine");
      }
    }
    return bindings;
  }

  std::vector<::armnn::BackendId> backends_;
  ::armnn::INetworkPtr network_{nullptr, nullptr};
};

// From 21.11 on, Arm NN takes only inputs that are marked constant.
auto as_input(auto info) {
  if constexpr (requires { info.SetConstant(true); }) info.SetConstant(true);
  return info;
}

// A loaded network runs one request at a time, so each runner has its own.
class ArmNnRunner final : public Runner {
 public:
  explicit ArmNnRunner(std::shared_ptr<const ArmNnModel> model)
      : model_(std::move(model)), id_(model_->load_copy()) {}

  ~ArmNnRunner() override {
    std::lock_guard lock(Runtime::get().mutex);
    Runtime::get().engine->UnloadNetwork(id_);
  }

  void run(std::span<const TensorView> inputs, std::span<Tensor> outputs,
           std::stop_token) override {
    ::armnn::InputTensors sources;
    for (size_t i = 0; const auto& [id, info] : model_->input_bindings) {
      const TensorSpec& spec = model_->inputs[i];
      const TensorView& input = inputs[i++];
      if (input.shape != spec.shape) {
        throw Error(ErrorKind::inference, "Arm NN runs input '" + spec.name + "' only at shape " +
                                              spec.shape.text() + ", got " + input.shape.text());
      }
      sources.emplace_back(id, ::armnn::ConstTensor(as_input(info), input.data));
    }
    ::armnn::OutputTensors targets;
    for (size_t i = 0; const auto& [id, info] : model_->output_bindings) {
      const TensorSpec& spec = model_->outputs[i];
      targets.emplace_back(id,
                           ::armnn::Tensor(info, outputs[i++].allocate(spec.dtype, spec.shape)));
    }
    // Shapes and indices have been checked, so the request is not at fault. In 20.08, CpuAcc
    // accepts a model with int16 tensors and fails only here.
    if (Runtime::get().engine->EnqueueWorkload(id_, sources, targets) != ::armnn::Status::Success) {
      throw Error(ErrorKind::model,
                  "Arm NN loaded the model but cannot run it; use another backend or engine");
    }
  }

 private:
  std::shared_ptr<const ArmNnModel> model_;
  ::armnn::NetworkId id_;
};

std::unique_ptr<Runner> ArmNnModel::make_runner() {
  return std::make_unique<ArmNnRunner>(std::static_pointer_cast<ArmNnModel>(shared_from_this()));
}

std::shared_ptr<Model> load(const ModelSpec& spec) { return std::make_shared<ArmNnModel>(spec); }

std::vector<Backend> backends(const Settings&) {
  std::vector<Backend> found;
  for (const auto& id : Runtime::get().engine->GetDeviceSpec().GetSupportedBackends()) {
    found.push_back({id.Get(), ""});
  }
  return found;
}

}  // namespace
}  // namespace asyncnnfw::armnn

const asyncnnfw::Engine* asyncnnfw_armnn_engine() {
  static constexpr asyncnnfw::Engine engine{asyncnnfw::armnn::load, asyncnnfw::armnn::backends};
  return &engine;
}
