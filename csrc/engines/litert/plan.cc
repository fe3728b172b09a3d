#include "engines/litert/plan.h"

#include <cstring>

#include "engines/litert/workarounds.h"

namespace asyncnnfw::litert {

void Recipe::set_threads(int threads) {
  std::string toml = "num_threads = " + std::to_string(threads) + "\n";
  if (weight_cache) toml += "weight_cache_file_path = \"" + weight_cache->path() + "\"\n";
  // The first name is LiteRT 2.3's and the second 2.4's. Each ignores the other.
  options["xnnpack"] = options["cpu_options"] = toml;
}

Plan::Plan(Recipe recipe, const Model& model)
    : recipe_(std::move(recipe)),
      api_(*recipe_.api),
      input_count_(model.inputs.size()),
      buffers_(input_count_ + model.outputs.size()),
      output_dims_(model.outputs.size()) {
  // Not shared between plans, because an NPU's compiler rewrites it. It copies no weights.
  {
    VariablesHidden hidden(recipe_.blob);
    auto bytes = recipe_.blob->bytes();
    model_ = create("read the model", api_.CreateModelFromBuffer, api_.DestroyModel,
                    recipe_.environment.get(), bytes.data(), bytes.size());
  }

  Handle signature;
  check(api_.GetModelSignature(model_.get(), recipe_.signature, &signature), "find the signature");
  std::map<Handle, size_t> first_binding;
  auto add_bindings = [&](const std::vector<TensorSpec>& specs, auto get_tensor) {
    for (size_t i = 0; i < specs.size(); ++i) {
      Handle tensor;
      check(get_tensor(signature, i, &tensor), "find a tensor of the signature");
      auto [first, is_new] = first_binding.emplace(tensor, bindings_.size());
      bindings_.push_back({specs[i].dtype});
      if (!is_new) bindings_.back().origin = first->second;
    }
  };
  add_bindings(model.inputs, api_.GetSignatureInputTensorByIndex);
  add_bindings(model.outputs, api_.GetSignatureOutputTensorByIndex);

  options_ = create("make options", api_.CreateOptions, api_.DestroyOptions);
  check(api_.SetOptionsHardwareAccelerators(options_.get(), recipe_.accelerators), "set options");
  for (const auto& [name, toml] : recipe_.options) {
    Handle opaque;
    check(api_.CreateOpaqueOptions(name.c_str(), strdup(toml.c_str()), std::free, &opaque),
          "make options");
    check(api_.AddOpaqueOptions(options_.get(), opaque), "set options");
  }
  compile();
}

void Plan::compile() {
  sized_ = false;
  compiled_ = create("compile the model", api_.CreateCompiledModel, api_.DestroyCompiledModel,
                     recipe_.environment.get(), model_.get(), options_.get());
  check_acceleration();
  // Asked between operators, so it ends loops, but not a graph that XNNPACK took whole.
  api_.SetCompiledModelCancellationFunction(compiled_.get(), this, [](void* self) {
    Plan& plan = *static_cast<Plan*>(self);
    return plan.stop_.stop_requested() || plan.would_overrun();
  });
}

// LiteRT runs on the CPU, and reports success, where an accelerator is missing or takes nothing.
void Plan::check_acceleration() const {
  if (recipe_.accelerators == kCpu || recipe_.only_asking) return;
  bool whole = false;
  api_.CompiledModelIsNonCpuFullyAccelerated(compiled_.get(), &whole);
  if (whole) return;
  if (!(recipe_.accelerators & kCpu)) {
    throw Error(ErrorKind::unsupported, "LiteRT left operators to the CPU");
  }
  Handle metrics, share;
  size_t count = 0;
  check(api_.CompiledModelGetDelegationMetrics(compiled_.get(), &metrics), "count operators");
  api_.GetNumDelegationMetricsAccelerators(metrics, &count);
  for (size_t i = 0; i < count; ++i) {
    int32_t hardware = kCpu;
    int operators = 0;
    check(api_.GetDelegationMetricsAccelerator(metrics, i, &share), "count operators");
    api_.GetAcceleratorDelegationMetricsHardwareType(share, &hardware);
    api_.GetAcceleratorDelegationMetricsDelegatedNodeCount(share, &operators);
    if (hardware & (kGpu | kNpu) && operators > 0) return;
  }
  throw Error(ErrorKind::unsupported, "LiteRT left every operator to the CPU");
}

bool Plan::fits(std::span<const TensorView> inputs) const {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].shape != bindings_[i].shape) return false;
  }
  return sized_;
}

void Plan::run(std::span<const TensorView> inputs, std::span<Tensor> outputs,
               std::stop_token stop) {
  stop_ = std::move(stop);
  broken_ = true;
  for (;;) {
    if (!fits(inputs)) resize(inputs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      std::byte* data = inputs[i].data;
      if (recipe_.variable_inputs.contains(i)) {
        bindings_[i].variable.assign(inputs[i]);
        data = bindings_[i].variable.buffer.data();
      }
      bind(i, inputs[i].shape, data, inputs[i].bytes());
    }
    bind_outputs(outputs);
    Status status = api_.RunCompiledModel(compiled_.get(), recipe_.signature, input_count_,
                                          buffers_.data(), outputs.size(), &buffers_[input_count_]);
    // Shapes that depend on the data are known only now.
    read_output_shapes(false);
    if (!make_room()) {
      if (status == 0) break;
      fail("run the model");
    }
    compile();  // LiteRT 2.4 gave up halfway through its memory plan, and would later crash.
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Binding& binding = bindings_[input_count_ + i];
    std::byte* data = outputs[i].allocate(binding.dtype, output_dims_[i].shape());
    if (binding.origin) std::memcpy(data, binding.data, outputs[i].bytes());
  }
  broken_ = false;
}

