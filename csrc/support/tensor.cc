#include "support/tensor.h"

#include <bit>
#include <cmath>

#include "support/error.h"

namespace asyncnnfw {

int Shape::checked_rank(size_t rank) {
  if (rank > kMaxRank) {
    throw Error(ErrorKind::unsupported, "a tensor has rank " + std::to_string(rank) + "; at most " +
                                            std::to_string(kMaxRank) + " is supported");
  }
  return static_cast<int>(rank);
}

size_t Shape::elements() const {
  constexpr size_t limit = size_t{1} << 56;  // Leaves room to multiply by an item size.
  size_t count = 1;
  for (int64_t dim : *this) {
    if (dim < 0 || __builtin_mul_overflow(count, static_cast<size_t>(dim), &count) ||
        count > limit) {
      throw Error(ErrorKind::inference, "no memory can hold a tensor of shape " + text());
    }
  }
  return count;
}

std::string Shape::text() const {
  std::string out = "(";
  for (int axis = 0; axis < rank; ++axis) {
    if (axis > 0) out += ", ";
    out += dims[axis] == kDynamic ? "n" : std::to_string(dims[axis]);
  }
  return out + (rank == 1 ? ",)" : ")");
}

static double from_half(uint16_t bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  double size = exponent == 31 ? INFINITY
                : exponent     ? std::ldexp(1024 + fraction, exponent - 25)
                               : std::ldexp(fraction, -24);
  return bits >> 15 ? -size : size;
}

double number_at(const TensorView& tensor, size_t i) {
  auto as = [&]<class T>(T) { return reinterpret_cast<const T*>(tensor.data)[i]; };
  switch (tensor.dtype) {
      // clang-format off
    case DType::i8: return as(int8_t());
    case DType::i16: return as(int16_t());
    case DType::i32: return as(int32_t());
    case DType::i64: return as(int64_t());
    case DType::u16: return as(uint16_t());
    case DType::u32: return as(uint32_t());
    case DType::u64: return as(uint64_t());
    case DType::f16: return from_half(as(uint16_t()));
    case DType::bf16: return std::bit_cast<float>(uint32_t{as(uint16_t())} << 16);
    case DType::f32: return as(float());
    case DType::f64: return as(double());
    default: return as(uint8_t());
      // clang-format on
  }
}

}  // namespace asyncnnfw
