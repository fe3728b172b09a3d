#include "formats/tflite.h"

#include <cmath>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "formats/tflite_schema.h"

namespace asyncnnfw::tflite {
namespace {

using flatbuffer::damaged;
using flatbuffer::File;
using flatbuffer::Table;
using flatbuffer::Vector;
using std::to_string;

std::optional<DType> dtype_of(Table tensor) {
  using enum DType;
  static constexpr TypeCode codes[] = {{f32, 0},     {f16, 1},  {i32, 2},  {u8, 3},   {i64, 4},
                                       {boolean, 6}, {i16, 7},  {i8, 9},   {f64, 10}, {u64, 12},
                                       {u32, 15},    {u16, 16}, {bf16, 18}};
  return asyncnnfw::dtype_of(codes, tensor.number<uint8_t>(tensor::type));
}

std::string type_name(Table tensor) {
  switch (int type = tensor.number<int8_t>(tensor::type)) {
      // clang-format off
    case 5: return "string";
    case 8: return "complex64";
    case 11: return "complex128";
    case 13: return "resource";
    case 14: return "variant";
    case 17: return "int4";
    default: return "number " + to_string(type);
      // clang-format on
  }
}

template <class T>
void check_index(const Vector<T>& list, int64_t index, const char* what) {
  if (!list.has(index)) {
    damaged("it refers to " + std::string(what) + " " + to_string(index) + ", but has " +
            to_string(list.size()));
  }
}

[[noreturn]] void refuse_hidden_state(const std::string& where) {
  throw Error(ErrorKind::model,
              "the model keeps state between runs in " + where +
                  " that cannot be given to each caller; export the state as inputs and outputs, "
                  "and carry it with open_session(..., state={output: input})");
}

Table root_of(File& file) {
  if (file.size() < 8) damaged("it has only " + to_string(file.size()) + " bytes");
  return Table(file, file.follow(0));
}

class Reader {
 public:
  explicit Reader(std::span<const std::byte> bytes)
      : file_(bytes),
        root_(root_of(file_)),
        codes_(root_.vector<Table>(model::codes)),
        subgraphs_(root_.vector<Table>(model::subgraphs)),
        buffers_(root_.vector<Table>(model::buffers)) {}

  Graph describe(const std::string& wanted, bool runs_variables) {
    check_structure();
    Table signature = choose_signature(wanted);
    graph_.subgraph = signature.number<int32_t>(signature::subgraph);
    survey_operators();
    Table chosen = subgraphs_[graph_.subgraph];
    if (!runs_variables && !graph_.variable_inputs.empty()) {
      throw Error(ErrorKind::model,
                  "the model keeps state in variable tensors, which only a session on LiteRT's CPU "
                  "runs; elsewhere, export it as inputs and outputs, and use state=");
    }
    graph_.inputs = specs(chosen, subgraph::inputs, signature.vector<Table>(signature::inputs));
    graph_.outputs = specs(chosen, subgraph::outputs, signature.vector<Table>(signature::outputs));
    if (graph_.outputs.empty()) throw Error(ErrorKind::model, "the model has no outputs");
    find_index_inputs(chosen);
    return std::move(graph_);
  }

 private:
  // Files over 2 GiB keep their weights after the flatbuffer. An offset of 1 is a placeholder.
  uint64_t stored_bytes(Table stored) {
    auto offset = stored.number<uint64_t>(buffer::offset);
    if (offset <= 1) return stored.vector<uint8_t>(buffer::data).size();
    auto size = stored.number<uint64_t>(buffer::size);
    file_.at(offset, size);
    graph_.has_appended_weights = true;
    return size;
  }

