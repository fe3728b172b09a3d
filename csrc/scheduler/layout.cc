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

template <class Bits>
bool exceeds(const TensorView& input, Bits limit) {
  bool found = false;
  for (Bits bits : std::span(reinterpret_cast<const Bits*>(input.data), input.shape.elements())) {
    found |= static_cast<Bits>(bits << 1) > static_cast<Bits>(limit << 1);  // Without the sign.
  }
  return found;
}

// Whether its floats are finite, and at most 2 to the 20th in size.
bool is_moderate(const TensorView& input) {
  return !(input.dtype == DType::f32 && exceeds<uint32_t>(input, 0x49800000)) &&
         !(input.dtype == DType::f64 && exceeds<uint64_t>(input, 0x4130000000000000)) &&
         !(input.dtype == DType::f16 && exceeds<uint16_t>(input, 0x7BFF)) &&
         !(input.dtype == DType::bf16 && exceeds<uint16_t>(input, 0x4980));
}

// Whether it holds only 0 and 1, and each row begins with 1. Attention over a row with no token at
// all spreads over the padding too, and a causal model gives that to every place before the first.
bool is_plain_mask(const TensorView& mask) {
  uint64_t one = mask.dtype == DType::f32    ? 0x3F800000
                 : mask.dtype == DType::f64  ? 0x3FF0000000000000
                 : mask.dtype == DType::f16  ? 0x3C00
                 : mask.dtype == DType::bf16 ? 0x3F80
                                             : 1;
  size_t size = item_size(mask.dtype);
  for (int64_t i = 0, count = mask.shape.elements(); i < count; ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, mask.data + i * size, size);
    if (bits != one && (bits != 0 || i % mask.shape[1] == 0)) return false;
  }
  return true;
}

}  // namespace

bool holds_nan(const TensorView& input) {
  return (input.dtype == DType::f32 && exceeds<uint32_t>(input, 0x7F800000)) ||
         (input.dtype == DType::f64 && exceeds<uint64_t>(input, 0x7FF0000000000000)) ||
         (input.dtype == DType::f16 && exceeds<uint16_t>(input, 0x7C00)) ||
         (input.dtype == DType::bf16 && exceeds<uint16_t>(input, 0x7F80));
}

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
  auto holds = [&](Bound b) { return b.least <= length(b.at) && length(b.at) <= b.most; };
  if (!std::ranges::all_of(bounds, holds)) return false;
  if (!std::ranges::all_of(paddable_lengths, holds)) request.paddable = false;
  auto optional = std::span(request.inputs).subspan(inputs.size());
  for (const TensorView& input : optional) {
    request.bytes += product(input.shape, kNoAxis, 1) * item_size(input.dtype);
  }
  auto is_tied = [&](Tie tie) { return length(tie.first) == length(tie.second); };
  if (!std::ranges::all_of(ties, is_tied)) request.paddable = false;
  if (needs_same_lengths && !std::ranges::all_of(same_lengths, is_tied)) request.alone = true;
  request.as_is = request.alone || unequal || rows == 0 || rows == kDynamic || !optional.empty();
  request.rows = request.as_is ? 1 : rows;
  request.row_elements = row_elements(*this, request.inputs);
  if (!request.deferred) read_values(request);
  return as_declared || (splittable && !request.as_is);
}

void BatchLayout::read_values(Request& request) const {
  if (!request.paddable || request.as_is) return;
  if (mask) request.paddable = is_plain_mask(request.inputs[*mask]);
  for (size_t i = 0; moderate_floats && request.paddable && i < inputs.size(); ++i) {
    request.paddable = is_moderate(request.inputs[i]);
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
