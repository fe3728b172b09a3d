#include "scheduler/ranges.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

namespace asyncnnfw {
namespace {

constexpr size_t kOctaves = 256;      // As many as a float has.
constexpr float kSmallest = 0x1p-25;  // Whatever is less is 0 in float16.

struct Totals {
  float highest = 0, lowest = 0, squares = 0;
};
constexpr size_t kStride = 32;  // Values, of which `totals` takes a multiple.

// Every value of every batch passes through here. Compilers do not vectorize a float's maximum or
// sum by themselves.
template <size_t kLanes>
[[gnu::always_inline]] inline Totals totals_by(const float* values, size_t count) {
  typedef float Lanes __attribute__((vector_size(4 * kLanes)));
  constexpr size_t kChains = 4;
  Lanes highs[kChains] = {}, lows[kChains] = {}, sums[kChains] = {};
  for (size_t i = 0; i < count; i += kLanes * kChains) {
#pragma GCC unroll 4
    for (size_t k = 0; k < kChains; ++k) {
      Lanes some;
      std::memcpy(&some, values + i + k * kLanes, sizeof some);
      highs[k] = highs[k] > some ? highs[k] : some;
      lows[k] = lows[k] < some ? lows[k] : some;
      sums[k] += some * some;
    }
  }
  for (size_t k = 1; k < kChains; ++k) {
    highs[0] = highs[0] > highs[k] ? highs[0] : highs[k];
    lows[0] = lows[0] < lows[k] ? lows[0] : lows[k];
    sums[0] += sums[k];
  }
  float high[kLanes], low[kLanes], sum[kLanes];
  std::memcpy(high, highs, sizeof high);
  std::memcpy(low, lows, sizeof low);
  std::memcpy(sum, sums, sizeof sum);
  return {std::ranges::max(high), std::ranges::min(low), std::reduce(sum, sum + kLanes)};
}

#ifdef __x86_64__
[[gnu::target("avx2")]] Totals totals_by_avx2(const float* values, size_t count) {
  return totals_by<8>(values, count);
}
#endif

Totals totals(const float* values, size_t count) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return totals_by_avx2(values, count);
#endif
  return totals_by<4>(values, count);
}

class Scan {
 public:
  void add(const float* values, size_t count) {
    size_t whole = count - count % kStride;
    if (Totals most = whole ? totals(values, whole) : Totals(); std::isfinite(most.squares)) {
      widen(most.highest, most.lowest);
      squares_ += most.squares;
    } else {
      whole = 0;  // What is not finite is rare, so these values may be read again, slowly.
    }
    for (float value : std::span(values + whole, count - whole)) {
      if (std::isfinite(value)) {
        widen(value, value);
        squares_ += double{value} * value;
      } else {
        (std::isnan(value) ? extent_.has_nan : extent_.has_infinity) = true;
      }
    }
  }

  Extent extent() {
    extent_.norm = std::sqrt(squares_);
    return extent_;
  }

 private:
  void widen(float high, float low) {
    extent_.highest = std::max(extent_.highest, high);
    extent_.lowest = std::min(extent_.lowest, low);
  }

  Extent extent_;
  double squares_ = 0;
};

float from_float16(uint16_t bits) {
  uint32_t size = (bits & 0x7fffu) << 13, sign = (bits & 0x8000u) << 16;
  uint32_t not_finite = size >= 0x0f800000u ? 0x7f800000u : 0;
  return std::bit_cast<float>(sign | not_finite | size) * 0x1p112f;
}

void as_floats(DType dtype, const std::byte* data, size_t count, auto take) {
  auto convert = [&]<class Number>(Number, auto to_float) {
    std::array<float, 1024> some;
    auto* numbers = reinterpret_cast<const Number*>(data);
    for (size_t done = 0; done < count; done += some.size()) {
      size_t size = std::min(some.size(), count - done);
      std::transform(numbers + done, numbers + done + size, some.begin(), to_float);
      take(some.data(), size);
    }
  };
  auto as = [&](auto kind) {
    convert(kind, [](auto number) { return static_cast<float>(number); });
  };
  auto from_bfloat16 = [](uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); };
  switch (dtype) {
      // clang-format off
    case DType::f32: return take(reinterpret_cast<const float*>(data), count);
    case DType::f16: return convert(uint16_t(), [](auto n) { return from_float16(n); });
    case DType::bf16: return convert(uint16_t(), from_bfloat16);
    case DType::f64: return as(double());
    case DType::i8: return as(int8_t());
    case DType::i16: return as(int16_t());
    case DType::i32: return as(int32_t());
    case DType::i64: return as(int64_t());
    case DType::boolean: case DType::u8: return as(uint8_t());
    case DType::u16: return as(uint16_t());
    case DType::u32: return as(uint32_t());
    case DType::u64: return as(uint64_t());
    default: return;
      // clang-format on
  }
}

