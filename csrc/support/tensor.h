#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

namespace asyncnnfw {

// The order is that of `DTYPES` in asyncnnfw/_dtypes.py.
enum class DType : int { boolean, i8, i16, i32, i64, u8, u16, u32, u64, f16, f32, f64 };

constexpr size_t item_size(DType dtype) {
  constexpr size_t sizes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8};
  return sizes[static_cast<int>(dtype)];
}

inline constexpr int kMaxRank = 8;
inline constexpr int64_t kDynamic = -1;

struct Shape {
  int rank = 0;
  std::array<int64_t, kMaxRank> dims{};

  Shape() = default;
  Shape(std::initializer_list<int64_t> values) : Shape(values.begin(), values.size()) {}
  template <class Int>
  Shape(const Int* values, size_t count) : rank(checked_rank(count)) {
    std::copy_n(values, count, dims.begin());
  }

  int64_t& operator[](int axis) { return dims[axis]; }
  int64_t operator[](int axis) const { return dims[axis]; }
  const int64_t* begin() const { return dims.data(); }
  const int64_t* end() const { return dims.data() + rank; }
  bool operator==(const Shape& other) const { return std::ranges::equal(*this, other); }

  bool is_static() const { return std::find(begin(), end(), kDynamic) == end(); }
  // Throws for a dynamic dimension, or a product that no memory could hold.
  size_t elements() const;
  std::string text() const;

 private:
  static int checked_rank(size_t rank);
};

// A model's input or output, as its file declares it.
struct TensorSpec {
  std::string name;
  std::string alias;  // Another name that it answers to, or empty.
  DType dtype = DType::f32;
  Shape shape;
  double scale = 0;  // 0 unless quantized per tensor.
  int64_t zero_point = 0;
};

// Borrowed, contiguous, row-major memory.
struct TensorView {
  DType dtype = DType::f32;
  Shape shape;
  std::byte* data = nullptr;

  size_t bytes() const { return shape.elements() * item_size(dtype); }
};

}  // namespace asyncnnfw
