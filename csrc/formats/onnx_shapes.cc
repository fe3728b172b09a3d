#include "formats/onnx_shapes.h"

#include "formats/protobuf.h"

namespace asyncnnfw::onnx {
namespace {

using protobuf::Field;
using protobuf::Message;

// Field numbers of onnx.proto.
enum { kIrVersion = 1, kGraph = 7 };
enum { kNode = 1, kInput = 11 };
enum { kOpType = 4 };
enum { kName = 1, kType = 2, kTensor = 1, kElement = 1, kShape = 2, kDim = 1, kDimValue = 1 };

constexpr int kFirstWithDefaults = 4;  // Before this version, every weight is listed as an input.

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string number(int field, uint64_t value) { return varint(field << 3) + varint(value); }

std::string header(int field, size_t size) {
  return varint(field << 3 | protobuf::kDelimited) + varint(size);
}

std::string child(int field, const std::string& bytes) {
  return header(field, bytes.size()) + bytes;
}

std::string input_with(Message old, const TensorSpec& spec) {
  std::string dims;
  for (int64_t size : spec.shape) dims += child(kDim, number(kDimValue, size));
  std::string element = number(kElement, old.child(kType).child(kTensor).number(kElement));
  return child(kName, spec.name) + child(kType, child(kTensor, element + child(kShape, dims)));
}

Message root_of(std::span<const std::byte> file) {
  return Message({reinterpret_cast<const char*>(file.data()), file.size()});
}

}  // namespace

std::string with_inputs(std::span<const std::byte> file, std::span<const TensorSpec> inputs) {
  Message root = root_of(file);
  bool has_defaults = root.number(kIrVersion) >= kFirstWithDefaults;
  std::string copy;
  root.scan([&](const Field& outer) {
    if (outer.number != kGraph) return void(copy += outer.whole);
    size_t start = copy.size();
    Message(outer.bytes).scan([&](const Field& field) {
      if (field.number != kInput) return void(copy += field.whole);
      Message input(field.bytes);
      auto spec = std::ranges::find(inputs, input.child(kName).text(), &TensorSpec::name);
      if (spec != inputs.end()) {
        copy += child(kInput, input_with(input, *spec));
      } else if (!has_defaults) {
        copy += field.whole;
      }
    });
    copy.insert(start, header(kGraph, copy.size() - start));
  });
  return copy;
}

bool is_compiled(std::span<const std::byte> file) {
  return std::ranges::any_of(root_of(file).child(kGraph).children(kNode), [](Message node) {
    return node.child(kOpType).text() == "EPContext";
  });
}

}  // namespace asyncnnfw::onnx
