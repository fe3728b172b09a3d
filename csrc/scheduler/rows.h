// Merging requests into a batch, and splitting its outputs back. No scheduling happens here.
#pragma once

#include <span>

#include "scheduler/layout.h"

namespace asyncnnfw {

// Copies the slices' inputs into `merged`, padded to the longest and filled up to `rows`.
// Returns false if one of the requests ended first, so that its inputs are no longer ours.
bool merge(const Layout& layout, std::span<const Slice> slices, int64_t rows,
           std::span<Tensor> merged);

// Throws unless the outputs have the rows and, if `padded`, the lengths that splitting relies on.
void check_outputs(const Layout& layout, std::span<const TensorView> inputs, int64_t rows,
                   bool padded, std::span<const Tensor> outputs);

// Copies a slice's rows, which start at `row` of the batch, to its request's outputs.
void split(const Layout& layout, std::span<const Tensor> outputs, int64_t row, bool padded,
           const Slice& slice);

}  // namespace asyncnnfw
