#include "scheduler/layout.h"

#include <cstring>

namespace asyncnnfw {
namespace {

// Shared inputs are compared under the pool's mutex. Larger ones count as equal only if they are
// the same memory.
constexpr size_t kCompareBytes = 64 << 10;

// A broadcast array can claim any size, so this saturates.
int64_t product(const Shape& shape, int except_axis, int64_t least_size = 0) {
  double count = 1;
  for (int axis = 0; axis < shape.rank; ++axis) {
    if (axis != except_axis) count *= std::max(shape[axis], least_size);
  }
  return static_cast<int64_t>(std::min(count, 0x1p48));
}

}  // namespace

Shape lengthened(const InputLayout& input, Shape shape, std::span<const int64_t> lengths) {
  for (int axis = 0; input.padded && axis < shape.rank; ++axis) {
    if (axis == input.axis || input.shape[axis] != kDynamic) continue;
    auto length = std::ranges::lower_bound(lengths, shape[axis]);
    if (length != lengths.end()) shape[axis] = *length;
  }
  return shape;
}

int64_t row_elements(const BatchLayout& layout, const std::vector<TensorView>& inputs,
                     std::span<const int64_t> lengths) {
  int64_t count = 0;
  for (size_t i = 0; i < layout.inputs.size(); ++i) {
    int axis = layout.inputs[i].axis;
    if (axis == kNoAxis) continue;
    count += lengths.empty()
                 ? product(inputs[i].shape, axis)
                 : product(lengthened(layout.inputs[i], inputs[i].shape, lengths), axis);
  }
  return count;
}

double row_seconds(const BatchLayout& layout, const std::vector<TensorView>& inputs,
                   std::span<const double> element_seconds) {
  double seconds = 0;
  for (size_t i = 0; i < element_seconds.size(); ++i) {
    seconds += element_seconds[i] * product(inputs[i].shape, layout.inputs[i].axis);
  }
  return seconds;
}

void widen(std::vector<TensorView>& shapes, const Request& request) {
  for (size_t i = 0; i < shapes.size(); ++i) {
    Shape& shape = shapes[i].shape;
    for (int axis = 0; axis < shape.rank; ++axis) {
      shape[axis] = std::max(shape[axis], request.inputs[i].shape[axis]);
    }
  }
}

bool BatchLayout::measure(Request& request) const {
  int64_t rows = kDynamic;
  bool as_declared = true, unequal = false;
  request.bytes = request.text_bytes;
  request.paddable = true;
  request.row_by_row = false;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const InputLayout& input = inputs[i];
    const Shape& shape = request.inputs[i].shape;
    int axis = input.per_row && shape[0] != 1 ? 0 : input.axis;
    if (!input.shape.admits(shape) && !input.any_rank) {
      if (!input.shape.admits(shape, axis)) return false;
      as_declared = false;
    }
    // An empty input is never padded: that would turn an error or an empty result into an answer.
    if (std::ranges::count(shape, 0) > 0) request.paddable = false;
    request.bytes += product(shape, kNoAxis, 1) * item_size(input.dtype);
    if (axis == kNoAxis) continue;
    int64_t own = shape[axis];
    if (input.per_row) {
      request.row_by_row = true;
    } else if (own != request.inputs[input.same_rows].shape[inputs[input.same_rows].axis]) {
      return false;
    }
    unequal |= rows != kDynamic && rows != own;
    rows = own;
  }
  auto length = [&](InputAxis at) { return request.inputs[at.input].shape[at.axis]; };
  for (const Bound& bound : bounds) {
    if (length(bound.at) < bound.least || length(bound.at) > bound.most) return false;
  }
  auto optional = std::span(request.inputs).subspan(inputs.size());
  for (const TensorView& input : optional) {
    request.bytes += product(input.shape, kNoAxis, 1) * item_size(input.dtype);
  }
  for (const Tie& tie : ties) {
    if (length(tie.first) != length(tie.second)) request.paddable = false;
  }
  request.as_is = unequal || rows == 0 || rows == kDynamic || !optional.empty();
  request.rows = request.as_is ? 1 : rows;
  request.row_elements = row_elements(*this, request.inputs);
  if (!request.deferred) read_mask(request);
  return as_declared || (splittable && !request.as_is);
}

// Attention over a row with no token at all spreads over the padding too. A causal model gives
// that to every place before the first token.
void BatchLayout::read_mask(Request& request) const {
  if (!mask || !request.paddable || request.as_is) return;
  const TensorView& values = request.inputs[*mask];
  size_t size = item_size(values.dtype), stride = size;
  for (int axis = inputs[*mask].axis + 1; axis < values.shape.rank; ++axis) {
    stride *= values.shape[axis];
  }
  for (int64_t row = 0; row < request.rows && request.paddable; ++row) {
    std::span first(values.data + row * stride, size);
    request.paddable = std::ranges::any_of(first, [](std::byte b) { return b != std::byte{}; });
  }
}

// The graph has told the sizes for requests that keep to its declarations and have no optional
// input. An empty axis may be treated in any way, and a length of 1 may be broadcast.
void BatchLayout::check_result(std::span<const TensorView> given,
                               std::span<const Tensor> results) const {
  auto size = [&](InputAxis at) { return given[at.input].shape[at.axis]; };
  auto hold = [&](const std::vector<Tie>& axes, int64_t least) {
    return std::ranges::all_of(axes, [&](Tie tie) {
      return size(tie.first) == size(tie.second) && size(tie.first) >= least;
    });
  };
  if (given.size() > inputs.size() || !hold(same_rows, 1) || !hold(same_lengths, 1)) return;
  bool with_lengths = hold(same_lengths, 2);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Shape& shape = results[i].shape;
    auto require = [&](Trim trim) {
      if (trim.axis < shape.rank && shape[trim.axis] == size(trim.source)) return;
      throw Error(ErrorKind::inference,
                  "output '" + outputs[i].name + "' should have the request's size, " +
                      std::to_string(size(trim.source)) + ", on axis " + std::to_string(trim.axis) +
                      ", but the model gave another, so its result is withheld; if that size "
                      "follows the data, open with batching=False");
    };
    std::ranges::for_each(outputs[i].rows, require);
    if (with_lengths) std::ranges::for_each(outputs[i].lengths, require);
  }
}

bool BatchLayout::compatible(const Request& a, const Request& b, bool pad) const {
  if (a.as_is || b.as_is || a.row_by_row || b.row_by_row) return false;
  pad = pad && a.paddable && b.paddable;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const InputLayout& input = inputs[i];
    const TensorView &x = a.inputs[i], &y = b.inputs[i];
    if (pad && input.padded) continue;
    for (int axis = 0; axis < x.shape.rank; ++axis) {
      if (axis != input.axis && x.shape[axis] != y.shape[axis]) return false;
    }
    if (input.axis != kNoAxis || x.data == y.data) continue;
    if (x.bytes() + std::min(a.text_bytes, b.text_bytes) * (x.dtype == DType::text) > kCompareBytes)
      return false;
    bool equal = x.dtype == DType::text ? std::ranges::equal(x.texts(), y.texts())
                                        : std::memcmp(x.data, y.data, x.bytes()) == 0;
    if (!equal) return false;
  }
  return true;
}

}  // namespace asyncnnfw
