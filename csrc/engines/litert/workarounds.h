// Works around faults of LiteRT. Each file that these take must have passed tflite::describe.
#pragma once

#include <memory>
#include <vector>

#include "support/platform.h"

namespace asyncnnfw::litert {

// Returns the same model, with each output of `subgraph` written by an operator that only
// copies. Some operators (Where, While, Unique) allocate their own result, and LiteRT 2.4 fails if
// that is an output. A copy of it is an ordinary tensor.
std::vector<std::byte> with_copied_outputs(std::span<const std::byte> file, int subgraph);

// Whether XNNPACK's weight cache is right for this TFLite model. The cache in LiteRT 2.4 knows
// packed weights only by the buffer that they came from. Two operators that pack one buffer with
// different scales or shapes get the same entry, and the second gives wrong results.
bool fits_weight_cache(std::span<const std::byte> file);

// LiteRT 2.3 and 2.4 can run variable tensors, but their file reader refuses them. The compiler
// reads the same bytes again, so this hides the marks from the reader for as long as it lives.
class VariablesHidden {
 public:
  // If there are any, `blob` is replaced with a mapping of its file that no other thread reads.
  explicit VariablesHidden(std::shared_ptr<const Blob>& blob);
  VariablesHidden(const VariablesHidden&) = delete;
  ~VariablesHidden() { mark(true); }

 private:
  void mark(bool is_variable) const;

  std::vector<uint64_t> flags_;  // Where in the file they are.
  std::span<std::byte> bytes_;
};

}  // namespace asyncnnfw::litert