  void check_structure() {
    if (subgraphs_.size() == 0) damaged("it holds no graph");
    for (Table stored : buffers_) stored_bytes(stored);
    for (Table entry : root_.vector<Table>(model::metadata)) {
      entry.vector<char>(metadata::name);
      check_index(buffers_, entry.number<uint32_t>(metadata::buffer), "buffer");
    }
    for (Table entry : codes_) {
      if (entry.number<int8_t>(code::small_builtin) == kCustom) {
        graph_.custom_operators.push_back(entry.string(code::custom));
      }
    }
    for (Table graph : subgraphs_) {
      auto tensors = graph.vector<Table>(subgraph::tensors);
      for (Table tensor : tensors) check_tensor(tensor);
      for (int field : {subgraph::inputs, subgraph::outputs}) {
        for (int32_t index : graph.vector<int32_t>(field)) check_index(tensors, index, "tensor");
      }
      for (Table operation : graph.vector<Table>(subgraph::operators)) {
        check_index(codes_, operation.number<uint32_t>(op::code), "operator code");
        Table entry = codes_[operation.number<uint32_t>(op::code)];
        graph_.lacks_old_codes |=
            entry.number<int8_t>(code::small_builtin) == 0 && builtin_of(codes_, operation) != 0;
        operation.table(op::options);
        operation.vector<uint8_t>(op::custom_options);
        for (int field : {op::inputs, op::outputs}) {
          for (int32_t index : operation.vector<int32_t>(field)) {
            if (index != -1) check_index(tensors, index, "tensor");  // -1 is an omitted operand.
          }
        }
      }
    }
  }

  void check_tensor(Table tensor) {
    auto fault = [&](const std::string& what) {
      damaged("tensor '" + tensor.string(tensor::name) + "' " + what);
    };
    tensor.vector<char>(tensor::name);
    tensor.vector<int32_t>(tensor::shape_signature);
    auto scales = tensor.table(tensor::quantization).vector<float>(quantization::scale);
    graph_.quantized |= scales.size() > 0;
    tensor.table(tensor::quantization).vector<int64_t>(quantization::zero_point);

    auto shape = tensor.vector<int32_t>(tensor::shape);
    marks_ranks_ |= tensor.number<uint8_t>(tensor::has_rank);
    graph_.max_rank = std::max<size_t>(graph_.max_rank, shape.size());
    double elements = 1;
    for (int32_t dim : shape) {
      if (dim < kDynamic) fault("has a dimension of " + to_string(dim));
      elements *= std::abs(dim);
    }
    if (elements > 0x1p48) fault("has more elements than any memory holds");

    auto index = tensor.number<uint32_t>(tensor::buffer);
    if (index == 0) return;  // The empty buffer, by convention.
    check_index(buffers_, index, "buffer");
    uint64_t stored = stored_bytes(buffers_[index]);
    auto dtype = dtype_of(tensor);
    bool packed = tensor.find(tensor::sparsity) || tensor.find(tensor::stored_otherwise);
    if (stored == 0 || !dtype || packed) return;
    auto needed = static_cast<uint64_t>(elements) * item_size(*dtype);
    if (stored < needed) {
      fault("needs " + to_string(needed) + " bytes of weights, but has " + to_string(stored));
    }
  }

  Table choose_signature(const std::string& wanted) {
    std::optional<Table> chosen;
    std::string known;
    for (Table signature : root_.vector<Table>(model::signatures)) {
      check_index(subgraphs_, signature.number<uint32_t>(signature::subgraph), "subgraph");
      const auto& key = graph_.signatures.emplace_back(signature.string(signature::key));
      if (key.find('\0') != key.npos) damaged("a signature's name has a NUL in it");
      known += (known.empty() ? "'" : ", '") + key + "'";
      if (!chosen && (wanted.empty() || key == wanted)) {
        chosen = signature;
        graph_.signature = key;
      }
    }
    if (!chosen && !wanted.empty()) {
      throw Error(ErrorKind::model, "the model has no signature '" + wanted + "'; it has " +
                                        (known.empty() ? "none, so leave signature out" : known));
    }
    return chosen.value_or(Table());
  }

  bool is_computed_integer(Table tensor) {
    auto dtype = dtype_of(tensor);
    if (dtype != DType::i32 && dtype != DType::i64) return false;
    auto index = tensor.number<uint32_t>(tensor::buffer);
    return index == 0 || stored_bytes(buffers_[index]) == 0;
  }

