#include <filesystem>
#include <mutex>
#include <sstream>
#include <thread>

#include "engines/fixed_shapes.h"
#include "engines/indices.h"
#include "engines/openvino/program.h"
#include "engines/openvino/screen.h"
#include "engines/plan_cache.h"
#include "engines/registry.h"
#include "support/process.h"

namespace asyncnnfw::openvino {
namespace {

constexpr size_t kProgramsPerRunner = 12;

// Bytes. Each compiled model repacks the weights, so a larger one keeps to one thread for a run.
constexpr size_t kLargestCompiledTwice = 128 << 20;

class OpenVinoModel final : public Model {
 public:
  explicit OpenVinoModel(const ModelSpec& spec)
      : api_(Api::get(spec.settings.at("library"))),
        source_(read_source(api_, spec)),
        settings_(spec.settings),
        device_(spec.settings.at("device")),
        on_cpu_(device_ == "CPU"),
        fixed_shapes_(spec.settings.contains("fixed_shapes")),
        // OpenVINO 2025.4 and 2026.5: streams that share quantized weights race to dequantize
        // them in place, and then give wrong results with no error.
        shared_(!(on_cpu_ && source_.graph.quantized)),
        screen_([this](auto given) { return objection(given); }, source_.graph.branches,
                branch_inputs()) {
    inputs = source_.graph.inputs;
    outputs = source_.graph.outputs;
    signatures = source_.graph.signatures;
    reshaping = on_cpu_ && !fixed_shapes_ ? Reshaping::cheap : Reshaping::costly;
    properties_ = choose_properties(spec, shared_ ? spec.runners : 1, spec.threads);
    for (size_t i : source_.used_inputs) declared_.push_back(inputs[i].shape);
    current_ = declared_;
    if (fixed_shapes_) return;
    loosen();
    try {
      as_declared_ = make_program(declared_, properties_);
    } catch (const Error& error) {
      throw Error(error.kind() == kFailed ? ErrorKind::model : error.kind(), error);
    }
    if (spec.most_threads() > 1 && size_of(spec) <= kLargestCompiledTwice) {
      wide_properties_ = choose_properties(spec, 1, spec.most_threads());
    }
  }

  std::unique_ptr<Runner> make_runner() override;

  Screen& screen() { return screen_; }

  void check_values(std::span<const TensorView> given) const {
    for (size_t i : source_.used_inputs) check_fits_int32(inputs[i], given[i], "OpenVINO");
  }

  // Where a fixed dimension is exceeded, one plan with that dimension left open serves every size
  // on the CPU. Accelerators want a plan for each size, and an NPU takes no dynamic one at all.
  void find_pattern(std::span<const TensorView> given, Shapes& pattern) const {
    pattern = declared_;
    for (size_t i = 0; i < pattern.size(); ++i) {
      const Shape& shape = given[source_.used_inputs[i]].shape;
      for (int axis = 0; axis < shape.rank; ++axis) {
        int64_t& size = pattern[i][axis];
        if (fixed_shapes_) size = shape[axis];
        if (size != kDynamic && size != shape[axis]) size = on_cpu_ ? kDynamic : shape[axis];
      }
    }
  }

  // Where they can, runners share a compiled model and its weights, for as long as any of them
  // keeps it.
  std::shared_ptr<Program> program_for(const Shapes& pattern) {
    if (fixed_shapes_) {
      return fixed_.get(pattern, [&] { return make_program(pattern, properties_); });
    }
    std::lock_guard lock(mutex_);
    if (pattern == declared_ && as_declared_) {
      return shared_ ? as_declared_ : std::move(as_declared_);
    }
    std::erase_if(programs_, [](auto& entry) { return entry.second.expired(); });
    for (auto& [known, weak] : programs_) {
      if (auto program = weak.lock(); program && known == pattern) return program;
    }
    auto program = make_program(pattern, properties_);
    if (shared_) programs_.emplace_back(pattern, program);
    return program;
  }

  // The model as declared, compiled for one run on all the threads. Null while there is none: it
  // is made in the background when it is first wanted, since a busy session never needs it.
  Program* wide(const Shapes& pattern) {
    if (wide_properties_.empty() || pattern != declared_) return nullptr;
    if (wide_is_ready_) return wide_.get();
    if (wide_was_wanted_.exchange(true)) return nullptr;
    try {
      compiler_ = std::jthread([this, use = EngineUse()] {
        // OpenVINO keeps the threads that it starts here, and they would inherit a worker's name.
        name_this_thread("openvino");
        try {
          wide_ = make_program(declared_, wide_properties_);
          wide_is_ready_ = true;
        } catch (const std::exception&) {  // Runs go on with one thread each.
        }
      });
    } catch (const std::system_error&) {
    }
    return nullptr;
  }

 private:
  using Properties = std::vector<std::string>;  // Keys and values in turn.