// Gives `take` all of a row's values in order, some at a time.
void read_row(const TensorView& tensor, int axis, int64_t row, auto take) {
  size_t blocks = 1, elements = 1, rows = axis == kNoAxis ? 1 : tensor.shape[axis];
  for (int i = 0; i < tensor.shape.rank; ++i) {
    if (i != axis) (i < axis ? blocks : elements) *= tensor.shape[i];
  }
  for (size_t block = 0; elements && block < blocks; ++block) {
    size_t start = (block * rows + (axis == kNoAxis ? 0 : row)) * elements;
    as_floats(tensor.dtype, tensor.data + start * item_size(tensor.dtype), elements, take);
  }
}

constexpr size_t kMostPositions = 16384, kSmallRow = 256, kLongLine = 256;
// A row may agree by luck, as when an overflow happens to give the right label. So a limit more
// than doubles only after so many have.
constexpr int kRowsForALeap = 8;

// A row's value number `i` is at the position `i / stride % count`. A count of 0 is not watched.
struct Positions {
  size_t count = 0, stride = 1;
};

std::array<Positions, 3> positions_of(Shape shape, int axis) {
  if (axis != kNoAxis) shape[axis] = 1;
  size_t elements = shape.elements();
  if (shape.rank == 0 || elements == 0) return {};
  auto along = [&](int at) {
    size_t count = shape[at];
    size_t stride = std::reduce(shape.begin() + at + 1, shape.end(), 1ul, std::multiplies());
    return count > 1 && count <= kMostPositions ? Positions{count, stride} : Positions();
  };
  if (shape.rank < 3 && axis != 1) return {along(shape.rank - 1)};
  return {along(shape.rank - 1), along(axis == 1 ? 0 : 1), {elements <= kSmallRow ? elements : 0}};
}

// Cuts a row into runs, and gives `take` each with its first position. With a stride of 1 the
// positions go up along a run, and otherwise it has just the one.
void read_runs(const TensorView& tensor, int axis, int64_t row, Positions positions, auto take) {
  size_t done = 0, whole = positions.stride == 1 ? positions.count : positions.stride;
  read_row(tensor, axis, row, [&](const float* values, size_t count) {
    for (size_t end = done + count; done < end;) {
      size_t size = std::min(end - done, whole - done % whole);
      take(values, size, done / positions.stride % positions.count);
      values += size, done += size;
    }
  });
}

// It has no branch, so that it is vectorized. What is not finite is left to a row's extent.
[[gnu::always_inline]] inline bool each_is_within(const float* values, size_t count,
                                                  const float* above, const float* below) {
  int beyond = 0;
  for (size_t i = 0; i < count; ++i) {
    beyond |= ((values[i] > above[i]) & (values[i] < INFINITY)) |
              ((-values[i] > below[i]) & (-values[i] < INFINITY));
  }
  return !beyond;
}

#ifdef __x86_64__
[[gnu::target("avx2")]] bool are_within_by_avx2(const float* values, size_t count,
                                                const float* above, const float* below) {
  return each_is_within(values, count, above, below);
}
#endif

bool are_within(const float* values, size_t count, const float* above, const float* below) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return are_within_by_avx2(values, count, above, below);
#endif
  return each_is_within(values, count, above, below);
}

}  // namespace

Extent extent_of(const TensorView& tensor, int axis, int64_t row) {
  Scan scan;
  read_row(tensor, axis, row, [&](const float* values, size_t count) { scan.add(values, count); });
  return scan.extent();
}

Ranges::Place Ranges::place_of(size_t measure, float value) const {
  auto bits = std::bit_cast<uint32_t>(value < kSmallest ? 0.f : value);
  return {measure * kOctaves + (bits >> 23) % kOctaves,
          static_cast<uint8_t>(1 << (fine_ ? (bits >> 20) % 8 : 0))};
}

bool Ranges::trusts(std::span<const float> measures) const {
  if (octaves_.size() < measures.size() * kOctaves) return false;
  for (size_t i = 0; i < measures.size(); ++i) {
    auto [at, eighth] = place_of(i, measures[i]);
    if (octaves_[at].rows_owed > 0 || !(octaves_[at].eighths & eighth)) return false;
  }
  return true;
}

void Ranges::record_agreement(std::span<const float> measures) {
  octaves_.resize(std::max(octaves_.size(), measures.size() * kOctaves), {rows_to_trust_});
  for (size_t i = 0; i < measures.size(); ++i) {
    auto [at, eighth] = place_of(i, measures[i]);
    octaves_[at].rows_owed = std::max(octaves_[at].rows_owed - 1, 0);
    octaves_[at].eighths |= eighth;
  }
  has_agreed_ = true;
}

