// Merging requests into a batch, and splitting its outputs back. No scheduling happens here.
// Workers and the trials at open both use these functions.
#pragma once

#include <span>

#include "scheduler/layout.h"

namespace asyncnnfw {

// Copies the slices' inputs into `merged`, padded to the longest and filled up to `rows`.
// If they can all be padded, it goes on to the next of `lengths`.
// Returns false if one of the requests ended first, so that its inputs are no longer ours.
bool merge(const BatchLayout& layout, std::span<const Slice> slices, int64_t rows,
           std::span<Tensor> merged, std::span<const int64_t> lengths = {});

// Copies each slice's rows from the outputs of the batch that `merge` made to its request, less any
// padding. Throws if the outputs lack the rows or the lengths that this relies on. A failure that
// concerns one slice alone is left in that slice.
void split(const BatchLayout& layout, std::span<Slice> slices, int64_t rows,
           std::span<const Tensor> merged, std::span<const TensorView> outputs);

}  // namespace asyncnnfw
