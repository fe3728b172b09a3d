#include "engines/onnxruntime/api.h"

#include <cstdint>
#include <cstdio>
#include <cstring>

#include "support/environment.h"
#include "support/library.h"

namespace asyncnnfw::onnxruntime {
namespace {

thread_local std::vector<std::string>* notes = nullptr;
thread_local bool is_listing_cpu_nodes = false;

void on_log(void*, int severity, const char*, const char*, const char*, const char* message) {
  if (!notes) return;
  bool is_heading = std::strstr(message, " placed on [");
  if (is_heading) is_listing_cpu_nodes = std::strstr(message, "Node(s) placed on [CPU");
  bool is_node = is_listing_cpu_nodes && std::string_view(message).starts_with(kNodeIndent);
  is_listing_cpu_nodes &= is_heading || is_node;
  if (severity >= kWarning || is_heading || is_node) notes->emplace_back(message);
}

}  // namespace

const Api& Api::get(const std::string& library) {
  static const Api api(library);
  return api;
}

Api::Api(const std::string& path) {
  Switch no_telemetry(kNoTelemetry);
  struct Base {
    void* const* (*table)(uint32_t version);
    const char* (*version)();
  };
  const Base* (*get_base)();
  Library(path).bind(get_base, "OrtGetApiBase");
  uint32_t minor = 0;  // Also the version of the library's own table.
  std::sscanf(get_base()->version(), "1.%u", &minor);
  table_ = minor ? get_base()->table(minor) : nullptr;
  if (!table_) throw Error(ErrorKind::unsupported, path + " has an unknown version of the C API");
  environment_ = fetch<Handle>(kCreateEnvWithCustomLogger, on_log, nullptr, kWarning, "asyncnnfw");
}

void Api::fail(Handle status) const {
  constexpr int kNotImplemented = 9;
  Owned owner = own(status, kReleaseStatus);
  bool lacking = ask<int>(kGetErrorCode, status) == kNotImplemented;
  std::string message = ask<const char*>(kGetErrorMessage, status);
  message.erase(message.find_last_not_of(" \n") + 1);
  throw Error(lacking ? ErrorKind::model : ErrorKind::inference, "ONNX Runtime: " + message);
}

Notes::Notes(std::vector<std::string>& into) { notes = &into; }

Notes::~Notes() { notes = nullptr; }

}  // namespace asyncnnfw::onnxruntime