void Plan::resize(std::span<const TensorView> inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    // An input of any rank starts as a scalar, and LiteRT 2.4 cannot resize it back to one.
    if (sized_ && inputs[i].shape.rank == 0 && bindings_[i].shape.rank > 0) compile();
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    Dimensions dimensions(inputs[i].shape);
    if (dimensions.rank > 0 &&
        api_.CompiledModelResizeInputTensorNonStrict(compiled_.get(), recipe_.signature, i,
                                                     dimensions.dims, dimensions.rank)) {
      fail("resize input " + std::to_string(i) + " to " + inputs[i].shape.text());
    }
  }
  read_output_shapes(true);
  check_acceleration();  // An accelerator chooses its operators afresh for each shape.
  sized_ = true;
}

void Plan::read_output_shapes(bool allocate) {
  if (api_.GetCompiledModelOutputTensorLayouts(
          compiled_.get(), recipe_.signature, output_dims_.size(), output_dims_.data(), allocate)) {
    fail("prepare the model for these shapes");
  }
}

void Plan::bind(size_t index, const Shape& shape, std::byte* data, size_t size) {
  Binding& binding = bindings_[index];
  if (binding.data == data && binding.size == size && binding.shape == shape) return;
  // LiteRT 2.3 refuses an empty buffer. It ignores an output's shape, and ours have bytes to spare.
  TensorType type(binding.dtype, index >= input_count_ && shape.elements() == 0 ? Shape() : shape);
  binding.buffer =
      create("use a buffer", api_.CreateTensorBufferFromHostMemory, api_.DestroyTensorBuffer, &type,
             data, std::max(size, item_size(binding.dtype)), nullptr);
  buffers_[index] = binding.buffer.get();
  binding.shape = shape;
  binding.data = data;
  binding.size = size;
}

void Plan::bind_outputs(std::span<Tensor> outputs) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Binding& binding = bindings_[input_count_ + i];
    Shape shape = output_dims_[i].shape();
    if (binding.origin) {
      // Given two buffers for one tensor, LiteRT 2.4 uses the last and ignores the first.
      bind(input_count_ + i, shape, bindings_[*binding.origin].data,
           bindings_[*binding.origin].size);
    } else {
      size_t size = std::max(output_bytes(i), binding.room);
      bind(input_count_ + i, shape, outputs[i].buffer.reserve(size), size);
    }
  }
}

// After an operator whose result has a size that only the run tells, LiteRT 2.4 sizes the rest of
// the graph. If XNNPACK has a part of it, LiteRT then writes an output that has outgrown its buffer
// past that buffer's end, and reports success.
bool Plan::would_overrun() noexcept try {
  read_output_shapes(false);
  for (size_t i = 0; i < output_dims_.size(); ++i) {
    if (output_bytes(i) > bindings_[input_count_ + i].size) return true;
  }
  return false;
} catch (const std::exception&) {
  return true;
}

size_t Plan::output_bytes(size_t i) const {
  return output_dims_[i].shape().elements() * item_size(bindings_[input_count_ + i].dtype);
}

// Whether the run stopped at an output that had outgrown its buffer, and should be repeated.
bool Plan::make_room() {
  bool grew = false;
  for (size_t i = 0; i < output_dims_.size(); ++i) {
    Binding& binding = bindings_[input_count_ + i];
    size_t needed = output_bytes(i);
    if (needed <= binding.size) continue;
    binding.room = 2 * needed;
    grew = true;
  }
  return grew;
}

std::string Plan::take_messages() {
  char* raw = nullptr;
  api_.CompiledModelGetErrorMessages(compiled_.get(), &raw);
  Owned owner(raw, std::free);
  api_.CompiledModelClearErrors(compiled_.get());
  std::string text = raw ? raw : "";
  std::ranges::replace(text, '\n', ' ');
  return text.erase(text.find_last_not_of(' ') + 1);
}

void Plan::fail(const std::string& what) {
  std::string messages = take_messages();
  std::string text = "LiteRT could not " + what + (messages.empty() ? "" : ": " + messages);
  // A run that stopped in or between operators, and not while planning memory, does no harm.
  broken_ = !mentions(messages, {"failed to invoke", "requested cancel"}) ||
            mentions(messages, {"prepare", "llocat"});
  if (mentions(messages, {"allocation_type"})) throw DynamicOutput(ErrorKind::model, text);
  bool lacking = mentions(messages, {"unresolved custom op", "Stub operation", "nsupported",
                                     "not support", "only support", "currently support"});
  throw Error(lacking ? ErrorKind::model : ErrorKind::inference, text);
}

}  // namespace asyncnnfw::litert
