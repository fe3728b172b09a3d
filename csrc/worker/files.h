#pragma once

#include <deque>
#include <filesystem>

#include "support/platform.h"

namespace asyncnnfw::worker {

// The files of a model's private folder. A system may clean its temporary folder at any time, and
// a new worker process needs them. So they are kept mapped, which takes no memory.
class KeptFiles {
 public:
  explicit KeptFiles(const std::string& folder);  // It may be empty, for none.
  // Writes those that have gone. Throws std::system_error.
  void restore() const;

 private:
  const std::filesystem::path folder_;
  std::deque<std::pair<std::filesystem::path, SharedMapping>> files_;
};

}  // namespace asyncnnfw::worker