  static bool has_operand(Table graph, Table operation, int field, DType dtype) {
    auto tensors = graph.vector<Table>(subgraph::tensors);
    for (int32_t index : operation.vector<int32_t>(field)) {
      if (index != -1 && dtype_of(tensors[index]) == dtype) return true;
    }
    return false;
  }

  // Returns false if the tensor is not an input.
  bool note_variable(Table graph, int32_t tensor) {
    for (size_t position = 0; int32_t input : graph.vector<int32_t>(subgraph::inputs)) {
      if (input == tensor) return graph_.variable_inputs.insert(position).second;
      ++position;
    }
    return false;
  }

  // Covers the subgraphs that a run can enter. A CALL_ONCE subgraph only sets first values.
  void survey_operators() {
    std::set<int32_t> seen{graph_.subgraph};
    for (std::vector<int32_t> pending{graph_.subgraph}; !pending.empty();) {
      Table graph = subgraphs_[pending.back()];
      bool is_main = pending.back() == graph_.subgraph;
      pending.pop_back();
      std::set<int32_t> computed_integers;
      for (int32_t index = 0; Table tensor : graph.vector<Table>(subgraph::tensors)) {
        if (tensor.number<uint8_t>(tensor::is_variable) &&
            !(is_main && note_variable(graph, index))) {
          refuse_hidden_state("a variable tensor, '" + tensor.string(tensor::name) + "',");
        }
        if (is_computed_integer(tensor)) computed_integers.insert(index);
        ++index;
      }
      for (Table operation : graph.vector<Table>(subgraph::operators)) {
        int kind = builtin_of(codes_, operation);
        if (kind == kAssignVariable) refuse_hidden_state("a resource variable");
        graph_.branches |= kind == kIf;
        graph_.has_dense_layer |= kind == kFullyConnected || kind == kBatchMatmul;
        graph_.has_convolution |= kind == kConv || kind == kDepthwiseConv;
        graph_.quantizes_to_int8 |= kind == kQuantize &&
                                    has_operand(graph, operation, op::inputs, DType::f32) &&
                                    has_operand(graph, operation, op::outputs, DType::i8);
        graph_.shapes_may_follow_data |= kind == kRange || kind == kIf || kind == kWhile;
        for (int32_t operand : operation.vector<int32_t>(op::inputs)) {
          graph_.shapes_may_follow_data |= kind != kGather && computed_integers.contains(operand);
        }
        if (kind != kIf && kind != kWhile) continue;
        for (int branch : {0, 1}) {
          auto called = operation.table(op::options).number<int32_t>(branch);
          check_index(subgraphs_, called, "subgraph");
          if (called == graph_.subgraph) damaged("its graph calls itself");
          if (seen.insert(called).second) pending.push_back(called);
        }
      }
    }
  }

  std::vector<TensorSpec> specs(Table graph, int field, const Vector<Table>& signature_names) {
    auto tensors = graph.vector<Table>(subgraph::tensors);
    std::multimap<int32_t, std::string> names;  // A tensor may be an output under several names.
    for (Table entry : signature_names) {
      auto index = entry.number<int32_t>(tensor_map::tensor);
      check_index(tensors, index, "tensor");
      names.emplace(index, entry.string(tensor_map::name));
    }
    std::vector<TensorSpec> result;
    for (int32_t index : graph.vector<int32_t>(field)) {
      TensorSpec& spec = result.emplace_back(spec_of(tensors[index], field));
      if (auto name = names.lower_bound(index); name != names.end() && name->first == index) {
        spec.alias = std::exchange(spec.name, name->second);
        names.erase(name);
      }
    }
    return result;
  }

