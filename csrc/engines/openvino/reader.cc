#include "engines/openvino/reader.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "formats/onnx.h"

namespace asyncnnfw::openvino {
namespace {

namespace fs = std::filesystem;
constexpr auto kBadModel = ErrorKind::model;

// OpenVINO reads TFLite only from a path that ends in ".tflite".
class NamedLink {
 public:
  explicit NamedLink(const std::string& target)
      : folder_(fs::temp_directory_path() / "asyncnnfw-XXXXXX") {
    std::error_code failure;
    if (mkdtemp(folder_.data())) fs::create_symlink(target, path(), failure);
    if (!fs::is_symlink(path(), failure)) {
      throw Error(kBadModel, "cannot create " + path() + "; set TMPDIR to a writable folder");
    }
  }
  NamedLink(const NamedLink&) = delete;
  ~NamedLink() {
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }
  std::string path() const { return folder_ + "/model.tflite"; }

 private:
  std::string folder_;
};

// What OpenVINO has inferred of an input or output.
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

  void read_tflite() {
    source_.graph = tflite::describe(bytes_, spec_.signature);
    if (source_.graph.subgraph == 0) return read_file(NamedLink(spec_.blob->file().path()).path());
    // OpenVINO always converts the first subgraph.
    std::vector<std::byte> copy(bytes_.begin(), bytes_.end());
    tflite::move_to_front(copy, source_.graph.subgraph);
    MemoryFile file;
    file.append(copy);
    read_file(NamedLink(file.path()).path());
  }

  void read_onnx() {
    auto declared = onnx::describe(bytes_);
    if (!declared.external_weights) {
      read_memory(nullptr);
    } else if (spec_.path.empty()) {
      throw Error(kBadModel, "the model keeps its weights in other files; open it by its path");
    } else {
      read_file(spec_.path);  // The only way to tell OpenVINO where those files are.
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
    source_.graph.index_inputs = declared.index_inputs;
    source_.graph.quantized = declared.quantized;
  }

  void read_ir() {
    std::string_view text(reinterpret_cast<const char*>(bytes_.data()), bytes_.size());
    if (text.find("type=\"Assign\"") != text.npos) {
      throw Error(kBadModel,
                  "the model keeps hidden state in variables, which callers would share; "
                  "export the state as inputs and outputs, and use state=");
    }
    for (auto sign :
         {"type=\"Fake", "element_type=\"u", "element_type=\"i4", "element_type=\"i8",
          "element_type=\"i16", "element_type=\"nf4", "element_type=\"f4", "element_type=\"f8"}) {
      source_.graph.quantized |= text.find(sign) != text.npos;
    }
    bool has_weights = text.find("type=\"Const\"") != text.npos;
    read_memory(has_weights ? ir_weights().get() : nullptr);
    for (auto& port : inputs()) source_.graph.inputs.push_back(spec_of("input", port));
    for (auto& port : outputs()) source_.graph.outputs.push_back(spec_of("output", port));
  }

  // A copy, where OpenVINO would map the file and crash if it were truncated.
  Owned<Array> ir_weights() const {
    if (spec_.path.empty()) {
      throw Error(kBadModel, "OpenVINO IR keeps its weights in a .bin file; open it by its path");
    }
    fs::path path = spec_.path;
    path.replace_extension(fs::exists(fs::path(path).replace_extension(".BIN")) ? ".BIN" : ".bin");
    std::error_code failure;
    int64_t size = fs::file_size(path, failure);
    if (failure) throw Error(kBadModel, "cannot read " + path.string() + ": " + failure.message());
    auto weights = create(api_, kBadModel, api_.free_array, api_.make_array,
                          element_code(DType::u8), Dims{1, &size});
    void* data = nullptr;
    api_.check(api_.array_data(weights.get(), &data), kBadModel);
    if (!std::ifstream(path, std::ios::binary).read(static_cast<char*>(data), size)) {
      throw Error(kBadModel, "cannot read " + path.string());
    }
    return weights;
  }

  static std::optional<Shape> merge(std::optional<Shape> declared, std::optional<Shape> inferred) {
    if (!inferred) return declared;
    for (int axis = 0; declared && declared->rank == inferred->rank && axis < declared->rank;
         ++axis) {
      if ((*inferred)[axis] == kDynamic) (*inferred)[axis] = (*declared)[axis];
    }
    return inferred;
  }

  static TensorSpec spec_of(const std::string& role, const Inferred& port) {
    if (port.dtype && port.shape) return {port.name, "", *port.dtype, *port.shape};
    throw Error(ErrorKind::unsupported,
                role + " '" + port.name + "' " +
                    (port.dtype ? "has no known rank; export the model with its shape"
                                : "has a type that NumPy lacks, such as string or bfloat16; "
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
    auto same_input = [&](const Inferred& port, size_t i) {
      return port.dtype == graph.inputs[i].dtype;
    };
    if (!std::ranges::equal(ins, source_.used_inputs, same_input) ||
        !std::ranges::equal(outs, graph.outputs, {}, &Inferred::dtype, &TensorSpec::dtype)) {
      throw Error(kBadModel, "OpenVINO gives the model other inputs or outputs than it declares");
    }
  }

  bool has_input(const TensorSpec& input) const {
    Port* port = nullptr;
    auto name = input.alias.empty() ? input.name : input.alias;
    api_.input_named(source_.network.get(), name.c_str(), &port);
    return Owned<Port>(port, api_.free_port) != nullptr;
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

  std::optional<Shape> shape_of(const Port& port) const {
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
