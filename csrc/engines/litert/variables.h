// LiteRT 2.3 and 2.4 can run variable tensors, but their reader of files refuses them. The compiler
// does not use what the reader made: it reads the same bytes again. So the tensors are shown to the
// reader as ordinary ones.
#pragma once

#include <memory>
#include <vector>

#include "support/platform.h"

namespace asyncnnfw::litert {

// While it lives, no tensor of the model is marked as a variable.
class VariablesHidden {
 public:
  // If there are any, `blob` is replaced with a mapping of its file that no other thread reads.
  // The file must have passed tflite::describe.
  explicit VariablesHidden(std::shared_ptr<const Blob>& blob);
  VariablesHidden(const VariablesHidden&) = delete;
  ~VariablesHidden() { mark(true); }

 private:
  void mark(bool is_variable) const;

  std::vector<uint64_t> flags_;  // Where in the file they are.
  std::span<std::byte> bytes_;
};

}  // namespace asyncnnfw::litert
