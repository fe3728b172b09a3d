// The part of LiteRT's C API that we call, in the versions that _engines/litert.py accepts.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "support/tensor.h"

namespace asyncnnfw::litert {

using Status = int32_t;  // 0 is success.
using Handle = void*;
using Owned = std::unique_ptr<void, void (*)(Handle)>;

enum Accelerator : int32_t { kCpu = 1, kGpu = 2, kNpu = 4 };

struct Dimensions {
  uint32_t rank : 7 = 0;
  uint32_t has_strides : 1 = 0;
  int32_t dims[8]{};
  uint32_t strides[8]{};

  Dimensions() = default;
  explicit Dimensions(const Shape& shape);
  Shape shape() const { return {dims, rank}; }
};

struct TensorType {
  TensorType(DType dtype, const Shape& shape);
  int32_t element;
  Dimensions dimensions;
};
static_assert(sizeof(TensorType) == 72);

struct EnvironmentOption {
  enum Tag : int32_t {
    kCompilerFolder = 0,
    kDispatchFolder = 1,
    kLibraryFolder = 22,
    kAccelerators = 24,
    kLogLevel = 25,
  };
  EnvironmentOption(Tag tag, int64_t number) : tag(tag), kind(2), number(number) {}
  EnvironmentOption(Tag tag, const std::string& text) : tag(tag), kind(8), text(text.c_str()) {}

  Tag tag;
  alignas(8) int32_t kind;
  union {
    int64_t number;
    const char* text;
  };
};
static_assert(sizeof(EnvironmentOption) == 24);

// Each function is LiteRt<name> in the library.
// clang-format off
#define ASYNCNNFW_LITERT_FUNCTIONS(X) \
  X(Status, CreateEnvironment, int, const EnvironmentOption*, Handle*) \
  X(void, DestroyEnvironment, Handle) \
  X(Status, CreateModelFromBuffer, Handle environment, const void*, size_t, Handle*) \
  X(void, DestroyModel, Handle) \
  X(Status, GetModelSignature, Handle model, size_t, Handle*) \
  X(Status, GetSignatureInputTensorByIndex, Handle signature, size_t, Handle*) \
  X(Status, GetSignatureOutputTensorByIndex, Handle signature, size_t, Handle*) \
  X(Status, CreateOptions, Handle*) \
  X(void, DestroyOptions, Handle) \
  X(Status, SetOptionsHardwareAccelerators, Handle options, int32_t) \
  X(Status, CreateOpaqueOptions, const char* name, void* toml, void (*)(void*), Handle*) \
  X(Status, AddOpaqueOptions, Handle options, Handle opaque) \
  X(Status, CreateCompiledModel, Handle environment, Handle model, Handle options, Handle*) \
  X(void, DestroyCompiledModel, Handle) \
  X(Status, CompiledModelIsNonCpuFullyAccelerated, Handle, bool*) \
  X(Status, SetCompiledModelCancellationFunction, Handle, void*, bool (*)(void*)) \
  X(Status, CompiledModelGetErrorMessages, Handle, char**) \
  X(Status, CompiledModelClearErrors, Handle) \
  X(Status, CompiledModelResizeInputTensorNonStrict, Handle, size_t signature, size_t input, \
    const int32_t* dims, size_t rank) \
  X(Status, GetCompiledModelOutputTensorLayouts, Handle, size_t signature, size_t, Dimensions*, \
    bool allocate) \
  X(Status, CreateTensorBufferFromHostMemory, const TensorType*, void*, size_t, void (*)(void*), \
    Handle*) \
  X(void, DestroyTensorBuffer, Handle) \
  X(Status, RunCompiledModel, Handle, size_t signature, size_t, Handle*, size_t, Handle*)
// These are null in LiteRT 2.3.
#define ASYNCNNFW_LITERT_LATER_FUNCTIONS(X) \
  X(Status, CompiledModelGetDelegationMetrics, Handle, Handle*) \
  X(Status, GetNumDelegationMetricsAccelerators, Handle metrics, size_t*) \
  X(Status, GetDelegationMetricsAccelerator, Handle metrics, size_t, Handle*) \
  X(Status, GetAcceleratorDelegationMetricsHardwareType, Handle share, int32_t*) \
  X(Status, GetAcceleratorDelegationMetricsDelegatedNodeCount, Handle share, int*)
// clang-format on

struct Api {
  static const Api& get(const std::string& library);

#define X(Result, name, ...) Result (*name)(__VA_ARGS__);
  ASYNCNNFW_LITERT_FUNCTIONS(X)
  ASYNCNNFW_LITERT_LATER_FUNCTIONS(X)
#undef X
};

void check(Status status, const char* what);

// Calls one of the Create functions, whose last parameter takes the result.
Owned create(const char* what, auto function, void (*destroy)(Handle), auto... arguments) {
  Handle handle = nullptr;
  check(function(arguments..., &handle), what);
  return {handle, destroy};
}

}  // namespace asyncnnfw::litert
