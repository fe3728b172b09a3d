#include "engines/openvino/api.h"

#include <sstream>

namespace asyncnnfw::openvino {
namespace {

using enum DType;
constexpr TypeCode kTypeCodes[] = {{boolean, 1}, {f16, 3},  {f32, 4},  {f64, 5}, {i8, 7},
                                   {i16, 8},     {i32, 9},  {i64, 10}, {u8, 16}, {u16, 17},
                                   {u32, 18},    {u64, 19}, {bf16, 2}};

// Messages come with a trail of source lines, which helps no user.
std::string without_trail(const std::string& message) {
  std::istringstream lines(message);
  std::string result;
  for (std::string line; std::getline(lines, line);) {
    if (line.ends_with(':')) {
      line = line.substr(0, std::min(line.find("Exception from "), line.find("Check '")));
    }
    if (!line.empty()) result += (result.empty() || result.ends_with(' ') ? "" : " ") + line;
  }
  return result;
}

}  // namespace

int element_code(DType dtype) { return code_of(kTypeCodes, dtype).value(); }

std::optional<DType> dtype_of(int element_code) {
  return asyncnnfw::dtype_of(kTypeCodes, element_code);
}

Api::Api(const std::string& path) : library_(path) {
  check(make_core(&core), ErrorKind::unsupported);
}

const Api& Api::get(const std::string& path) {
  static const Api* api = new Api(path);
  return *api;
}

void Api::check(int status, ErrorKind kind) const {
  if (status == 0) return;
  // A refused parameter leaves the text of some earlier failure in place.
  auto message = status == kInvalidParameter ? "" : without_trail(take(last_error()));
  throw Error(kind, message.empty() ? status_text(status) : message);
}

std::string Api::take(const char* text) const {
  std::unique_ptr<const char, void (*)(const char*)> owner(text, free_text);
  return text ? text : "";
}

}  // namespace asyncnnfw::openvino
