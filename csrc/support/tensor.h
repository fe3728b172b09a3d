#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace asyncnnfw {

// clang-format off
enum class DType : int { boolean, i8, i16, i32, i64, u8, u16, u32, u64, f16, f32, f64, text, bf16,
                         count };
// clang-format on

// An element of DType::text. Its size is fixed, so rows of text are merged like rows of numbers.
// The characters are UTF-8, and belong to a Tensor: see Tensor::keep.
using Text = std::string_view;

struct DTypeFacts {
  const char* name;  // As NumPy spells it. Python's list of types is made from these.
  size_t size;
  bool is_integer;
};

constexpr DTypeFacts facts(DType dtype) {
  switch (dtype) {
      // clang-format off
    case DType::boolean: return {"bool", 1, false};
    case DType::i8: return {"int8", 1, true};
    case DType::i16: return {"int16", 2, true};
    case DType::i32: return {"int32", 4, true};
    case DType::i64: return {"int64", 8, true};
    case DType::u8: return {"uint8", 1, true};
    case DType::u16: return {"uint16", 2, true};
    case DType::u32: return {"uint32", 4, true};
    case DType::u64: return {"uint64", 8, true};
    case DType::f16: return {"float16", 2, false};
    case DType::f32: return {"float32", 4, false};
    case DType::f64: return {"float64", 8, false};
    case DType::text: return {"object", sizeof(Text), false};
    case DType::bf16: return {"bfloat16", 2, false};
    case DType::count: break;
      // clang-format on
  }
  return {};
}

constexpr size_t item_size(DType dtype) { return facts(dtype).size; }

// The number that an engine or a file format has for an element type.
struct TypeCode {
  DType dtype;
  int code;
};

constexpr std::optional<int> code_of(std::span<const TypeCode> codes, DType dtype) {
  auto found = std::ranges::find(codes, dtype, &TypeCode::dtype);
  return found == codes.end() ? std::nullopt : std::optional(found->code);
}

constexpr std::optional<DType> dtype_of(std::span<const TypeCode> codes, int64_t code) {
  auto found = std::ranges::find(codes, code, &TypeCode::code);
  return found == codes.end() ? std::nullopt : std::optional(found->dtype);
}

inline constexpr int kMaxRank = 8;
inline constexpr int64_t kDynamic = -1;
inline constexpr int kNoAxis = -1;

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
  // Whether a tensor that is declared with this shape may have `given`. A dynamic dimension takes
  // any size, and so does `free_axis`.
  bool admits(const Shape& given, int free_axis = kNoAxis) const {
    if (given.rank != rank) return false;
    for (int axis = 0; axis < rank; ++axis) {
      if (axis != free_axis && dims[axis] != kDynamic && dims[axis] != given[axis]) return false;
    }
    return true;
  }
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
  bool has_rank = true;  // If not, `shape` is empty and says nothing.
};

// Borrowed, contiguous, row-major memory.
struct TensorView {
  DType dtype = DType::f32;
  Shape shape;
  std::byte* data = nullptr;

  size_t bytes() const { return shape.elements() * item_size(dtype); }
  // Only for DType::text.
  std::span<Text> texts() const { return {reinterpret_cast<Text*>(data), shape.elements()}; }
};

// An element of a tensor that holds numbers.
double number_at(const TensorView& tensor, size_t i);

}  // namespace asyncnnfw
