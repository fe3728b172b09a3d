#include "engines/litert/api.h"

#include <utility>

#include "support/error.h"
#include "support/library.h"

namespace asyncnnfw::litert {

Dimensions::Dimensions(const Shape& shape) : rank(shape.rank) {
  for (int axis = 0; axis < shape.rank; ++axis) {
    if (!std::in_range<int32_t>(shape[axis])) {
      throw Error(ErrorKind::input, "the shape " + shape.text() + " is too large for LiteRT");
    }
    dims[axis] = shape[axis];
  }
}

TensorType::TensorType(DType dtype, const Shape& shape) : dimensions(shape) {
  using enum DType;
  constexpr TypeCode codes[] = {{f32, 1},  {i32, 2},  {u8, 3},   {i64, 4},  {boolean, 6},
                                {i16, 7},  {i8, 9},   {f16, 10}, {f64, 11}, {u64, 13},
                                {u32, 16}, {u16, 17}, {bf16, 19}};
  element = code_of(codes, dtype).value();
}

const Api& Api::get(const std::string& path) {
  static const Api api = [&] {
    Library library(path);
    Api bound;
#define X(Result, name, ...) library.bind(bound.name, "LiteRt" #name);
    ASYNCNNFW_LITERT_FUNCTIONS(X)
    if (library.find("LiteRtCompiledModelGetDelegationMetrics")) {
      ASYNCNNFW_LITERT_LATER_FUNCTIONS(X)
    }
#undef X
    return bound;
  }();
  return api;
}

void check(Status status, const char* what) {
  if (status == 0) return;
  throw Error(ErrorKind::model,
              std::string("LiteRT could not ") + what + " (status " + std::to_string(status) + ")");
}

}  // namespace asyncnnfw::litert
