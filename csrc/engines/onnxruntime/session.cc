#include "engines/onnxruntime/session.h"

#include <dlfcn.h>

#include "support/library.h"

namespace asyncnnfw::onnxruntime {
namespace {

// The settings whose keys start with `prefix`, less that prefix.
struct Entries {
  Entries(const Settings& settings, std::string_view prefix) {
    for (const auto& [key, value] : settings) {
      if (!key.starts_with(prefix)) continue;
      keys.push_back(key.c_str() + prefix.size());
      values.push_back(value.c_str());
    }
  }
  std::vector<const char*> keys, values;
};

Handle plugin_device(const Api& api, const std::string& library) {
  api.register_webgpu(library);
  Handle* devices = nullptr;
  auto count = api.fetch<size_t>(kGetProviderDevices, api.environment(), &devices);
  for (Handle device : std::span(devices, count)) {
    std::string_view name = api.ask<const char*>(kProviderDeviceName, device);
    if (name == "WebGpuExecutionProvider") return device;
  }
  throw Error(ErrorKind::unsupported, "it finds no device");
}

void append_provider(const Api& api, Handle options, const Settings& settings) {
  const std::string& provider = settings.at("provider");
  auto [keys, values] = Entries(settings, "provider_option:");
  for (const char* library : Entries(settings, "preload:").values) Library{library};
  if (provider == "CUDA") {
    Owned cuda = api.create(kCreateCudaProviderOptions, kReleaseCudaProviderOptions);
    api.call(kUpdateCudaProviderOptions, cuda.get(), keys.data(), values.data(), keys.size());
    api.call(kAppendCudaProvider, options, cuda.get());
  } else if (settings.contains("plugin")) {
    Handle device = plugin_device(api, settings.at("plugin"));
    api.call(kAppendProviderByDevice, options, api.environment(), &device, size_t{1}, keys.data(),
             values.data(), keys.size());
  } else {
    api.call(kAppendProviderByName, options, provider.c_str(), keys.data(), values.data(),
             keys.size());
  }
}

bool mentions(const Error& error, const char* words) {
  return std::string_view(error.what()).find(words) != std::string_view::npos;
}

void register_operators(const Api& api, Handle options, const char* library,
                        const Settings& settings) {
  // The library in onnxruntime-extensions' wheel is also a Python module. It needs Python's symbols
  // in order to load, though its own operators use none, and a worker process has no Python.
  if (!dlsym(RTLD_DEFAULT, "Py_IsInitialized")) {
    dlopen(settings.at("python_library").c_str(), RTLD_NOW | RTLD_GLOBAL);
  }
  try {
    api.fetch<Handle>(kRegisterCustomOpsLibrary, options, library);  // It stays loaded.
  } catch (const Error& error) {
    std::string message = std::string("cannot load the custom operators: ") + error.what();
    if (mentions(error, "symbol: Py") || mentions(error, "symbol: _Py")) {
      message += "; it needs " + settings.at("python_library") +
                 " in a worker process, so install that, or use "
                 "isolation='thread' and engine_options={'preflight': False}";
    }
    throw Error(ErrorKind::unsupported, message);
  }
}

Owned make_options(const Api& api, const ModelSpec& spec) {
  Owned options = api.create(kCreateSessionOptions, kReleaseSessionOptions);
  auto set = [&](const char* key, const char* value) {
    api.call(kAddSessionConfigEntry, options.get(), key, value);
  };

  // The session has one pool, of one thread fewer than this, and each runner's thread works too.
  int threads = std::max(1 + (spec.threads - 1) * spec.runners, spec.most_threads());
  api.call(kSetIntraOpNumThreads, options.get(), threads);
  // Only threads that were given idle cores may spin, and only for as long as the run lasts.
  set("session.intra_op.allow_spinning", spec.most_threads() > 1 ? "1" : "0");
  set("session.force_spinning_stop", "1");
  // It would keep a memory plan for every shape that it ever sees.
  api.call(kDisableMemPattern, options.get());
  api.call(kSetSessionGraphOptimizationLevel, options.get(),
           std::stoi(spec.settings.at("optimization")));
  if (spec.settings.contains("provider")) {
    if (spec.settings.contains("cpu_fallback")) {
      api.call(kSetSessionLogSeverityLevel, options.get(), kVerbose);  // To see what went where.
    } else {
      set("session.disable_cpu_ep_fallback", "1");
    }
    try {
      append_provider(api, options.get(), spec.settings);
    } catch (const Error& error) {
      throw Error(ErrorKind::unsupported, "cannot start the " + spec.settings.at("provider") +
                                              " provider: " + error.what());
    }
  }
  for (const char* library : Entries(spec.settings, "custom_op_library:").values) {
    register_operators(api, options.get(), library, spec.settings);
  }
  auto [keys, values] = Entries(spec.settings, "session_config:");
  for (size_t i = 0; i < keys.size(); ++i) set(keys[i], values[i]);
  return options;
}

Owned load(const Api& api, const ModelSpec& spec) {
  // With no folder named, it would read weight files from the working directory.
  Owned options = make_options(api, spec);
  api.call(kAddSessionConfigEntry, options.get(),
           "session.model_external_initializers_file_folder_path",
           spec.folder.empty() ? "/dev/null" : spec.folder.c_str());
  auto bytes = spec.blob->bytes();
  return api.create(kCreateSessionFromArray, kReleaseSession, api.environment(), bytes.data(),
                    bytes.size(), options.get());
}

}  // namespace

Owned open_session(const Api& api, const ModelSpec& spec, std::vector<std::string>& notes) {
  try {
    Notes listener(notes);
    Owned session = load(api, spec);
    for (const std::string& note : notes) {
      if (note.find("All nodes placed on [CPU") == std::string::npos) continue;
      throw Error(ErrorKind::unsupported, "ONNX Runtime left every operator to the CPU");
    }
    return session;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::inference) throw;
    if (mentions(error, "rotobuf parsing failed")) {
      throw Error(ErrorKind::model, "the model file is truncated or corrupt: it does not parse");
    }
    if (mentions(error, "is not a registered function/op")) {
      throw Error(ErrorKind::model,
                  error.what() + std::string("; name the library that has it with "
                                             "engine_options={'custom_op_libraries': [path]}"));
    }
    if (!mentions(error, "fallback to CPU EP")) throw Error(ErrorKind::model, error.what());
    throw Error(ErrorKind::unsupported,
                "ONNX Runtime would run some of the model's operators on the CPU; "
                "engine_options={'cpu_fallback': True} allows that");
  }
}

}  // namespace asyncnnfw::onnxruntime
