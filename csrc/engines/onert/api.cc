#include "engines/onert/api.h"

#include <filesystem>
#include <iostream>
#include <mutex>
#include <sstream>
#include <utility>

namespace asyncnnfw::onert {
namespace {

// onert has two numbers for uint8, and its loaders choose the first.
using enum DType;
constexpr TypeCode kTypeCodes[] = {{f32, 0}, {i32, 1}, {u8, 2}, {boolean, 3},
                                   {u8, 4},  {i64, 5}, {i8, 6}, {i16, 7}};

thread_local std::string* sink = nullptr;

// It has no buffer of its own, so threads share no state through it.
class Divert : public std::streambuf {
  std::streamsize xsputn(const char* text, std::streamsize size) override {
    if (sink) {
      sink->append(text, size);
      return size;
    }
    return original_ ? original_->sputn(text, size) : size;
  }

  int_type overflow(int_type value) override {
    if (value == traits_type::eof()) return 0;
    char letter = traits_type::to_char_type(value);
    return xsputn(&letter, 1) == 1 ? value : traits_type::eof();
  }

  int sync() override { return sink || !original_ ? 0 : original_->pubsync(); }

  std::streambuf* original_ = std::cerr.rdbuf();
};

}  // namespace

Messages::Messages() : outer_(std::exchange(sink, &written_)) {}

Messages::~Messages() { sink = outer_; }

std::string Messages::text() const {
  std::string joined;
  std::istringstream lines(written_);
  for (std::string line; std::getline(lines, line);) {
    size_t colon = line.find(" : ");
    if (line.starts_with("Error during") && colon != line.npos) line.erase(0, colon + 3);
    if (!line.empty()) joined += (joined.empty() ? "" : "; ") + line;
  }
  return joined;
}

Info::Info(DType dtype, const Shape& shape)
    : type(code_of(kTypeCodes, dtype).value_or(-1)), rank(shape.rank) {
  if (type < 0) {
    throw Error(
        ErrorKind::model,
        "onert takes and gives only float32, int8, uint8, int16, int32, int64 and bool tensors");
  }
  // onert counts a tensor's elements in 32 bits.
  if (rank > kRankLimit || shape.elements() > INT32_MAX) {
    throw Error(ErrorKind::input, "onert cannot hold a tensor of shape " + shape.text());
  }
  std::ranges::copy(shape, dims);
}

DType Info::dtype() const {
  if (auto known = dtype_of(kTypeCodes, type)) return *known;
  throw Error(ErrorKind::model, "onert gave the unknown type " + std::to_string(type));
}

Shape Info::shape() const {
  if (rank > kRankLimit) {
    throw Error(ErrorKind::model, "onert cannot describe a tensor of rank " + std::to_string(rank));
  }
  return Shape(dims, rank);
}

Api::Api(const std::string& path) : library_(path) {
  int (*query)(Handle*, int, uint32_t*);
  library_.bind(query, "nnfw_query_info_u32");
  query(nullptr, 0, &version);
  uint32_t major = version >> 24, minor = version >> 8 & 0xffff;
  if (major != 1 || minor < 30 || minor > 31) {
    throw Error(ErrorKind::unsupported, path + " is onert " + std::to_string(major) + "." +
                                            std::to_string(minor) +
                                            ", whose ABI is untested; use 1.30 or 1.31");
  }
  library_.bind(create_session, "nnfw_create_session");
  library_.bind(close_session, "nnfw_close_session");
  // onert::util::setConfigKeyValues. 1.30 has no other way to set threads but the environment.
  library_.bind(set_process_config,
                "_ZN5onert4util18setConfigKeyValuesERKSt13unordered_mapINSt7__cxx1112basic_string"
                "IcSt11char_traitsIcESaIcEEES7_St4hashIS7_ESt8equal_toIS7_ESaISt4pairIKS7_S7_EEE");
  std::cerr.rdbuf(new Divert);
}

const Api& Api::open(const std::string& path) {
  static std::mutex mutex;
  static const Api* api = nullptr;
  std::lock_guard lock(mutex);
  if (!api) api = new Api(path);
  std::error_code ignored;
  if (path != api->library_.path() &&
      !std::filesystem::equivalent(path, api->library_.path(), ignored)) {
    throw Error(ErrorKind::unsupported, "cannot load " + path + " beside " + api->library_.path() +
                                            ": two builds of onert cannot share a process");
  }
  return *api;
}

}  // namespace asyncnnfw::onert
