#include "engines/openvino/adapter.h"

#include <chrono>
#include <cstring>
#include <filesystem>
#include <mutex>
#include <numeric>
#include <thread>

#include "engines/fixed_shapes.h"
#include "engines/indices.h"
#include "engines/openvino/reader.h"
#include "engines/plan_cache.h"
#include "support/process.h"

namespace asyncnnfw::openvino {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr size_t kPlansPerRunner = 12;
// Only OpenVINO's own threads can be cancelled, and are sure to get a copy of the graph each.
// Handing a run to them is not worth it below this.
constexpr Seconds kLongRun{300e-6};

// Bytes. Each compiled model repacks the weights, so a larger one keeps to one thread for a run.
constexpr size_t kLargestCompiledTwice = 128 << 20;

// The input shapes that a compiled model takes.
using Pattern = Shapes;

class OpenVinoModel final : public Model {
 public:
  explicit OpenVinoModel(const ModelSpec& spec)
      : api(Api::get(spec.settings.at("library"))),
        source_(read_source(api, spec)),
        settings_(spec.settings),
        device_(spec.settings.at("device")),
        on_cpu_(device_ == "CPU"),
        fixed_shapes_(spec.settings.contains("fixed_shapes")),
        float16_inputs_(spec.settings.contains("float16_inputs")),
        negative_indices_(spec.format == "onnx"),
        // OpenVINO 2025.4 and 2026.5: streams that share quantized weights race to dequantize
        // them in place, and then give wrong results with no error.
        shared_(!(on_cpu_ && source_.graph.quantized)) {
    inputs = source_.graph.inputs;
    outputs = source_.graph.outputs;
    signatures = source_.graph.signatures;
    reshaping = on_cpu_ && !fixed_shapes_ ? Reshaping::cheap : Reshaping::costly;
    properties_ = choose_properties(spec, shared_ ? spec.runners : 1, spec.threads);
    for (size_t i : source_.used_inputs) declared_.push_back(inputs[i].shape);
    current_ = declared_;
    if (fixed_shapes_) return;
    as_declared_ = compile(declared_, ErrorKind::model, properties_);
    if (spec.most_threads() > 1 && size_of(spec) <= kLargestCompiledTwice) {
      wide_properties_ = choose_properties(spec, 1, spec.most_threads());
    }
  }

  std::unique_ptr<Runner> make_runner() override;

  const Source& source() const { return source_; }

  void check_values(std::span<const TensorView> given) const {
    for (size_t i : source_.used_inputs) {
      check_fits_int32(inputs[i], given[i], "OpenVINO");
      if (float16_inputs_) check_fits_float16(inputs[i], given[i]);
    }
    // OpenVINO's Gather answers an index out of range with zeros.
    check_indices(source_.graph, given, negative_indices_);
  }

