#include "engines/onnxruntime/session.h"

#include <dlfcn.h>

#include <filesystem>

#include "engines/onnxruntime/providers.h"

namespace asyncnnfw::onnxruntime {
namespace {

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
                 "isolation='thread'";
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
      if (note.find("All nodes placed on [CPU") != std::string::npos) {
        throw Error(ErrorKind::unsupported, "ONNX Runtime left every operator to the CPU");
      }
      // Where any fallback is allowed, this warning is the only sign of it.
      if (note.find("Falling back to OV CPU") != std::string::npos) {
        throw Error(ErrorKind::unsupported,
                    "OpenVINO's provider cannot compile the model for the NPU, and would run it "
                    "on the CPU; use device='cpu'");
      }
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