  // Lists the inputs that the model's branches depend on, which is all of them if we cannot tell.
  std::vector<size_t> branch_inputs() const {
    if (!source_.graph.branches) return {};
    if (!settings_.contains("branch_inputs")) return source_.used_inputs;
    std::vector<size_t> found;
    std::istringstream positions(settings_.at("branch_inputs"));
    for (size_t i; positions >> i && i < source_.graph.inputs.size();) found.push_back(i);
    return found;
  }

  static size_t size_of(const ModelSpec& spec) {
    size_t size = spec.blob->bytes().size() + (spec.weights ? spec.weights->bytes().size() : 0);
    if (spec.folder.empty()) return size;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(spec.folder)) {
      if (entry.is_regular_file()) size += entry.file_size();
    }
    return size;
  }

  Properties choose_properties(const ModelSpec& spec, int streams, int threads) const {
    Properties properties;
    auto set = [&](const char* key, const std::string& value) {
      properties.insert(properties.end(), {key, value});
    };
    auto option = [&](const char* key) {
      return spec.settings.contains(key) ? spec.settings.at(key) : "";
    };
    std::string precision = option("precision");
    if (precision.empty()) refuse_float64();
    // The NPU has no float32 arithmetic. Elsewhere the default may be float16 or bfloat16.
    if (precision.empty() && !device_.starts_with("NPU")) precision = "f32";
    if (!precision.empty()) set("INFERENCE_PRECISION_HINT", precision);
    if (!on_cpu_) return properties;
    set("PERFORMANCE_HINT", streams > 1 ? "THROUGHPUT" : "LATENCY");
    set("NUM_STREAMS", std::to_string(streams));
    set("INFERENCE_NUM_THREADS", std::to_string(streams * threads));
    set("ENABLE_CPU_PINNING", "NO");
    set("ENABLE_HYPER_THREADING", "YES");
    // It keeps the kernels that it made for 5000 shapes of each kind of operator in each stream,
    // which is 700 MB for four small convolutions. The setting is in its source, not its manual.
    set("CPU_RUNTIME_CACHE_CAPACITY", "256");
    // Else activations are quantized on the fly wherever weights are compressed.
    set("DYNAMIC_QUANTIZATION_GROUP_SIZE", "0");
    // With its int8 kernels, OpenVINO 2026.5 changes the class that TFLite models give.
    std::string int8 = option("int8_kernels");
    if (int8.empty() ? spec.format == "tflite" : int8 == "no") set("LP_TRANSFORMS_MODE", "NO");
    return properties;
  }

  void refuse_float64() const {
    for (const auto* tensors : {&inputs, &outputs}) {
      auto wide = std::ranges::find(*tensors, DType::f64, &TensorSpec::dtype);
      if (wide == tensors->end()) continue;
      throw Error(ErrorKind::unsupported,
                  "'" + wide->name +
                      "' is float64, which OpenVINO computes as float32; accept that with "
                      "engine_options={'precision': 'float32'}, or use another engine");
    }
  }

  std::shared_ptr<Program> make_program(const Shapes& pattern, const Properties& properties) {
    return std::make_shared<Program>(
        api_, source_, [this, pattern, &properties] { return compile(pattern, properties); });
  }

  std::shared_ptr<Compiled> compile(const Shapes& pattern, const Properties& properties) {
    auto saved = compiled_file(settings_, pattern, [&](const std::string& path) {
      auto compiled = compile_network(pattern, properties);
      api_.check(api_.export_compiled(compiled.get(), path.c_str()));
    });
    return saved ? import_saved(saved, properties) : compile_network(pattern, properties);
  }

  // The C API imports with the core's own properties, so the model gets a core to itself.
  std::shared_ptr<Compiled> import_saved(std::shared_ptr<const Blob> blob,
                                         const Properties& properties) const try {
    std::shared_ptr<Core> core = create(api_, kFailed, api_.free_core, api_.make_core);
    for (size_t i = 0; i < properties.size(); i += 2) {
      const char *key = properties[i].c_str(), *value = properties[i + 1].c_str();
      api_.check(api_.set_property(core.get(), device_.c_str(), key, value));
    }
    Compiled* compiled = nullptr;
    api_.check(api_.import_compiled(core.get(), blob->bytes().data(), blob->bytes().size(),
                                    device_.c_str(), &compiled));
    // OpenVINO 2026.5 goes on reading the weights from the blob.
    return {compiled, [core, blob, release = api_.free_compiled](Compiled* it) { release(it); }};
  } catch (const Error&) {
    throw import_failure();
  }

  std::shared_ptr<Compiled> compile_network(const Shapes& pattern, const Properties& properties) {
    std::lock_guard lock(network_mutex_);
    reshape(pattern);
    std::array<const char*, 18> words{};
    for (size_t i = 0; i < properties.size(); ++i) words.at(i) = properties[i].c_str();
    Compiled* compiled = nullptr;
    auto call = [&](auto... word) {
      return api_.compile(api_.core, source_.network.get(), device_.c_str(), properties.size(),
                          &compiled, word...);
    };
    api_.check(std::apply(call, words));
    return {compiled, api_.free_compiled};
  }