  // Where a fixed dimension is exceeded, one plan with that dimension left open serves every size
  // on the CPU. Accelerators want a plan for each size, and an NPU takes no dynamic one at all.
  void find_pattern(std::span<const TensorView> given, Pattern& pattern) const {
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
  std::shared_ptr<Compiled> compiled_for(const Pattern& pattern) {
    if (fixed_shapes_) {
      return fixed_.get(pattern,
                        [&] { return compile(pattern, ErrorKind::inference, properties_); });
    }
    std::lock_guard lock(mutex_);
    if (pattern == declared_ && as_declared_) {
      return shared_ ? as_declared_ : std::move(as_declared_);
    }
    std::erase_if(compiled_, [](auto& entry) { return entry.second.expired(); });
    for (auto& [known, weak] : compiled_) {
      if (auto compiled = weak.lock(); compiled && known == pattern) return compiled;
    }
    auto compiled = compile(pattern, ErrorKind::inference, properties_);
    if (shared_) compiled_.emplace_back(pattern, compiled);
    return compiled;
  }

  // The model as declared, compiled for one run on all the threads. Null while there is none: it
  // is made in the background when it is first wanted, since a busy session never needs it.
  std::shared_ptr<Compiled> wide(const Pattern& pattern) {
    if (wide_properties_.empty() || pattern != declared_) return nullptr;
    if (wide_is_ready_) return wide_;
    if (wide_was_wanted_.exchange(true)) return nullptr;
    try {
      compiler_ = std::jthread([this, use = EngineUse()] {
        // OpenVINO keeps the threads that it starts here, and they would inherit a worker's name.
        name_this_thread("openvino");
        try {
          std::lock_guard lock(mutex_);
          wide_ = compile(declared_, ErrorKind::inference, wide_properties_);
          wide_is_ready_ = true;
        } catch (const std::exception&) {  // Runs go on with one thread each.
        }
      });
    } catch (const std::system_error&) {
    }
    return nullptr;
  }

  const Api& api;

 private:
  using Properties = std::vector<std::string>;  // Keys and values in turn.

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

  std::shared_ptr<Compiled> compile(const Pattern& pattern, ErrorKind kind,
                                    const Properties& properties) {
    auto saved = compiled_file(settings_, pattern, [&](const std::string& path) {
      auto compiled = compile_network(pattern, kind, properties);
      api.check(api.export_compiled(compiled.get(), path.c_str()), kind);
    });
    return saved ? import_saved(saved, kind, properties)
                 : compile_network(pattern, kind, properties);
  }

  // The C API imports with the core's own properties, so the model gets a core to itself.
  std::shared_ptr<Compiled> import_saved(std::shared_ptr<const Blob> blob, ErrorKind kind,
                                         const Properties& properties) const try {
    std::shared_ptr<Core> core = create(api, kind, api.free_core, api.make_core);
    for (size_t i = 0; i < properties.size(); i += 2) {
      const char *key = properties[i].c_str(), *value = properties[i + 1].c_str();
      api.check(api.set_property(core.get(), device_.c_str(), key, value), kind);
    }
    Compiled* compiled = nullptr;
    api.check(api.import_compiled(core.get(), blob->bytes().data(), blob->bytes().size(),
                                  device_.c_str(), &compiled),
              kind);
    // OpenVINO 2026.5 goes on reading the weights from the blob.
    return {compiled, [core, blob, release = api.free_compiled](Compiled* it) { release(it); }};
  } catch (const Error&) {
    throw import_failure();
  }

  std::shared_ptr<Compiled> compile_network(const Pattern& pattern, ErrorKind kind,
                                            const Properties& properties) {
    if (pattern != current_) reshape(pattern);
    std::array<const char*, 18> words{};
    for (size_t i = 0; i < properties.size(); ++i) words.at(i) = properties[i].c_str();
    Compiled* compiled = nullptr;
    auto call = [&](auto... word) {
      return api.compile(api.core, source_.network.get(), device_.c_str(), properties.size(),
                         &compiled, word...);
    };
    api.check(std::apply(call, words), kind);
    return {compiled, api.free_compiled};
  }

  void reshape(const Pattern& pattern) {
    std::vector<size_t> ports(pattern.size());
    std::iota(ports.begin(), ports.end(), 0);
    std::vector<std::array<Interval, kMaxRank>> dims(pattern.size());
    std::vector<PartialShape> shapes;
    for (size_t i : ports) {
      std::ranges::transform(pattern[i], dims[i].begin(),
                             [](int64_t size) { return Interval{size, size}; });
      shapes.push_back({{pattern[i].rank, pattern[i].rank}, dims[i].data()});
    }
    api.check(api.reshape(source_.network.get(), ports.data(), shapes.data(), ports.size()),
              ErrorKind::inference);
    current_ = pattern;
  }

  Source source_;
  Settings settings_;
  std::string device_;
  bool on_cpu_, fixed_shapes_, float16_inputs_, negative_indices_, shared_;
  Properties properties_, wide_properties_;
  Pattern declared_;
  ShapeCache<Compiled> fixed_;  // With `fixed_shapes_`, it takes the place of all that follows.
  std::mutex mutex_;            // Guards what follows, and the network, which `reshape` changes.
  Pattern current_;
  std::shared_ptr<Compiled> as_declared_;
  std::vector<std::pair<Pattern, std::weak_ptr<Compiled>>> compiled_;
  std::shared_ptr<Compiled> wide_;  // It does not change once `wide_is_ready_`.
  std::atomic<bool> wide_was_wanted_{false}, wide_is_ready_{false};
  std::jthread compiler_;  // Last, so that it has ended before the rest goes.
};

// One runner's request to a compiled model.
class Plan {
 public:
  Plan(const Api& api, std::shared_ptr<Compiled> compiled, const Pattern& pattern)
      : pattern(pattern),
        api_(api),
        compiled_(std::move(compiled)),
        request_(create(api_, kFailed, api_.free_request, api_.make_request, compiled_.get())),
        bound_(pattern.size()) {}

