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

  template <class Number>
  void add(const std::byte* data, size_t count, auto to_float) {
    std::array<float, 1024> some;
    auto* numbers = reinterpret_cast<const Number*>(data);
    for (size_t done = 0; done < count; done += some.size()) {
      size_t size = std::min(some.size(), count - done);
      std::transform(numbers + done, numbers + done + size, some.begin(), to_float);
      add(some.data(), size);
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

void add_values(Scan& scan, DType dtype, const std::byte* data, size_t count) {
  auto as = [&]<class Number>(Number) {
    scan.add<Number>(data, count, [](Number number) { return static_cast<float>(number); });
  };
  auto from_bfloat16 = [](uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); };
  switch (dtype) {
      // clang-format off
    case DType::f32: return scan.add(reinterpret_cast<const float*>(data), count);
    case DType::f16: return scan.add<uint16_t>(data, count, [](auto n) { return from_float16(n); });
    case DType::bf16: return scan.add<uint16_t>(data, count, from_bfloat16);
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

}  // namespace

Extent extent_of(const TensorView& tensor, int axis, int64_t row) {
  size_t blocks = 1, elements = 1, rows = axis == kNoAxis ? 1 : tensor.shape[axis];
  for (int i = 0; i < tensor.shape.rank; ++i) {
    if (i != axis) (i < axis ? blocks : elements) *= tensor.shape[i];
  }
  Scan scan;
  for (size_t block = 0; elements && block < blocks; ++block) {
    size_t start = (block * rows + (axis == kNoAxis ? 0 : row)) * elements;
    add_values(scan, tensor.dtype, tensor.data + start * item_size(tensor.dtype), elements);
  }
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

void Ranges::record(std::span<const float> measures, bool agreed) {
  octaves_.resize(std::max(octaves_.size(), measures.size() * kOctaves), {rows_to_trust_});
  for (size_t i = 0; i < measures.size(); ++i) {
    auto [at, eighth] = place_of(i, measures[i]);
    Octave& octave = octaves_[at];
    octave.rows_owed = std::max(octave.rows_owed - agreed, agreed ? 0 : rows_after_fault_);
    if (agreed) octave.eighths |= eighth;
  }
}

}  // namespace asyncnnfw
