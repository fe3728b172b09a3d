#include "formats/onnx.h"

#include "formats/protobuf.h"

namespace asyncnnfw::onnx {
namespace {

using flatbuffer::damaged;
using protobuf::Field;
using protobuf::Message;

// Field numbers of onnx.proto.
// clang-format off
namespace model { enum { ir_version = 1, graph = 7, function = 25 }; }
namespace graph { enum { node = 1, initializer = 5, input = 11, output = 12 }; }
namespace node { enum { op_type = 4, attribute = 5 }; }
namespace attribute { enum { name = 1, integer = 3, text = 4, tensor = 5, graph = 6 }; }
namespace tensor { enum { data_type = 2, name = 8, external_data = 13, data_location = 14 }; }
namespace entry { enum { key = 1, value = 2 }; }
namespace value { enum { name = 1, type = 2 }; }
namespace type { enum { tensor = 1, element = 1, shape = 2, dim = 1, dim_value = 1 }; }
// clang-format on

constexpr int kMaxNesting = 32;
constexpr int kDeepest = 100;          // Protocol buffers themselves allow no more nesting.
constexpr int kFirstWithDefaults = 4;  // Before this version, every weight is listed as an input.

Message root_of(std::span<const std::byte> file) {
  return Message({reinterpret_cast<const char*>(file.data()), file.size()});
}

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
    for (Message dim : shape.children(type::dim)) {
      dims.push_back(std::max(dim.number(type::dim_value, kDynamic), kDynamic));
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
    int64_t element = stored.number(tensor::data_type);
    result.quantized |= std::ranges::count(kPlainTypes, element) == 0;
    result.halved |= element == 10 || element == 16;
  };
  std::ranges::for_each(body.children(graph::initializer), note);
  for (Message step : body.children(graph::node)) {
    auto kind = step.child(node::op_type).text();
    result.branches |= kind == "If";
    result.quantized |= kind.ends_with("QuantizeLinear");
    for (Message setting : step.children(node::attribute)) {
      std::ranges::for_each(setting.children(attribute::tensor), note);
      survey_weights(setting.child(attribute::graph), result, depth + 1);
    }
  }
}

enum class Kind { model, function, graph, node, attribute, sparse, tensor };

// The fields of onnx.proto that lead to a tensor.
struct Link {
  Kind from;
  uint64_t field;
  Kind to;
};
constexpr Link kLinks[] = {
    {Kind::model, 7, Kind::graph},       {Kind::model, 25, Kind::function},
    {Kind::function, 7, Kind::node},     {Kind::function, 11, Kind::attribute},
    {Kind::graph, 1, Kind::node},        {Kind::graph, 5, Kind::tensor},
    {Kind::graph, 15, Kind::sparse},     {Kind::node, 5, Kind::attribute},
    {Kind::attribute, 5, Kind::tensor},  {Kind::attribute, 10, Kind::tensor},
    {Kind::attribute, 6, Kind::graph},   {Kind::attribute, 11, Kind::graph},
    {Kind::attribute, 22, Kind::sparse}, {Kind::attribute, 23, Kind::sparse},
    {Kind::sparse, 1, Kind::tensor},     {Kind::sparse, 2, Kind::tensor}};

bool is_compiled_graph(Message step) { return step.child(node::op_type).text() == "EPContext"; }

void find_files(Message message, Kind kind, int depth, std::set<std::string>& found) {
  if (depth > kDeepest) damaged("its graphs are nested too deeply");
  if (kind == Kind::tensor && message.number(tensor::data_location) == 1) {
    for (Message detail : message.children(tensor::external_data)) {
      if (detail.child(entry::key).text() != "location") continue;
      found.emplace(detail.child(entry::value).text());
    }
  }
  // A graph that was compiled for an NPU may be kept in a file of its own.
  if (kind == Kind::node && is_compiled_graph(message)) {
    bool embedded = true;
    std::string_view context;
    for (Message setting : message.children(node::attribute)) {
      std::string_view name = setting.child(attribute::name).text();
      if (name == "embed_mode") embedded = setting.number(attribute::integer) != 0;
      if (name == "ep_cache_context") context = setting.child(attribute::text).text();
    }
    if (!embedded && !context.empty()) found.emplace(context);
  }
  message.scan([&](const Field& field) {
    for (auto [from, number, to] : kLinks) {
      if (from != kind || number != field.number || field.wire != protobuf::kDelimited) continue;
      find_files(Message(field.bytes), to, depth + 1, found);
    }
  });
}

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
  for (int64_t size : spec.shape) dims += child(type::dim, number(type::dim_value, size));
  int64_t element = old.child(value::type).child(type::tensor).number(type::element);
  std::string declared = number(type::element, element) + child(type::shape, dims);
  return child(value::name, spec.name) + child(value::type, child(type::tensor, declared));
}

}  // namespace

Graph describe(std::span<const std::byte> file) {
  Message root = root_of(file);
  Message body = root.child(model::graph);
  std::set<std::string_view> weights;
  for (Message stored : body.children(graph::initializer)) {
    weights.insert(stored.child(tensor::name).text());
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
  survey_weights(body, result);
  result.branches |= !root.children(model::function).empty();  // They are not looked into.
  return result;
}

std::set<std::string> weight_files(std::span<const std::byte> file) {
  std::set<std::string> found;
  find_files(root_of(file), Kind::model, 0, found);
  return found;
}

std::string with_inputs(std::span<const std::byte> file, std::span<const TensorSpec> inputs) {
  Message root = root_of(file);
  bool has_defaults = root.number(model::ir_version) >= kFirstWithDefaults;
  std::string copy;
  root.scan([&](const Field& outer) {
    if (outer.number != model::graph) return void(copy += outer.whole);
    size_t start = copy.size();
    Message(outer.bytes).scan([&](const Field& field) {
      if (field.number != graph::input) return void(copy += field.whole);
      Message input(field.bytes);
      auto spec = std::ranges::find(inputs, input.child(value::name).text(), &TensorSpec::name);
      if (spec != inputs.end()) {
        copy += child(graph::input, input_with(input, *spec));
      } else if (!has_defaults) {
        copy += field.whole;
      }
    });
    copy.insert(start, header(model::graph, copy.size() - start));
  });
  return copy;
}

bool is_compiled(std::span<const std::byte> file) {
  return std::ranges::any_of(root_of(file).child(model::graph).children(graph::node),
                             is_compiled_graph);
}

}  // namespace asyncnnfw::onnx