  void bind(size_t port, const TensorView& input) {
    if (bound_[port].data == input.data && bound_[port].shape == input.shape) return;
    bound_[port] = {};
    auto array = create(api_, kFailed, api_.free_array, api_.wrap_array, element_code(input.dtype),
                        Dims{input.shape.rank, input.shape.begin()}, input.data);
    api_.check(api_.set_input(request_.get(), port, array.get()), kFailed);
    bound_[port] = input;
  }

  void infer(const std::stop_token& stop) {
    double bytes = 1;
    for (const TensorView& input : bound_) bytes += input.bytes();
    Seconds expected = best_time_ * std::max(1.0, bytes / best_bytes_);
    auto start = std::chrono::steady_clock::now();
    if (expected < kLongRun) {
      api_.check(api_.infer(request_.get()), kFailed);
    } else {
      api_.check(api_.start(request_.get()), kFailed);
      std::stop_callback cancel(stop, [this] { api_.cancel(request_.get()); });
      api_.check(api_.wait(request_.get()), kFailed);
    }
    // Only the best time counts: a slow run may mean a busy machine, where handing the run to
    // another thread costs the most.
    if (Seconds taken = std::chrono::steady_clock::now() - start; taken < expected) {
      best_time_ = taken;
      best_bytes_ = bytes;
    }
  }

  void fetch(size_t port, DType dtype, Tensor& output) const {
    auto array = create(api_, kFailed, api_.free_array, api_.get_output, request_.get(), port);
    Dims dims{};
    // OpenVINO 2025.4 refuses to tell the shape of a scalar.
    int status = api_.array_shape(array.get(), &dims);
    if (status != kInvalidParameter) api_.check(status, kFailed);
    std::unique_ptr<Dims, int (*)(Dims*)> owner(&dims, api_.free_dims);
    std::byte* target = output.allocate(dtype, Shape(dims.values, dims.rank));
    if (output.bytes() == 0) return;
    void* data = nullptr;
    api_.check(api_.array_data(array.get(), &data), kFailed);
    std::memcpy(target, data, output.bytes());
  }

  const Pattern pattern;

 private:
  static constexpr auto kFailed = ErrorKind::inference;

  const Api& api_;
  std::shared_ptr<Compiled> compiled_;
  Owned<Request> request_;
  std::vector<TensorView> bound_;
  Seconds best_time_ = kLongRun;
  double best_bytes_ = 1;
};

class OpenVinoRunner final : public Runner {
 public:
  OpenVinoRunner(std::shared_ptr<OpenVinoModel> model, const Pattern* first)
      : model_(std::move(model)) {
    if (first) plan_for(*first);
  }

  void run(std::span<const TensorView> inputs, std::span<Tensor> outputs,
           std::stop_token stop) override {
    model_->check_values(inputs);
    model_->find_pattern(inputs, pattern_);
    auto wide = threads_ > 1 ? model_->wide(pattern_) : nullptr;
    if (wide && !wide_plan_) wide_plan_ = std::make_unique<Plan>(model_->api, wide, pattern_);
    Plan& plan = wide ? *wide_plan_ : plan_for(pattern_);
    const Source& source = model_->source();
    for (size_t port = 0; size_t i : source.used_inputs) plan.bind(port++, inputs[i]);
    plan.infer(stop);
    for (size_t i = 0; i < outputs.size(); ++i) {
      plan.fetch(source.output_ports[i], model_->outputs[i].dtype, outputs[i]);
    }
  }

  void use_threads(int threads) noexcept override { threads_ = threads; }

 private:
  Plan& plan_for(const Pattern& pattern) {
    return plans_.get([&](const Plan& plan) { return plan.pattern == pattern; },
                      [&] {
                        return std::make_unique<Plan>(model_->api, model_->compiled_for(pattern),
                                                      pattern);
                      });
  }

  std::shared_ptr<OpenVinoModel> model_;
  Pattern pattern_;  // A member, so that a run need not allocate one.
  PlanCache<Plan> plans_{kPlansPerRunner};
  int threads_ = 1;
  std::unique_ptr<Plan> wide_plan_;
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