void Ranges::record_fault(std::span<const float> measures, bool is_explained) {
  octaves_.resize(std::max(octaves_.size(), measures.size() * kOctaves), {rows_to_trust_});
  enum Doubt { blameless, trusted, on_trial, unseen };
  std::vector<Doubt> doubts;
  for (size_t i = 0; i < measures.size(); ++i) {
    auto [at, eighth] = place_of(i, measures[i]);
    const Octave& octave = octaves_[at];
    // A zero is the lack of something, which sets a row apart only if all the others had it.
    doubts.push_back(has_agreed_ && !octave.eighths                       ? unseen
                     : measures[i] < kSmallest                            ? blameless
                     : octave.rows_owed > 0 || !(octave.eighths & eighth) ? on_trial
                                                                          : trusted);
  }
  Doubt most = std::max(std::ranges::max(doubts), is_explained ? on_trial : trusted);
  for (size_t i = 0; i < measures.size(); ++i) {
    int& owed = octaves_[place_of(i, measures[i]).octave].rows_owed;
    if (doubts[i] == most) owed = std::max(owed, rows_after_fault_);
  }
}

bool Peaks::covers(const TensorView& input, int axis, int64_t row) const noexcept {
  auto all = positions_of(input.shape, axis);
  for (size_t k = 0; k < all.size(); ++k) {
    Positions positions = all[k];
    if (positions.count == 0) continue;
    if (tables_[k].above.limits.size() < positions.count) return false;
    const float *above = tables_[k].above.limits.data(), *below = tables_[k].below.limits.data();
    // An image's three colours would make runs that are too short to be quick.
    std::array<float, kLongLine> long_above, long_below;
    size_t count = positions.count, elements = input.shape.elements();
    if (axis != kNoAxis) elements /= input.shape[axis];
    if (positions.stride == 1 && count <= kLongLine / 8 && elements > 4 * kLongLine) {
      for (positions.count = 0; positions.count + count <= kLongLine; positions.count += count) {
        std::copy_n(above, count, &long_above[positions.count]);
        std::copy_n(below, count, &long_below[positions.count]);
      }
      above = long_above.data(), below = long_below.data();
    }
    bool is_covered = true;
    read_runs(input, axis, row, positions, [&](const float* values, size_t size, size_t at) {
      if (positions.stride == 1) {
        is_covered &= are_within(values, size, above + at, below + at);
      } else {
        Scan scan;
        scan.add(values, size);
        Extent extent = scan.extent();
        is_covered &= extent.highest <= above[at] && -extent.lowest <= below[at];
      }
    });
    if (!is_covered) return false;
  }
  return true;
}

void Peaks::record(const TensorView& input, int axis, int64_t row, bool agreed) {
  auto all = positions_of(input.shape, axis);
  for (size_t k = 0; k < all.size(); ++k) {
    if (all[k].count == 0) continue;
    std::vector<float> above(all[k].count), below(all[k].count);
    read_runs(input, axis, row, all[k], [&](const float* values, size_t size, size_t at) {
      for (size_t i = 0; i < size; ++i, at += all[k].stride == 1) {
        if (!std::isfinite(values[i])) continue;
        above[at] = std::max(above[at], values[i]), below[at] = std::max(below[at], -values[i]);
      }
    });
    record(tables_[k].above, above, agreed);
    record(tables_[k].below, below, agreed);
  }
}

void Peaks::record(Side& side, std::span<const float> sizes, bool agreed) const {
  side.limits.resize(std::max(side.limits.size(), sizes.size()));
  side.evidence.resize(side.limits.size());
  // The more positions there are, the likelier it is that one sets a record by chance.
  float margin = std::clamp(1 + std::sqrt(float(sizes.size())) / 32, 1.125f, 2.f);
  for (size_t i = 0; i < sizes.size(); ++i) {
    float size = sizes[i], &limit = side.limits[i];
    Evidence& evidence = side.evidence[i];
    if (size <= limit) {
      if (agreed && 4 * size < evidence.fault) limit = std::max(limit, size * margin);
      continue;
    }
    if (!agreed) {
      evidence = {0, std::min(evidence.fault, size)};
      continue;
    }
    int needed = 4 * size >= evidence.fault ? rows_after_fault_
                 : size > 2 * limit         ? kRowsForALeap
                                            : 1;
    if (++evidence.agreed < needed) continue;
    limit = size * margin, evidence.agreed = 0;
    if (limit >= evidence.fault) evidence.fault = INFINITY;
  }
}

}  // namespace asyncnnfw
