#include "support/environment.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <string>
#include <vector>

namespace asyncnnfw {
namespace {

void replace_environment(char* added, const char* removed) {
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  auto& list = *new std::vector<char*>;
  for (char** entry = environ; entry && *entry; ++entry) {
    if (*entry != removed) list.push_back(*entry);
  }
  if (added) list.push_back(added);
  list.push_back(nullptr);
  std::atomic_ref(environ).store(list.data());
}

}  // namespace

Switch::Switch(const char* name) {
  if (std::getenv(name)) return;
  entry_ = (new std::string(name + std::string("=1")))->data();
  replace_environment(entry_, nullptr);
}

Switch::~Switch() {
  try {
    if (entry_) replace_environment(nullptr, entry_);
  } catch (const std::bad_alloc&) {  // The variable then stays set.
  }
}

}  // namespace asyncnnfw
