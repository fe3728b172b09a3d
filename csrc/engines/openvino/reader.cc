#include "engines/openvino/reader.h"

#include <fcntl.h>

#include <cstdlib>
#include <filesystem>

#include "formats/onnx.h"
#include "formats/tflite_schema.h"

namespace asyncnnfw::openvino {
namespace {

namespace fs = std::filesystem;
constexpr auto kBadModel = ErrorKind::model;

struct RemovedOnExit {
  const std::string path;
  ~RemovedOnExit() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }
};

std::string own_name(const TensorSpec& spec) { return spec.alias.empty() ? spec.name : spec.alias; }

struct Inferred {
  std::string name;
  std::optional<DType> dtype;
  std::optional<Shape> shape;
};

class Reader {
 public:
  Reader(const Api& api, const ModelSpec& spec)
      : api_(api), spec_(spec), bytes_(spec.blob->bytes()) {}

  Source read() {
    if (spec_.format == "tflite") {
      read_tflite();
    } else if (!spec_.signature.empty()) {
      throw Error(kBadModel, "the model has no signature '" + spec_.signature +
                                 "': only TFLite files have signatures; leave it out");
    } else if (spec_.format == "onnx") {
      read_onnx();
    } else {
      read_ir();
    }
    match_ports();
    return std::move(source_);
  }

 private:
  void read_file(const std::string& path) {
    source_.network = create(api_, kBadModel, api_.free_network, api_.read_file, api_.core,
                             path.c_str(), nullptr);
  }

  void read_memory(const Array* weights) {
    source_.network = create(api_, kBadModel, api_.free_network, api_.read_memory, api_.core,
                             bytes_.data(), bytes_.size(), weights);
  }

  // OpenVINO reads TFLite only from a path that ends in ".tflite".
  void read_tflite_from(const MemoryFile& file) {
    std::error_code missing;  // It may have been cleaned away since the session was opened.
    fs::path parent = fs::temp_directory_path(missing);
    std::string path = (missing ? "/tmp" : parent) / "asyncnnfw-XXXXXX";
    if (!mkdtemp(path.data())) {
      throw Error(kBadModel, "cannot create " + path + "; set TMPDIR to a writable folder");
    }
    RemovedOnExit folder{path};
    fs::create_symlink(file.path(), path + "/model.tflite");
    read_file(path + "/model.tflite");
  }

  void read_tflite() {
    source_.graph = tflite::describe(bytes_, spec_.signature);
    source_.fails_only_on_shapes = !source_.graph.shapes_may_follow_data;
    tflite::refuse_weight_files(bytes_, "OpenVINO");
    require_distinct_names();
    for (TensorSpec& input : source_.graph.inputs) input.has_rank = true;  // It takes a scalar.
    if (source_.graph.subgraph == 0) return read_tflite_from(spec_.blob->file());
    // OpenVINO always converts the first subgraph.
    std::vector<std::byte> copy(bytes_.begin(), bytes_.end());
    tflite::move_to_front(copy, source_.graph.subgraph);
    MemoryFile file;
    file.append(copy);
    read_tflite_from(file);
  }

  // OpenVINO 2026.5 connects operators by their tensors' names, and mixes up those that share one.
  void require_distinct_names() const {
    using namespace tflite;
    using flatbuffer::Table;
    flatbuffer::File file(bytes_);
    for (Table graph : Table(file, file.follow(0)).vector<Table>(model::subgraphs)) {
      std::set<std::string> names;
      for (Table each : graph.vector<Table>(subgraph::tensors)) {
        if (names.insert(each.string(tensor::name)).second) continue;
        throw Error(kBadModel, "OpenVINO cannot tell apart the tensors that are called '" +
                                   each.string(tensor::name) + "'; use another engine");
      }
    }
  }

  void read_onnx() {
    auto declared = onnx::describe(bytes_);
    if (!spec_.folder.empty()) {
      // OpenVINO looks for the weight files beside the path that it is given.
      std::string path = spec_.folder + "/model-XXXXXX.onnx";
      Descriptor made(mkostemps(path.data(), std::strlen(".onnx"), O_CLOEXEC), path.c_str());
      RemovedOnExit copy{path};
      fs::copy_file(spec_.blob->file().path(), path, fs::copy_options::overwrite_existing);
      read_file(path);
    } else if (onnx::weight_files(bytes_).empty()) {
      read_memory(nullptr);
    } else {
      throw Error(kBadModel, "the model keeps its weights in other files; open it by its path");
    }
    for (const auto& input : declared.inputs) {
      source_.graph.inputs.push_back(spec_of("input", {input.name, input.dtype, input.shape}));
    }
    auto inferred = outputs();
    inferred.resize(declared.outputs.size());
    for (size_t i = 0; const auto& output : declared.outputs) {
      auto shape = merge(output.shape, inferred[i++].shape);
      source_.graph.outputs.push_back(spec_of("output", {output.name, output.dtype, shape}));
    }
    source_.graph.quantized = declared.quantized;
    source_.graph.branches = declared.branches;
  }

