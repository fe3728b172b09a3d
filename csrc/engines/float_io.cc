#include "engines/float_io.h"

#include <cmath>
#include <limits>

namespace asyncnnfw {
namespace {

bool if_quantized(const TensorSpec& spec, auto visit) {
  if (spec.scale == 0) return false;
  switch (spec.dtype) {
    case DType::i8:
      return visit(int8_t{}), true;
    case DType::u8:
      return visit(uint8_t{}), true;
    case DType::i16:
      return visit(int16_t{}), true;
    case DType::u16:
      return visit(uint16_t{}), true;
    case DType::i32:
      return visit(int32_t{}), true;
    default:
      return false;
  }
}

// Halves round to even and values out of range saturate, as in TensorInfo.quantize.
template <class Int>
void quantize(const TensorSpec& spec, const TensorView& from, Tensor& to) {
  auto* values = reinterpret_cast<const float*>(from.data);
  auto* steps = reinterpret_cast<Int*>(to.allocate(spec.dtype, from.shape));
  constexpr double low = std::numeric_limits<Int>::min(), high = std::numeric_limits<Int>::max();
  for (size_t i = 0, count = from.shape.elements(); i < count; ++i) {
    if (std::isnan(values[i])) {
      throw Error(ErrorKind::input, "input '" + spec.name + "' has NaN, which cannot be quantized");
    }
    double step = std::rint(values[i] / spec.scale) + spec.zero_point;
    steps[i] = static_cast<Int>(std::clamp(step, low, high));
  }
}

template <class Int>
void dequantize(const TensorSpec& spec, const Tensor& from, Tensor& to) {
  auto* steps = reinterpret_cast<const Int*>(from.buffer.data());
  auto* values = reinterpret_cast<float*>(to.allocate(DType::f32, from.shape));
  for (size_t i = 0, count = from.shape.elements(); i < count; ++i) {
    values[i] = static_cast<float>((static_cast<double>(steps[i]) - spec.zero_point) * spec.scale);
  }
}

class FloatRunner : public Runner {
 public:
  explicit FloatRunner(std::shared_ptr<Model> model)
      : model_(std::move(model)),
        runner_(model_->make_runner()),
        quantized_(model_->inputs.size()),
        results_(model_->outputs.size()) {}

  void run(std::span<const TensorView> inputs, std::span<Tensor> outputs,
           std::stop_token stop) override {
    views_.assign(inputs.begin(), inputs.end());
    for (size_t i = 0; i < quantized_.size(); ++i) {
      const TensorSpec& spec = model_->inputs[i];
      if_quantized(spec, [&]<class Int>(Int) {
        quantize<Int>(spec, inputs[i], quantized_[i]);
        views_[i] = quantized_[i].view();
      });
    }
    runner_->run(views_, results_, stop);
    for (size_t i = 0; i < outputs.size(); ++i) {
      const TensorSpec& spec = model_->outputs[i];
      auto convert = [&]<class Int>(Int) { dequantize<Int>(spec, results_[i], outputs[i]); };
      if (!if_quantized(spec, convert)) std::swap(outputs[i], results_[i]);
    }
  }

  void use_threads(int threads) noexcept override { runner_->use_threads(threads); }

 private:
  std::shared_ptr<Model> model_;
  std::unique_ptr<Runner> runner_;
  std::vector<Tensor> quantized_, results_;
  std::vector<TensorView> views_;
};

class FloatModel : public Model {
 public:
  explicit FloatModel(std::shared_ptr<Model> model) : Model(*model), model_(std::move(model)) {
    for (auto* specs : {&inputs, &outputs}) {
      for (TensorSpec& spec : *specs) {
        if_quantized(spec, [&](auto) { spec.dtype = DType::f32, spec.scale = 0; });
      }
    }
  }

  std::unique_ptr<Runner> make_runner() override { return std::make_unique<FloatRunner>(model_); }

 private:
  std::shared_ptr<Model> model_;
};

}  // namespace

std::shared_ptr<Model> with_float_io(std::shared_ptr<Model> model) {
  return std::make_shared<FloatModel>(std::move(model));
}

}  // namespace asyncnnfw