  TensorSpec spec_of(Table tensor, int field) {
    TensorSpec spec;
    spec.name = tensor.string(tensor::name);
    auto dtype = dtype_of(tensor);
    if (!dtype) {
      throw Error(ErrorKind::unsupported, (field == subgraph::inputs ? "input '" : "output '") +
                                              spec.name + "' has type " + type_name(tensor) +
                                              "; only booleans, integers and floats are supported");
    }
    spec.dtype = *dtype;
    auto dims = dims_of(tensor);
    spec.shape = Shape(dims.data(), dims.size());
    // An older file does not tell a scalar from a tensor of unknown rank.
    spec.has_rank = !dims.empty() || !marks_ranks_ || tensor.number<uint8_t>(tensor::has_rank);
    Table parameters = tensor.table(tensor::quantization);
    auto scale = parameters.vector<float>(quantization::scale);
    auto zero_point = parameters.vector<int64_t>(quantization::zero_point);
    if (facts(spec.dtype).is_integer && scale.size() == 1 && std::isfinite(scale[0]) &&
        scale[0] > 0) {
      spec.scale = scale[0];
      spec.zero_point = zero_point.size() ? zero_point[0] : 0;
    }
    return spec;
  }

  static std::vector<int32_t> dims_of(Table tensor) {
    auto shape = tensor.vector<int32_t>(tensor::shape);
    auto signature = tensor.vector<int32_t>(tensor::shape_signature);
    std::vector<int32_t> dims;
    for (int32_t dim : signature.size() ? signature : shape) {
      dims.push_back(std::max<int32_t>(dim, kDynamic));
    }
    return dims;
  }

  void find_index_inputs(Table graph) {
    auto tensors = graph.vector<Table>(subgraph::tensors);
    std::map<int32_t, int> inputs;
    for (int position = 0; int32_t index : graph.vector<int32_t>(subgraph::inputs)) {
      inputs[index] = position++;
    }
    auto sources = inputs;  // For each tensor that holds just an input's values, that input.
    for (Table operation : graph.vector<Table>(subgraph::operators)) {
      auto operands = operation.vector<int32_t>(op::inputs);
      int kind = builtin_of(codes_, operation);
      if (kind == kReshape || kind == kSqueeze || kind == kExpandDims || kind == kTranspose ||
          kind == kCast) {
        int32_t result = operation.vector<int32_t>(op::outputs)[0];
        bool keeps_values = dtype_of(tensors[result]) != DType::boolean;
        if (keeps_values && sources.contains(operands[0])) sources[result] = sources[operands[0]];
      } else if (kind == kGather && sources.contains(operands[1])) {
        auto dims = dims_of(tensors[operands[0]]);
        int64_t axis = operation.table(op::options).number<int32_t>(0);
        if (axis < 0) axis += std::ssize(dims);
        if (axis < 0 || axis >= std::ssize(dims)) continue;
        int table = inputs.contains(operands[0]) ? inputs[operands[0]] : -1;
        if (table >= 0 || dims[axis] != kDynamic) {
          graph_.index_inputs.push_back(
              {sources[operands[1]], dims[axis], table, static_cast<int>(axis)});
        }
      }
    }
  }

  File file_;
  Table root_;
  Vector<Table> codes_, subgraphs_, buffers_;
  Graph graph_;
  bool marks_ranks_ = false;
};

}  // namespace

Graph describe(std::span<const std::byte> file, const std::string& signature, bool runs_variables) {
  return Reader(file).describe(signature, runs_variables);
}

void move_to_front(std::span<std::byte> bytes, int subgraph) {
  File file(bytes);
  auto subgraphs = root_of(file).vector<Table>(model::subgraphs);
  check_index(subgraphs, subgraph, "subgraph");
  uint64_t first = subgraphs.position(0), other = subgraphs.position(subgraph);
  uint32_t offsets[] = {static_cast<uint32_t>(file.follow(other) - first),
                        static_cast<uint32_t>(file.follow(first) - other)};
  std::memcpy(&bytes[first], &offsets[0], sizeof(uint32_t));
  std::memcpy(&bytes[other], &offsets[1], sizeof(uint32_t));
}

}  // namespace asyncnnfw::tflite
