// Arm NN has only a C++ API, so its adapter links to it. That is a shared object of its own,
// loaded when asked for, so that nothing else needs Arm NN.
#pragma once

#include "engines/engine.h"
#include "support/library.h"

extern "C" const asyncnnfw::Engine* asyncnnfw_armnn_engine();

namespace asyncnnfw::armnn {

// Settings: "library", that shared object; and for loading "backends", separated by semicolons.
inline const Engine& adapter(const Settings& settings) {
  decltype(&asyncnnfw_armnn_engine) entry;
  Library(settings.at("library")).bind(entry, "asyncnnfw_armnn_engine");
  return *entry();
}

inline Engine engine() {
  return {[](const ModelSpec& spec) { return adapter(spec.settings).load(spec); },
          [](const Settings& settings) { return adapter(settings).backends(settings); }};
}

}  // namespace asyncnnfw::armnn
