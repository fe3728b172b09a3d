#include "formats/onnx.h"

#include <map>
#include <string_view>

#include "formats/flatbuffer.h"

namespace asyncnnfw::onnx {
namespace {

using flatbuffer::damaged;

// Field numbers of onnx.proto.
namespace model {
enum { graph = 7 };
}
namespace graph {
enum { node = 1, initializer = 5, input = 11, output = 12 };
}
namespace node {
enum { input = 1, output = 2, op_type = 4, attribute = 5 };
}
namespace attribute {
enum { integer = 3, tensor = 5, graph = 6 };
}
namespace tensor {
enum { dims = 1, data_type = 2, name = 8, external_data = 13, data_location = 14 };
}
namespace entry {
enum { key = 1, value = 2 };
}
namespace value {
enum { name = 1, type = 2 };
}
namespace type {
enum { tensor = 1, element = 1, shape = 2, dim = 1, dim_value = 1, dim_param = 2 };
}

constexpr int kMaxNesting = 32;

// The bytes of one protocol buffer message.
class Message {
 public:
  explicit Message(std::string_view bytes = {}) : bytes_(bytes) {}
  std::string_view text() const { return bytes_; }

  std::vector<Message> children(int field) const {
    std::vector<Message> found;
    scan(field, [](uint64_t) {}, [&](std::string_view bytes) { found.emplace_back(bytes); });
    return found;
  }

  Message child(int field) const {
    auto found = children(field);
    return found.empty() ? Message() : found.back();
  }

  std::vector<int64_t> numbers(int field) const {
    std::vector<int64_t> found;
    auto add = [&](uint64_t number) { found.push_back(number); };
    scan(field, add, [&](std::string_view packed) {
      while (!packed.empty()) add(varint(packed));
    });
    return found;
  }

  int64_t number(int field, int64_t absent = 0) const {
    auto found = numbers(field);
    return found.empty() ? absent : found.back();
  }

 private:
  static std::string_view take(std::string_view& rest, uint64_t size) {
    if (size > rest.size()) damaged("a field runs past the end of its message");
    auto taken = rest.substr(0, size);
    rest.remove_prefix(size);
    return taken;
  }

  static uint64_t varint(std::string_view& rest) {
    uint64_t number = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      uint64_t byte = static_cast<uint8_t>(take(rest, 1)[0]);
      number |= (byte & 0x7f) << shift;
      if (byte < 0x80) return number;
    }
    damaged("a number has no end");
  }

  void scan(uint64_t field, auto on_number, auto on_bytes) const {
    for (auto rest = bytes_; !rest.empty();) {
      uint64_t key = varint(rest), wire = key & 7;
      bool wanted = key >> 3 == field;
      if (wire == 0) {
        if (uint64_t number = varint(rest); wanted) on_number(number);
      } else if (wire == 2) {
        if (auto bytes = take(rest, varint(rest)); wanted) on_bytes(bytes);
      } else if (wire == 1 || wire == 5) {
        take(rest, wire == 1 ? 8 : 4);
      } else {
        damaged("a field has an unknown encoding");
      }
    }
  }

