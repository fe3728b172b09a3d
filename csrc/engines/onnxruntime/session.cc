#include "engines/onnxruntime/session.h"

#include <dlfcn.h>

#include <filesystem>
#include <mutex>
#include <set>

#include "support/environment.h"
#include "support/library.h"

namespace asyncnnfw::onnxruntime {
namespace {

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

std::vector<Handle> all_devices(const Api& api) {
  Handle* devices = nullptr;
  auto count = api.fetch<size_t>(kGetProviderDevices, api.environment(), &devices);
  return std::vector<Handle>(devices, devices + count);
}

// The first call for a library registers it for the life of the process.
std::vector<Handle> plugin_devices(const Api& api, const Settings& settings) {
  static auto& mutex = *new std::mutex;
  static auto& registered = *new std::map<std::string, std::vector<Handle>>;
  std::lock_guard lock(mutex);
  const std::string& library = settings.at("plugin");
  if (registered.contains(library)) return registered[library];

  Switch no_telemetry(kNoTelemetry);
  // Otherwise WebGPU looks for a GPU in /sys, and misses those of containers and Arm boards. The
  // Python side has asked Vulkan, and refused a software adapter that nobody asked for.
  Switch any_adapter("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER");
  std::vector<Handle> before = all_devices(api);
  api.call(kRegisterProviderLibrary, api.environment(), settings.at("plugin_name").c_str(),
           library.c_str());
  std::vector<Handle> own = all_devices(api);
  std::erase_if(own, [&](Handle device) { return std::ranges::count(before, device) > 0; });
  return registered[library] = own;
}

Backend describe_device(const Api& api, Handle device) {
  constexpr std::array kKinds = {"cpu", "gpu", "npu"};
  auto hardware = api.ask<Handle>(kProviderDeviceHardware, device);
  auto kind = api.ask<unsigned>(kHardwareKind, hardware);
  // A virtual device is there only to compile for hardware that is elsewhere.
  auto flag = api.ask<const char*>(kGetValueOfKey, api.ask<Handle>(kHardwareMetadata, hardware),
                                   "is_virtual");
  bool is_real = kind < kKinds.size() && !(flag && flag == std::string_view("1"));
  return {api.ask<const char*>(kProviderDeviceName, device),
          std::string(is_real ? kKinds[kind] : "virtual") + " " +
              api.ask<const char*>(kHardwareMaker, hardware)};
}

void append_provider(const Api& api, Handle options, const Settings& settings) {
  const std::string& provider = settings.at("provider");
  auto [keys, values] = Entries(settings, "provider_option:");
  try {
    for (const char* library : Entries(settings, "preload:").values) Library{library};
    if (settings.contains("plugin")) {
      std::vector<Handle> devices = plugin_devices(api, settings);
      size_t place = std::stoul(settings.at("plugin_device"));
      if (place >= devices.size()) throw Error(ErrorKind::unsupported, "it finds no device");
      api.call(kAppendProviderByDevice, options, api.environment(), &devices[place], size_t{1},
               keys.data(), values.data(), keys.size());
    } else if (provider == "CUDA") {
      Owned cuda = api.create(kCreateCudaProviderOptions, kReleaseCudaProviderOptions);
      api.call(kUpdateCudaProviderOptions, cuda.get(), keys.data(), values.data(), keys.size());
      api.call(kAppendCudaProvider, options, cuda.get());
    } else {
      api.call(kAppendProviderByName, options, provider.c_str(), keys.data(), values.data(),
               keys.size());
    }
  } catch (const Error& error) {
    throw Error(ErrorKind::unsupported,
                "cannot start the " + provider + " provider: " + error.what());
  }
}

// OpenVINO's provider gives the cause of its failure only to the log.
void try_provider(const Api& api, const Settings& settings) {
  std::vector<std::string> notes;
  try {
    Notes listener(notes);
    append_provider(api, api.create(kCreateSessionOptions, kReleaseSessionOptions).get(), settings);
  } catch (const Error& error) {
    throw Error(error.kind(), error.what() + (notes.empty() ? "" : ": " + notes.back()));
  }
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
    if (mentions(error.what(), {"symbol: Py", "symbol: _Py"})) {
      message += "; it needs " + settings.at("python_library") +
                 " in a worker process, so install that, or use "
                 "isolation='thread'";
    }
    throw Error(ErrorKind::unsupported, message);
  }
}

Owned make_options(const Api& api, const ModelSpec& spec, bool with_cpu) {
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
    if (with_cpu) {
      api.call(kSetSessionLogSeverityLevel, options.get(), kVerbose);  // To see what went where.
    } else {
      set("session.disable_cpu_ep_fallback", "1");
    }
    append_provider(api, options.get(), spec.settings);
  }
  for (const char* library : Entries(spec.settings, "custom_op_library:").values) {
    register_operators(api, options.get(), library, spec.settings);
  }
  auto [keys, values] = Entries(spec.settings, "session_config:");
  for (size_t i = 0; i < keys.size(); ++i) set(keys[i], values[i]);
  // A model is loaded several times, and ONNX Runtime refuses to write over its compiled form. So
  // the first load on the provider writes it.
  auto context = spec.settings.find("session_config:ep.context_file_path");
  if (context != spec.settings.end()) {
    bool is_due = spec.settings.contains("provider") && !std::filesystem::exists(context->second);
    if (!is_due) set("ep.context_enable", "0");
  } else if (!spec.folder.empty()) {
    // A compiled model looks for its other files beside this path.
    set("ep.context_file_path", (spec.folder + "/model.onnx").c_str());
  }
  return options;
}

