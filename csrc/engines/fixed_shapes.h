// For devices that compile a model for one set of input shapes at a time, as NPUs do.
#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include "engines/engine.h"
#include "engines/plan_cache.h"
#include "support/clock.h"

namespace asyncnnfw {

using Shapes = std::vector<Shape>;  // One for each input.

// The engine's own file for the model as compiled for these shapes, from the folder that the
// setting "compiled_in" names. If there is none, and the setting "export" is there, `write` must
// compile the model and save that at the path which it is given. Otherwise the result is null.
std::shared_ptr<const Blob> compiled_file(const Settings& settings, const Shapes& shapes,
                                          const std::function<void(const std::string&)>& write);

// Wraps the error that is being handled as a failure to load such a file.
Error import_failure();

// Wraps the error that is being handled as a failure to compile for these shapes.
Error compile_failure(const Shapes& shapes);

// Keeps a model's compiled form for each of the most recent shapes. Its runners share it.
template <class Compiled>
class ShapeCache {
 public:
  // `compile` returns a std::shared_ptr<Compiled>. Only one thread at a time calls it.
  std::shared_ptr<Compiled> get(const Shapes& shapes, auto compile) {
    std::shared_ptr<Entry> entry = find(shapes);
    std::lock_guard lock(entry->mutex);
    if (entry->compiled) return entry->compiled;
    if (Clock::now() < entry->retry_at) throw *entry->failure;
    try {
      std::lock_guard one_at_a_time(compiling_);
      return entry->compiled = compile();
    } catch (...) {
      entry->failure = compile_failure(shapes);
      entry->retry_at = after(Clock::now(), kSecondsToRetry);
      throw *entry->failure;
    }
  }

 private:
  static constexpr size_t kCapacity = 32;  // See asyncnnfw/_opening/fixed_shapes.py.
  // Failing can take as long as compiling, and the cause may be a passing lack of memory.
  static constexpr double kSecondsToRetry = 60;

  struct Entry {
    Shapes shapes;
    std::mutex mutex;  // Guards the rest.
    std::shared_ptr<Compiled> compiled;
    std::optional<Error> failure;
    Time retry_at = Time::min();
  };

  std::shared_ptr<Entry> find(const Shapes& shapes) {
    std::lock_guard lock(mutex_);
    return entries_.get([&](const auto& entry) { return entry->shapes == shapes; },
                        [&] {
                          auto entry = std::make_shared<Entry>();
                          entry->shapes = shapes;
                          return std::make_unique<std::shared_ptr<Entry>>(entry);
                        });
  }

  std::mutex mutex_, compiling_;
  PlanCache<std::shared_ptr<Entry>> entries_{kCapacity};
};

}  // namespace asyncnnfw
