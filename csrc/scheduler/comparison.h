// Decides whether a device's result is the CPU's. Trials at open and DeviceGuard both ask here.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "support/buffer.h"

namespace asyncnnfw {

// How far one output may be off. See OutputRule in asyncnnfw/_runtime/layout.py.
struct OutputRule {
  double worst = 0, typical = 0, floor = 0, noise = 0, labels = 0;
  int steps = 0;
  double scale = 0;
  int64_t zero_point = 0;
  std::vector<double> usual;
  int signs = 0;
  bool is_strict = false;
};

// Whether its values name things, so that none is nearer to another.
bool holds_labels(const OutputRule& rule, const TensorView& tensor);

// Has the bit 1 if a number is above zero, and the bit 2 if one is not.
int signs_of(const OutputRule& rule, const TensorView& tensor);

// Says how `got` differs, if that is by more than the rule allows. It quotes only these values.
// `signs` are those that the output has had since the rule was made.
std::optional<std::string> difference(const OutputRule& rule, const TensorView& expected,
                                      const TensorView& got, int signs = 0);

// Copies the corner of shape `extent` that starts at `first` on `axis`. Text is still borrowed.
TensorView cut(const TensorView& tensor, int axis, int64_t first, const Shape& extent,
               Tensor& into);

}  // namespace asyncnnfw
