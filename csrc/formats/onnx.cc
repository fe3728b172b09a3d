#include "formats/onnx.h"

#include <string_view>

#include "formats/protobuf.h"

namespace asyncnnfw::onnx {
namespace {

using flatbuffer::damaged;
using protobuf::Message;

// Field numbers of onnx.proto.
namespace model {
enum { graph = 7, function = 25 };
}
namespace graph {
enum { node = 1, initializer = 5, input = 11, output = 12 };
}
namespace node {
enum { op_type = 4, attribute = 5 };
}
namespace attribute {
enum { tensor = 5, graph = 6 };
}
namespace tensor {
enum { data_type = 2, name = 8, external_data = 13, data_location = 14 };
}
namespace entry {
enum { key = 1, value = 2 };
}
namespace value {
enum { name = 1, type = 2 };
}
namespace type {
enum { tensor = 1, element = 1, shape = 2, dim = 1, dim_value = 1 };
}

constexpr int kMaxNesting = 32;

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
    result.quantized |= std::ranges::count(kPlainTypes, stored.number(tensor::data_type)) == 0;
    result.halved |=
        stored.number(tensor::data_type) == 10 || stored.number(tensor::data_type) == 16;
    if (stored.number(tensor::data_location) != 1) return;
    for (Message detail : stored.children(tensor::external_data)) {
      if (detail.child(entry::key).text() != "location") continue;
      result.weight_files.emplace(detail.child(entry::value).text());
    }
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

}  // namespace

Graph describe(std::span<const std::byte> file) {
  Message root({reinterpret_cast<const char*>(file.data()), file.size()});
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

}  // namespace asyncnnfw::onnx