  std::optional<Error> objection(std::span<const TensorView> given) try {
    Shapes shapes;
    for (size_t i : source_.used_inputs) shapes.push_back(given[i].shape);
    std::lock_guard lock(network_mutex_);
    reshape(shapes);
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  }

  // The first change of shapes makes OpenVINO rewrite a Reshape before a MatMul, so that it always
  // gives the size that the weights take. The screen accepts what that network accepts, so the
  // engine must run the same one. Wrong sizes then show in the number of the result's rows.
  void loosen() try {
    Shapes other = declared_;
    for (Shape& shape : other) {
      for (int axis = 0; axis < shape.rank; ++axis) {
        if (shape[axis] == kDynamic) shape[axis] = 1;
      }
    }
    reshape(other);
  } catch (const Error&) {  // It has rewritten the network all the same.
  }

  // If it throws, OpenVINO has put back the shapes that the network had.
  void reshape(const Shapes& pattern) {
    if (pattern == current_) return;
    std::vector<size_t> ports;
    std::vector<std::array<Interval, kMaxRank>> dims(pattern.size());
    std::vector<PartialShape> shapes;
    for (size_t i = 0; i < pattern.size(); ++i) {
      if (pattern[i] == current_[i]) continue;  // The C API would turn a scalar into a vector.
      ports.push_back(i);
      std::ranges::transform(pattern[i], dims[i].begin(),
                             [](int64_t size) { return Interval{size, size}; });
      shapes.push_back({{pattern[i].rank, pattern[i].rank}, dims[i].data()});
    }
    api_.check(api_.reshape(source_.network.get(), ports.data(), shapes.data(), ports.size()));
    current_ = pattern;
  }

  const Api& api_;
  Source source_;
  Settings settings_;
  std::string device_;
  bool on_cpu_, fixed_shapes_, shared_;
  Screen screen_;
  Properties properties_, wide_properties_;
  Shapes declared_;
  std::mutex network_mutex_;  // Guards the network, which `reshape` changes, and `current_`.
  Shapes current_;
  ShapeCache<Program> fixed_;  // With `fixed_shapes_`, it takes the place of all that follows.
  std::mutex mutex_;           // Guards the next two.
  std::shared_ptr<Program> as_declared_;
  std::vector<std::pair<Shapes, std::weak_ptr<Program>>> programs_;
  std::shared_ptr<Program> wide_;  // It does not change once `wide_is_ready_`.
  std::atomic<bool> wide_was_wanted_{false}, wide_is_ready_{false};
  std::jthread compiler_;  // Last, so that it has ended before the rest goes.
};

class OpenVinoRunner final : public Runner {
 public:
  OpenVinoRunner(std::shared_ptr<OpenVinoModel> model, const Shapes* first)
      : model_(std::move(model)) {
    if (first) program_for(*first);
  }

  void run(std::span<const TensorView> inputs, std::span<Tensor> outputs,
           std::stop_token) override {
    model_->check_values(inputs);
    model_->screen().check(inputs);
    model_->find_pattern(inputs, pattern_);
    Program* wide = threads_ > 1 ? model_->wide(pattern_) : nullptr;
    try {
      (wide ? *wide : program_for(pattern_)).run(inputs, outputs);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::costly) model_->screen().note_failure(inputs);
      throw;
    }
  }

  void use_threads(int threads) noexcept override { threads_ = threads; }

 private:
  using Entry = std::pair<Shapes, std::shared_ptr<Program>>;

  Program& program_for(const Shapes& pattern) {
    auto suits = [&](const Entry& entry) { return entry.first == pattern; };
    auto make = [&] { return std::make_unique<Entry>(pattern, model_->program_for(pattern)); };
    return *programs_.get(suits, make).second;
  }

  std::shared_ptr<OpenVinoModel> model_;
  Shapes pattern_;  // A member, so that a run need not allocate one.
  PlanCache<Entry> programs_{kProgramsPerRunner};
  int threads_ = 1;
};

std::unique_ptr<Runner> OpenVinoModel::make_runner() {
  auto self = std::static_pointer_cast<OpenVinoModel>(shared_from_this());
  return std::make_unique<OpenVinoRunner>(self, fixed_shapes_ ? nullptr : &declared_);
}

std::shared_ptr<Model> load(const ModelSpec& spec) { return std::make_shared<OpenVinoModel>(spec); }

std::vector<Backend> backends(const Settings& settings) {
  const Api& api = Api::get(settings.at("library"));
  Names names{};
  api.check(api.devices(api.core, &names), ErrorKind::unsupported);
  Owned<Names> owner(&names, api.free_devices);
  std::vector<Backend> found;
  for (const char* name : std::span(names.values, names.size)) {
    char* hardware = nullptr;
    api.device_property(api.core, name, "FULL_DEVICE_NAME", &hardware);
    found.push_back({name, api.take(hardware)});
  }
  return found;
}

}  // namespace

Engine engine() { return {load, backends}; }

}  // namespace asyncnnfw::openvino
