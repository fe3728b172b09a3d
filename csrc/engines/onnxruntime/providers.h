// ONNX Runtime's execution providers: those that are built into its library, and plug-ins.
#pragma once

#include "engines/engine.h"
#include "engines/onnxruntime/api.h"

namespace asyncnnfw::onnxruntime {

// The settings whose keys start with `prefix`, less that prefix.
struct Entries {
  Entries(const Settings& settings, std::string_view prefix);
  std::vector<const char*> keys, values;
};

// Adds the provider that the settings name to a session's options. Throws ErrorKind::unsupported.
void append_provider(const Api& api, Handle options, const Settings& settings);

// With a "plugin", each of its devices: the provider's name, and "cpu", "gpu", "npu" or "virtual",
// a space, and the maker. The setting "plugin_device" is a place in this list.
// Otherwise the providers that are built in, whether or not their hardware is here. It throws if
// the settings name a "provider" that does not start.
std::vector<Backend> backends(const Settings& settings);

}  // namespace asyncnnfw::onnxruntime
