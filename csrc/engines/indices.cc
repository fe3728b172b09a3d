#include "engines/indices.h"

#include <utility>

#include "support/error.h"

namespace asyncnnfw {
namespace {

template <class T>
void check_range(const TensorView& indices, int64_t first, int64_t limit, const std::string& name) {
  for (T index : std::span(reinterpret_cast<const T*>(indices.data), indices.shape.elements())) {
    // A Cast truncates floats.
    if (index > first - 1.0 && index < static_cast<double>(limit)) continue;
    throw Error(ErrorKind::input, "input '" + name + "' needs indices from " +
                                      std::to_string(first) + " to " + std::to_string(limit - 1) +
                                      ", got " + std::to_string(index));
  }
}

auto range_check_for(DType dtype) -> decltype(&check_range<int8_t>) {
  switch (dtype) {
      // clang-format off
    case DType::boolean: case DType::u8: return check_range<uint8_t>;
    case DType::u16: return check_range<uint16_t>;
    case DType::u32: return check_range<uint32_t>;
    case DType::u64: return check_range<uint64_t>;
    case DType::i8: return check_range<int8_t>;
    case DType::i16: return check_range<int16_t>;
    case DType::i32: return check_range<int32_t>;
    case DType::i64: return check_range<int64_t>;
    case DType::f32: return check_range<float>;
    case DType::f64: return check_range<double>;
    default: return nullptr;  // C++20 has no float16.
      // clang-format on
  }
}

template <class Int>
void check_fits(const TensorSpec& spec, const TensorView& input, const char* engine) {
  for (Int value : std::span(reinterpret_cast<const Int*>(input.data), input.shape.elements())) {
    if (std::in_range<int32_t>(value)) continue;
    throw Error(ErrorKind::input, "input '" + spec.name + "' holds " + std::to_string(value) +
                                      ", but " + engine +
                                      " computes integers in 32 signed bits; use another engine");
  }
}

}  // namespace

void check_fits_int32(const TensorSpec& spec, const TensorView& input, const char* engine) {
  if (input.dtype == DType::i64) check_fits<int64_t>(spec, input, engine);
  if (input.dtype == DType::u64) check_fits<uint64_t>(spec, input, engine);
  if (input.dtype == DType::u32) check_fits<uint32_t>(spec, input, engine);
}

void check_indices(const tflite::Graph& graph, std::span<const TensorView> inputs, bool from_end) {
  for (const tflite::IndexInput& use : graph.index_inputs) {
    const TensorView& indices = inputs[use.input];
    int64_t limit = use.table_input < 0 ? use.limit : inputs[use.table_input].shape[use.axis];
    if (auto check = range_check_for(indices.dtype)) {
      check(indices, from_end ? -limit : 0, limit, graph.inputs[use.input].name);
    }
  }
}

}  // namespace asyncnnfw
