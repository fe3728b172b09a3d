#include "engines/litert/api.h"

#include <utility>

#include "support/error.h"
#include "support/library.h"

namespace asyncnnfw::litert {

Layout::Layout(const Shape& shape) : rank(shape.rank) {
  for (int axis = 0; axis < shape.rank; ++axis) {
    if (!std::in_range<int32_t>(shape[axis])) {
      throw Error(ErrorKind::input, "the shape " + shape.text() + " is too large for LiteRT");
    }
    dims[axis] = shape[axis];
  }
}

TensorType::TensorType(DType dtype, const Shape& shape) : layout(shape) {
  // In the order of DType.
  constexpr int32_t elements[] = {6, 9, 7, 2, 4, 3, 17, 16, 13, 10, 1, 11};
  element = elements[static_cast<int>(dtype)];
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