Owned load(const Api& api, const ModelSpec& spec, bool with_cpu) {
  Owned options = make_options(api, spec, with_cpu);
  // With no folder named, it would read weight files from the working directory.
  api.call(kAddSessionConfigEntry, options.get(),
           "session.model_external_initializers_file_folder_path",
           spec.folder.empty() ? "/dev/null" : spec.folder.c_str());
  auto bytes = spec.blob->bytes();
  return api.create(kCreateSessionFromArray, kReleaseSession, api.environment(), bytes.data(),
                    bytes.size(), options.get());
}

std::string setting(const ModelSpec& spec, const char* key) {
  return spec.settings.contains(key) ? spec.settings.at(key) : "";
}

Error would_fall_back(const std::string& what) {
  return {ErrorKind::unsupported,
          "ONNX Runtime would run " + what +
              " on the CPU; engine_options={'cpu_fallback': True} allows that"};
}

// Throws unless the log shows that the CPU got only the nodes that never see a request's values.
// asyncnnfw/_models/rewrites/accelerating.py lists those.
void allow_only_shape_arithmetic(const ModelSpec& spec, std::span<const std::string> notes) {
  std::string allowed = setting(spec, "shape_nodes"), names;
  std::set<std::string> lacking;
  bool is_listed = false;
  for (const std::string& note : notes) {
    if (!note.starts_with(kNodeIndent)) continue;
    is_listed = true;
    std::string node = note.substr(kNodeIndent.size());
    // ONNX Runtime adds such a Gather when it moves a Transpose past a Shape.
    if (node.starts_with("Gather (Gather_token_")) continue;
    if (allowed.find("\n" + node + "\n") != allowed.npos) continue;
    lacking.insert(node.substr(0, node.find(" (")));
  }
  if (!is_listed) throw would_fall_back("some of the model's operators");
  if (lacking.empty()) return;
  for (const std::string& name : lacking) names += (names.empty() ? "" : ", ") + name;
  throw would_fall_back(names + ", which the " + setting(spec, "provider") +
                        " provider lacks for these types or shapes,");
}

Owned load_on_device(const Api& api, const ModelSpec& spec, std::vector<std::string>& notes) {
  bool may_fall_back = spec.settings.contains("cpu_fallback");
  try {
    if (!may_fall_back) return load(api, spec, false);
  } catch (const Error& error) {
    if (!mentions(error.what(), {"fallback to CPU EP"})) throw;
    notes.clear();
  }
  Owned session = load(api, spec, true);
  for (const std::string& note : notes) {
    if (!mentions(note, {"All nodes placed on [CPU"})) continue;
    std::string operators = setting(spec, "operators");
    throw Error(ErrorKind::unsupported, "ONNX Runtime left every operator to the CPU" +
                                            (operators.empty() ? "" : ": " + operators));
  }
  if (!may_fall_back) allow_only_shape_arithmetic(spec, notes);
  std::erase_if(notes, [](const std::string& note) { return note.starts_with(kNodeIndent); });
  return session;
}

}  // namespace

Owned open_session(const Api& api, const ModelSpec& spec, std::vector<std::string>& notes) {
  try {
    Notes listener(notes);
    Owned session = load_on_device(api, spec, notes);
    for (const std::string& note : notes) {
      // Where any fallback is allowed, this warning is the only sign of it.
      if (mentions(note, {"Falling back to OV CPU"})) {
        throw Error(ErrorKind::unsupported,
                    "OpenVINO's provider cannot compile the model for the NPU, and would run it "
                    "on the CPU; use device='cpu'");
      }
    }
    return session;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::inference) throw;
    if (mentions(error.what(), {"rotobuf parsing failed"})) {
      throw Error(ErrorKind::model, "the model file is truncated or corrupt: it does not parse");
    }
    if (mentions(error.what(), {"is not a registered function/op"})) {
      throw Error(ErrorKind::model,
                  error.what() + std::string("; name the library that has it with "
                                             "engine_options={'custom_op_libraries': [path]}"));
    }
    throw Error(ErrorKind::model, error.what());
  }
}

std::vector<Backend> backends(const Settings& settings) {
  const Api& api = Api::get(settings.at("library"));
  std::vector<Backend> found;
  if (settings.contains("plugin")) {
    try {
      for (Handle each : plugin_devices(api, settings)) found.push_back(describe_device(api, each));
    } catch (const Error& error) {
      throw Error(ErrorKind::unsupported, std::string("cannot load its plug-in: ") + error.what());
    }
    return found;
  }
  if (settings.contains("provider")) try_provider(api, settings);
  char** names = nullptr;
  int count = api.fetch<int>(kGetAvailableProviders, &names);
  for (const char* name : std::span(names, count)) found.push_back({name, ""});
  api.call(kReleaseAvailableProviders, names, count);
  return found;
}

}  // namespace asyncnnfw::onnxruntime