  void read_ir() {
    std::string_view text(reinterpret_cast<const char*>(bytes_.data()), bytes_.size());
    if (text.find("type=\"Assign\"") != text.npos) {
      throw Error(
          kBadModel,
          "the model keeps state between runs in a variable that cannot be given to each caller; "
          "export the state as inputs and outputs, and use state=");
    }
    for (auto sign :
         {"type=\"Fake", "element_type=\"u", "element_type=\"i4", "element_type=\"i8",
          "element_type=\"i16", "element_type=\"nf4", "element_type=\"f4", "element_type=\"f8"}) {
      source_.graph.quantized |= text.find(sign) != text.npos;
    }
    source_.graph.branches = text.find("type=\"If\"") != text.npos;
    read_memory(spec_.weights ? ir_weights().get() : nullptr);
    for (auto& port : inputs()) source_.graph.inputs.push_back(spec_of("input", port));
    for (auto& port : outputs()) source_.graph.outputs.push_back(spec_of("output", port));
  }

  Owned<Array> ir_weights() {
    source_.weights = spec_.weights;
    auto bytes = spec_.weights->bytes();
    int64_t size = bytes.size();
    return create(api_, kBadModel, api_.free_array, api_.wrap_array, element_code(DType::u8),
                  Dims{1, &size}, bytes.data());
  }

  static std::optional<Shape> merge(std::optional<Shape> declared, std::optional<Shape> inferred) {
    if (!inferred) return declared;
    for (int axis = 0; declared && declared->rank == inferred->rank && axis < declared->rank;
         ++axis) {
      if ((*inferred)[axis] == kDynamic) (*inferred)[axis] = (*declared)[axis];
    }
    return *inferred;
  }

  static TensorSpec spec_of(const std::string& role, const Inferred& port) {
    if (port.dtype && (port.shape || role == "output")) {
      return {port.name, "", *port.dtype, port.shape.value_or(Shape()), 0, 0, bool(port.shape)};
    }
    throw Error(ErrorKind::unsupported,
                role + " '" + port.name + "' " +
                    (port.dtype ? "has no known rank; give its shape with input_shapes="
                                : "has a type such as string, which OpenVINO cannot be given here; "
                                  "export the model with numeric inputs and outputs"));
  }

  // Guards against feeding or naming the wrong tensor, should OpenVINO ever rearrange them.
  void match_ports() {
    auto ins = inputs(), outs = outputs();
    const auto& graph = source_.graph;
    for (size_t i = 0; i < graph.inputs.size(); ++i) {
      if (ins.size() == graph.inputs.size() || has_input(graph.inputs[i])) {
        source_.used_inputs.push_back(i);
      }
    }
    // A tensor that a TFLite file lists twice is one output to OpenVINO.
    std::vector<std::string> names;
    for (const TensorSpec& output : graph.outputs) {
      auto seen =
          spec_.format == "tflite" ? std::ranges::find(names, own_name(output)) : names.end();
      source_.output_ports.push_back(seen - names.begin());
      if (seen == names.end()) names.push_back(own_name(output));
    }
    auto same_input = [&](const Inferred& port, size_t i) {
      return port.dtype == graph.inputs[i].dtype;
    };
    auto same_output = [&](size_t port, const TensorSpec& output) {
      return outs[port].dtype == output.dtype;
    };
    if (!std::ranges::equal(ins, source_.used_inputs, same_input) || outs.size() != names.size() ||
        !std::ranges::equal(source_.output_ports, graph.outputs, same_output)) {
      throw Error(kBadModel, "OpenVINO gives the model other inputs or outputs than it declares");
    }
  }

  bool has_input(const TensorSpec& input) const {
    NodeOutput* port = nullptr;
    api_.input_named(source_.network.get(), own_name(input).c_str(), &port);
    return Owned<NodeOutput>(port, api_.free_port) != nullptr;
  }

  std::vector<Inferred> inputs() const { return ports(api_.input_count, api_.input, "input"); }
  std::vector<Inferred> outputs() const { return ports(api_.output_count, api_.output, "output"); }

  std::vector<Inferred> ports(auto count_of, auto port_at, const std::string& role) const {
    size_t count = 0;
    api_.check(count_of(source_.network.get(), &count), kBadModel);
    std::vector<Inferred> found;
    for (size_t i = 0; i < count; ++i) {
      auto port = create(api_, kBadModel, api_.free_port, port_at, source_.network.get(), i);
      char* name = nullptr;
      int element = 0;
      bool named = api_.port_name(port.get(), &name) == 0;
      api_.check(api_.port_element(port.get(), &element), kBadModel);
      found.push_back(
          {named ? api_.take(name) : role + std::to_string(i), dtype_of(element), shape_of(*port)});
    }
    return found;
  }

  std::optional<Shape> shape_of(const NodeOutput& port) const {
    PartialShape shape{};
    api_.check(api_.port_shape(&port, &shape), kBadModel);
    Owned<PartialShape> owner(&shape, api_.free_partial_shape);
    if (shape.rank.min != shape.rank.max || shape.rank.min < 0) return std::nullopt;
    std::vector<int64_t> dims;
    for (auto [min, max] : std::span(shape.dims, shape.rank.min)) {
      dims.push_back(min == max ? min : kDynamic);
    }
    return Shape(dims.data(), dims.size());
  }

  const Api& api_;
  const ModelSpec& spec_;
  std::span<const std::byte> bytes_;
  Source source_;
};

}  // namespace

Source read_source(const Api& api, const ModelSpec& spec) { return Reader(api, spec).read(); }

}  // namespace asyncnnfw::openvino
