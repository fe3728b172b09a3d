#include "worker/protocol.h"

namespace asyncnnfw::worker {
namespace {

// An error must fit the memory that every channel has, since it may be about a lack of memory.
constexpr size_t kLongestError = 16 << 10;

// In the place of an offset in the heap: the data follows, or the tensor has none.
constexpr size_t kFollows = -1, kNoData = -2;

// A tensor's data is aligned as a Buffer's is, so that engines can use it in place.
size_t padding_after(size_t position) { return -position % Buffer::kAlignment; }

}  // namespace

void Writer::put(Text text) {
  put(text.size());
  append(text.data(), text.size());
}

void Writer::put(const Settings& settings) {
  put(settings.size());
  for (const auto& [key, value] : settings) (*this)(key, value);
}

void Writer::put(const Shape& shape) {
  put(shape.rank);
  append(shape.begin(), shape.rank * sizeof(int64_t));
}

void Writer::put(const TensorView& tensor) {
  put(tensor.dtype);
  put(tensor.shape);
  if (tensor.dtype == DType::text) {
    for (Text text : tensor.texts()) put(text);
    return;
  }
  size_t offset = tensor.data ? channel_.heap.offset_of(tensor.data).value_or(kFollows) : kNoData;
  put(offset);
  if (offset != kFollows) return;
  size_ += padding_after(size_);
  append(tensor.data, tensor.bytes());
}

void Writer::put(const Error& error) {
  put(error.kind());
  size_t length = strnlen(error.what(), kLongestError);
  put(length);
  append(error.what(), length);
}

void Writer::append(const void* data, size_t bytes) {
  std::byte* message = channel_.reserve(size_ + bytes);
  if (bytes > 0) std::memcpy(message + size_, data, bytes);
  size_ += bytes;
}

Error Reader::error() {
  auto kind = next<ErrorKind>();
  return {kind, next<std::string>()};
}

void Reader::get(DType& dtype) {
  dtype = static_cast<DType>(next<int>());
  if (item_size(dtype) == 0) throw Garbled();
}

void Reader::get(std::string& text) {
  auto size = next<size_t>();
  const std::byte* data = take(size);
  text.assign(reinterpret_cast<const char*>(data), size);
}

void Reader::get(Settings& settings) {
  for (auto count = next<size_t>(); count > 0; --count) {
    auto key = next<std::string>();
    get(settings[key]);
  }
}

void Reader::get(Shape& shape) {
  get(shape.rank);
  if (shape.rank < 0 || shape.rank > kMaxRank) throw Garbled();
  for (int axis = 0; axis < shape.rank; ++axis) get(shape[axis]);
}

void Reader::get(TensorView& tensor) {
  get(tensor.dtype);
  get(tensor.shape);
  try {
    if (tensor.dtype == DType::text) return get_texts(tensor);
    if (auto offset = next<size_t>(); offset == kFollows) {
      take(padding_after(taken_));
      tensor.data = take(tensor.bytes());
    } else if (offset != kNoData && !(tensor.data = heap_.at(offset, tensor.bytes()))) {
      throw Garbled();
    }
  } catch (const Error&) {
    throw Garbled();
  }
}

// The elements are pointers, so they stay out of the memory that the other process can write to.
void Reader::get_texts(TensorView& tensor) {
  if (tensor.shape.elements() > message_.size()) throw Garbled();
  Tensor& own = texts_.emplace_back();
  tensor.data = own.allocate(DType::text, tensor.shape);
  for (Text& text : tensor.texts()) {
    auto size = next<size_t>();
    text = {reinterpret_cast<const char*>(take(size)), size};
  }
}

std::byte* Reader::take(size_t bytes) {
  if (bytes > message_.size() - taken_) throw Garbled();
  return message_.data() + std::exchange(taken_, taken_ + bytes);
}

}  // namespace asyncnnfw::worker
