// Tells a label that rounding has turned from one that is wrong.
#pragma once

#include <vector>

#include "support/buffer.h"

namespace asyncnnfw {

// The places where a device's labels are not the CPU's, less those that have been shown to be near
// ties. It borrows both tensors, which have one shape and type.
class CloseCalls {
 public:
  CloseCalls(const TensorView& expected, const TensorView& got);

  // Takes any float output of the CPU, and uses it only if it explains the CPU's labels: as the
  // scores of every class, or as those of a ranking. Scores tie within the share `slack`.
  void excuse_by_scores(const TensorView& scores, double slack);
  // Takes the CPU's labels for inputs that differ only by rounding.
  void excuse_by_labels(const TensorView& labels);

  size_t left() const { return places_.size(); }

 private:
  bool ties_among_classes(size_t place, const TensorView& scores, int axis, double slack) const;
  bool ties_in_ranking(size_t place, const TensorView& scores, double slack) const;

  TensorView expected_, got_;
  std::vector<size_t> places_;
};

// Moves each float32 by up to `share` of itself, and each pixel by one. The same seed with the
// opposite share moves them the other way. Returns false if the input has no such values.
bool jitter(const TensorView& input, double share, unsigned seed, Tensor& into);

}  // namespace asyncnnfw
