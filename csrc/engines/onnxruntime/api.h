// The part of ONNX Runtime's C API that we call. The API is a table of functions that only grows.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "support/error.h"

namespace asyncnnfw::onnxruntime {

using Handle = void*;

// Places in the table. Arguments are not checked, so sizes must be passed as size_t.
enum Function {
  kGetErrorCode = 1,
  kGetErrorMessage = 2,
  kCreateEnvWithCustomLogger = 4,
  kCreateSessionFromArray = 8,
  kRun = 9,
  kCreateSessionOptions = 10,
  kDisableMemPattern = 17,
  kSetSessionLogSeverityLevel = 22,
  kSetSessionGraphOptimizationLevel = 23,
  kSetIntraOpNumThreads = 24,
  kRegisterCustomOpsLibrary = 29,
  kSessionGetInputCount = 30,
  kSessionGetOutputCount = 31,
  kSessionGetOverridableCount = 32,
  kSessionGetInputTypeInfo = 33,
  kSessionGetOutputTypeInfo = 34,
  kSessionGetOverridableTypeInfo = 35,
  kSessionGetInputName = 36,
  kSessionGetOutputName = 37,
  kSessionGetOverridableName = 38,
  kCreateRunOptions = 39,
  kRunOptionsSetRunLogSeverityLevel = 41,
  kRunOptionsSetTerminate = 46,
  kRunOptionsUnsetTerminate = 47,
  kCreateTensor = 48,
  kCreateTensorWithData = 49,
  kGetTensorMutableData = 51,
  kGetStringTensorDataLength = 53,
  kGetStringTensorContent = 54,
  kCastTypeInfoToTensorInfo = 55,
  kGetOnnxTypeFromTypeInfo = 56,
  kGetTensorElementType = 60,
  kGetDimensionsCount = 61,
  kGetDimensions = 62,
  kGetTensorTypeAndShape = 65,
  kCreateCpuMemoryInfo = 69,
  kAllocatorFree = 76,
  kGetAllocatorWithDefaultOptions = 78,
  kReleaseStatus = 93,
  kReleaseMemoryInfo = 94,
  kReleaseSession = 95,
  kReleaseValue = 96,
  kReleaseRunOptions = 97,
  kReleaseTypeInfo = 98,
  kReleaseTensorTypeAndShapeInfo = 99,
  kReleaseSessionOptions = 100,
  kGetAvailableProviders = 125,
  kReleaseAvailableProviders = 126,
  kAddSessionConfigEntry = 130,
  kAppendCudaProvider = 204,
  kCreateCudaProviderOptions = 205,
  kUpdateCudaProviderOptions = 206,
  kReleaseCudaProviderOptions = 208,
  kAppendProviderByName = 216,
  kCastTypeInfoToOptionalTypeInfo = 250,
  kGetOptionalContainedTypeInfo = 251,
  kGetResizedStringTensorElementBuffer = 252,
  kRunAsync = 260,
  // From 1.22 on.
  kGetValueOfKey = 297,
  kRegisterProviderLibrary = 301,
  kGetProviderDevices = 303,
  kAppendProviderByDevice = 304,
  kHardwareKind = 307,
  kHardwareMaker = 309,
  kHardwareMetadata = 311,
  kProviderDeviceName = 312,
  kProviderDeviceHardware = 316,
};

enum Severity { kVerbose = 0, kWarning = 2, kFatal = 4 };

// The environment variable that is read once, as a library starts.
inline constexpr const char* kNoTelemetry = "ORT_DISABLE_TELEMETRY";

using Owned = std::unique_ptr<void, void (*)(Handle)>;

// The library and its one environment, which last as long as the process.
class Api {
 public:
  static const Api& get(const std::string& library);

  Handle environment() const { return environment_; }

  // Calls a function that cannot fail.
  template <class Result, class... Arguments>
  Result ask(Function function, Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Arguments...)>(table_[function])(arguments...);
  }

  // Throws ErrorKind::model for an operator or type that is lacking, else ErrorKind::inference.
  void call(Function function, auto... arguments) const {
    if (Handle status = ask<Handle>(function, arguments...)) fail(status);
  }

  // Calls a function whose last parameter takes the result.
  template <class Result>
  Result fetch(Function function, auto... arguments) const {
    Result result{};
    call(function, arguments..., &result);
    return result;
  }

  Owned own(Handle handle, Function release) const {
    return {handle, reinterpret_cast<void (*)(Handle)>(table_[release])};
  }

  Owned create(Function function, Function release, auto... arguments) const {
    return own(fetch<Handle>(function, arguments...), release);
  }

 private:
  explicit Api(const std::string& library);
  [[noreturn]] void fail(Handle status) const;

  void* const* table_;
  Handle environment_;
};

// In a verbose log, each node that the CPU got follows this, as "Operator (name)".
inline constexpr std::string_view kNodeIndent = "  ";

// While it lives, collects what ONNX Runtime logs on this thread of warnings and of where it placed
// the operators. The rest of its log is dropped: a failed call carries its own message.
class Notes {
 public:
  explicit Notes(std::vector<std::string>& into);
  ~Notes();
};

}  // namespace asyncnnfw::onnxruntime
