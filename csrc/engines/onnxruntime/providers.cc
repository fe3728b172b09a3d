#include "engines/onnxruntime/providers.h"

#include <mutex>

#include "support/environment.h"
#include "support/library.h"

namespace asyncnnfw::onnxruntime {
namespace {

std::vector<Handle> all_devices(const Api& api) {
  Handle* devices = nullptr;
  auto count = api.fetch<size_t>(kGetProviderDevices, api.environment(), &devices);
  return std::vector<Handle>(devices, devices + count);
}

// The first call for a library registers it, for as long as the process lasts.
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

}  // namespace

Entries::Entries(const Settings& settings, std::string_view prefix) {
  for (const auto& [key, value] : settings) {
    if (!key.starts_with(prefix)) continue;
    keys.push_back(key.c_str() + prefix.size());
    values.push_back(value.c_str());
  }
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
