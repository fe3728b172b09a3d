#include "support/tensor.h"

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

}  // namespace asyncnnfw