  std::string_view bytes_;
};

Value describe_value(Message info, const std::string& role) {
  Value result{std::string(info.child(value::name).text())};
  Message declared = info.child(value::type).child(type::tensor);
  int64_t element = declared.number(type::element);
  auto known = dtype_of(kTypeCodes, element);
  if (!known) {
    std::string kind = element == 0   ? "is a sequence, a map or untyped"
                       : element == 8 ? "holds strings"
                                      : "has ONNX element type " + std::to_string(element);
    throw Error(ErrorKind::unsupported, role + " '" + result.name + "' " + kind +
                                            ", but only numeric tensors are supported; "
                                            "export the model without that step");
  }
  result.dtype = *known;
  for (Message shape : declared.children(type::shape)) {
    std::vector<int64_t> dims;
    result.symbols.clear();
    for (Message dim : shape.children(type::dim)) {
      dims.push_back(std::max(dim.number(type::dim_value, kDynamic), kDynamic));
      result.symbols.emplace_back(dim.child(type::dim_param).text());
    }
    result.shape = Shape(dims.data(), dims.size());
  }
  return result;
}

void survey_weights(Message body, Graph& result, int depth = 0) {
  if (depth > kMaxNesting) damaged("its graphs are nested too deeply");
  auto note = [&](Message stored) {
    // float32, int32, int64, bool, float16, float64 and bfloat16.
    constexpr std::array kPlainTypes = {1, 6, 7, 9, 10, 11, 16};
    result.quantized |= std::ranges::count(kPlainTypes, stored.number(tensor::data_type)) == 0;
    if (stored.number(tensor::data_location) != 1) return;
    for (Message detail : stored.children(tensor::external_data)) {
      if (detail.child(entry::key).text() != "location") continue;
      result.weight_files.emplace(detail.child(entry::value).text());
    }
  };
  std::ranges::for_each(body.children(graph::initializer), note);
  for (Message step : body.children(graph::node)) {
    auto kind = step.child(node::op_type).text();
    result.quantized |= kind.ends_with("QuantizeLinear");
    result.quantizes_dynamically |= kind.starts_with("DynamicQuantize");
    for (Message setting : step.children(node::attribute)) {
      std::ranges::for_each(setting.children(attribute::tensor), note);
      survey_weights(setting.child(attribute::graph), result, depth + 1);
    }
  }
}

using Weights = std::map<std::string_view, Message>;

std::vector<tflite::IndexInput> find_index_inputs(Message body, const std::vector<Value>& values,
                                                  const Weights& weights) {
  std::map<std::string_view, int> inputs;
  for (int position = 0; const Value& input : values) inputs[input.name] = position++;
  auto sources = inputs;  // For each tensor that holds just an input's values, that input.
  std::vector<tflite::IndexInput> found;
  for (Message step : body.children(graph::node)) {
    auto kind = step.child(node::op_type).text();
    auto operands = step.children(node::input);
    if (operands.empty()) continue;
    auto first = operands[0].text(), last = operands.back().text();
    if (kind == "Reshape" || kind == "Squeeze" || kind == "Unsqueeze" || kind == "Identity") {
      if (sources.contains(first)) sources[step.child(node::output).text()] = sources[first];
    } else if (kind == "Gather" && sources.contains(last)) {
      int table = inputs.contains(first) ? inputs[first] : -1;
      std::vector<int64_t> dims;
      if (weights.contains(first)) dims = weights.at(first).numbers(tensor::dims);
      if (table >= 0 && values[table].shape) dims.resize(values[table].shape->rank);
      int64_t axis = step.child(node::attribute).number(attribute::integer);
      if (axis < 0) axis += std::ssize(dims);
      if (axis < 0 || axis >= std::ssize(dims)) continue;
      found.push_back({sources[last], dims[axis], table, static_cast<int>(axis)});
    }
  }
  return found;
}

}  // namespace

Graph describe(std::span<const std::byte> file) {
  Message root({reinterpret_cast<const char*>(file.data()), file.size()});
  Message body = root.child(model::graph);
  Weights weights;
  for (Message stored : body.children(graph::initializer)) {
    weights[stored.child(tensor::name).text()] = stored;
  }
  Graph result;
  for (Message input : body.children(graph::input)) {
    if (weights.contains(input.child(value::name).text())) continue;
    result.inputs.push_back(describe_value(input, "input"));
  }
  for (Message output : body.children(graph::output)) {
    result.outputs.push_back(describe_value(output, "output"));
  }
  if (result.outputs.empty()) damaged("it holds no graph with outputs");
  result.index_inputs = find_index_inputs(body, result.inputs, weights);
  survey_weights(body, result);
  return result;
}

}  // namespace asyncnnfw::onnx
