// Converts tensors and their descriptions between our form and ONNX Runtime's.
#include <cstring>

#include "engines/onnxruntime/session.h"
#include "formats/onnx.h"

namespace asyncnnfw::onnxruntime {
namespace {

enum Kind { kTensor = 1, kSequence, kMap, kOptional = 6 };
constexpr int kString = 8;

Shape shape_of(const Api& api, Handle info) {
  std::array<int64_t, kMaxRank> dims;
  auto rank = api.fetch<size_t>(kGetDimensionsCount, info);
  api.call(kGetDimensions, info, dims.data(), std::min(rank, dims.size()));
  return {dims.data(), rank};
}

class Listing {
 public:
  Listing(const Api& api, Handle session, std::string role, Function count, Function name,
          Function type)
      : size(api.fetch<size_t>(count, session)),
        api_(api),
        session_(session),
        role_(std::move(role)),
        name_(name),
        type_(type) {}

  Owned type(size_t i) const { return api_.create(type_, kReleaseTypeInfo, session_, i); }

  TensorSpec spec(size_t i, const Owned& type) const {
    TensorSpec spec;
    auto allocator = api_.fetch<Handle>(kGetAllocatorWithDefaultOptions);
    auto name = api_.fetch<char*>(name_, session_, i, allocator);
    spec.name = name;
    api_.call(kAllocatorFree, allocator, name);
    auto refuse = [&](const std::string& kind) {
      throw Error(ErrorKind::unsupported,
                  role_ + " '" + spec.name + "' " + kind +
                      "; only tensors of booleans, integers, floats and text are supported" +
                      (role_ == "output" ? ", so leave it out with outputs=[...]" : ""));
    };
    switch (api_.fetch<int>(kGetOnnxTypeFromTypeInfo, type.get())) {
        // clang-format off
      case kTensor: break;
      case kSequence: refuse("is a sequence"); break;
      case kMap: refuse("is a map"); break;
      default: refuse("is not a plain tensor");
        // clang-format on
    }
    auto info = api_.fetch<Handle>(kCastTypeInfoToTensorInfo, type.get());
    int element = api_.fetch<int>(kGetTensorElementType, info);
    auto known = element == kString ? DType::text : dtype_of(onnx::kTypeCodes, element);
    if (!known) {
      bool is_complex = element == 14 || element == 15;
      refuse("has type " + (is_complex ? "complex" : "number " + std::to_string(element)));
    }
    spec.dtype = *known;
    spec.shape = shape_of(api_, info);
    for (int64_t& size : spec.shape.dims) size = std::max(size, kDynamic);
    return spec;
  }

  const size_t size;

 private:
  const Api& api_;
  Handle session_;
  std::string role_;
  Function name_, type_;
};

}  // namespace

void describe(const Api& api, Handle session, Model& model) {
  Listing inputs(api, session, "input", kSessionGetInputCount, kSessionGetInputName,
                 kSessionGetInputTypeInfo);
  Listing defaults(api, session, "input", kSessionGetOverridableCount, kSessionGetOverridableName,
                   kSessionGetOverridableTypeInfo);
  Listing outputs(api, session, "output", kSessionGetOutputCount, kSessionGetOutputName,
                  kSessionGetOutputTypeInfo);
  auto offer = [&](const Listing& listing, size_t i, const Owned& type) {
    try {
      model.optional_inputs.push_back(listing.spec(i, type));
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::unsupported) throw;
      model.notes.push_back(error.what());  // The model still runs without it.
    }
  };
  for (size_t i = 0; i < inputs.size; ++i) {
    Owned type = inputs.type(i);
    if (api.fetch<int>(kGetOnnxTypeFromTypeInfo, type.get()) == kOptional) {
      auto optional = api.fetch<Handle>(kCastTypeInfoToOptionalTypeInfo, type.get());
      offer(inputs, i, api.create(kGetOptionalContainedTypeInfo, kReleaseTypeInfo, optional));
    } else {
      model.inputs.push_back(inputs.spec(i, type));
    }
  }
  for (size_t i = 0; i < defaults.size; ++i) offer(defaults, i, defaults.type(i));
  for (size_t i = 0; i < outputs.size; ++i) {
    model.outputs.push_back(outputs.spec(i, outputs.type(i)));
  }
}

Owned to_value(const Api& api, Handle memory_info, const TensorView& tensor) {
  size_t rank = tensor.shape.rank;
  if (tensor.dtype != DType::text) {
    return api.create(kCreateTensorWithData, kReleaseValue, memory_info, tensor.data,
                      tensor.bytes(), tensor.shape.begin(), rank,
                      code_of(onnx::kTypeCodes, tensor.dtype).value());
  }
  auto allocator = api.fetch<Handle>(kGetAllocatorWithDefaultOptions);
  Owned value =
      api.create(kCreateTensor, kReleaseValue, allocator, tensor.shape.begin(), rank, kString);
  // Its other ways to fill a tensor take C strings, and would cut the text at a NUL.
  for (size_t i = 0; Text text : tensor.texts()) {
    text.copy(api.fetch<char*>(kGetResizedStringTensorElementBuffer, value.get(), i++, text.size()),
              text.size());
  }
  return value;
}

void copy_value(const Api& api, Handle value, DType dtype, Tensor& tensor) {
  Owned info = api.create(kGetTensorTypeAndShape, kReleaseTensorTypeAndShapeInfo, value);
  std::byte* data = tensor.allocate(dtype, shape_of(api, info.get()));
  size_t bytes = tensor.bytes();
  if (bytes == 0) return;
  if (dtype != DType::text) {
    std::memcpy(data, api.fetch<void*>(kGetTensorMutableData, value), bytes);
    return;
  }
  auto texts = tensor.view().texts();
  std::string& all =
      tensor.kept.emplace_front(api.fetch<size_t>(kGetStringTensorDataLength, value), 0);
  std::vector<size_t> starts(texts.size() + 1, all.size());
  api.call(kGetStringTensorContent, value, all.data(), all.size(), starts.data(), texts.size());
  for (size_t i = 0; i < texts.size(); ++i) {
    texts[i] = Text(all).substr(starts[i], starts[i + 1] - starts[i]);
  }
}

}  // namespace asyncnnfw::onnxruntime
