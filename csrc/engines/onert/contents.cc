#include "engines/onert/contents.h"

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <sstream>

#include "engines/onert/api.h"

namespace asyncnnfw::onert {
namespace {

namespace fs = std::filesystem;

// Custom operators that onert's loader turns into its own.
constexpr std::string_view kKnownCustom[] = {"AddV2",
                                             "All",
                                             "BatchMatMulV2",
                                             "BroadcastTo",
                                             "Erf",
                                             "FusedBatchNormV3",
                                             "StatelessRandomUniform",
                                             "TFLite_Detection_PostProcess"};

[[noreturn]] void refuse(const std::string& message) { throw Error(ErrorKind::model, message); }

tflite::Graph describe(std::span<const std::byte> file, const std::string& signature) {
  tflite::Graph graph = tflite::describe(file, signature);
  if (graph.max_rank > kRankLimit) {
    refuse("the model has a tensor of rank " + std::to_string(graph.max_rank) +
           ", and onert supports at most " + std::to_string(kRankLimit));
  }
  tflite::refuse_weight_files(file, "onert");
  if (graph.has_appended_weights) {
    refuse("the model's weights are stored after its graph, where onert does not look");
  }
  // 1.30 gives wrong values, because it takes the result for uint8. 1.31 fails when it runs.
  if (graph.quantizes_to_int8) {
    refuse(
        "onert cannot turn floats into int8, as this model does; use engine='litert', or quantize "
        "the float model to uint8 with nnfw.Session.quantize");
  }
  // It takes such an operator for ADD, and crashes if that leaves it short of an input.
  if (graph.lacks_old_codes) {
    refuse(
        "the model's operators lack deprecated_builtin_code, which onert reads and "
        "litert-quantizer leaves out; use engine='litert', or quantize with nnfw.Session.quantize");
  }
  std::erase_if(graph.custom_operators,
                [](const std::string& name) { return std::ranges::count(kKnownCustom, name); });
  return graph;
}

std::string read_file(const fs::path& path) {
  std::ostringstream bytes;
  if (!(bytes << std::ifstream(path, std::ios::binary).rdbuf())) {
    refuse("cannot read " + path.string());
  }
  return std::move(bytes).str();
}

// The strings of a list in a MANIFEST that json.dumps has written.
std::vector<std::string> list_in(const std::string& manifest, const std::string& key) {
  std::string opening = '"' + key + "\": [";
  size_t start = manifest.find(opening);
  std::istringstream rest(start == manifest.npos ? "" : manifest.substr(start + opening.size()));
  std::vector<std::string> items;
  for (char next = ','; next == ',' && (rest >> std::ws).peek() == '"'; rest >> next) {
    rest >> std::quoted(items.emplace_back());
  }
  return items;
}

struct PackageTensor {
  size_t model, index;
  bool operator==(const PackageTensor&) const = default;
};

std::vector<PackageTensor> tensors_in(const std::string& manifest, const std::string& key,
                                      const std::vector<tflite::Graph>& models,
                                      std::vector<TensorSpec> tflite::Graph::* side) {
  std::vector<PackageTensor> tensors;
  for (const std::string& text : list_in(manifest, key)) {
    PackageTensor& tensor = tensors.emplace_back();
    if (std::sscanf(text.c_str(), "%9zu:0:%9zu", &tensor.model, &tensor.index) != 2 ||
        tensor.model >= models.size() || tensor.index >= (models[tensor.model].*side).size()) {
      refuse("the MANIFEST has '" + text + "' in " + key + ", which is no tensor of its models");
    }
  }
  if (tensors.empty()) refuse("the MANIFEST names several models, so it needs " + key);
  return tensors;
}

tflite::Graph chain(const std::string& manifest, const std::vector<tflite::Graph>& models) {
  tflite::Graph whole;
  auto inputs = tensors_in(manifest, "pkg-inputs", models, &tflite::Graph::inputs);
  for (PackageTensor tensor : inputs)
    whole.inputs.push_back(models[tensor.model].inputs[tensor.index]);
  for (PackageTensor tensor :
       tensors_in(manifest, "pkg-outputs", models, &tflite::Graph::outputs)) {
    whole.outputs.push_back(models[tensor.model].outputs[tensor.index]);
  }
  for (size_t model = 0; model < models.size(); ++model) {
    auto position = [&](size_t index) {
      auto found = std::ranges::find(inputs, PackageTensor{model, index});
      return found == inputs.end() ? -1 : static_cast<int>(found - inputs.begin());
    };
    for (tflite::IndexInput use : models[model].index_inputs) {
      use.input = position(use.input);
      use.table_input = position(use.table_input);
      if (use.input >= 0 && (use.table_input >= 0 || use.limit != kDynamic)) {
        whole.index_inputs.push_back(use);
      }
    }
    whole.shapes_may_follow_data |= models[model].shapes_may_follow_data;
    whole.has_dense_layer |= models[model].has_dense_layer;
    whole.has_convolution |= models[model].has_convolution;
    std::ranges::copy(models[model].custom_operators, std::back_inserter(whole.custom_operators));
  }
  return whole;
}

}  // namespace

Contents inspect(const Blob& first_model, const std::string& package,
                 const std::string& signature) {
  std::string manifest = package.empty() ? "" : read_file(fs::path(package) / "metadata/MANIFEST");
  auto names = list_in(manifest, "models");
  Contents contents{.is_chained = names.size() > 1};
  std::vector<tflite::Graph> models;
  for (const std::string& name : names) {
    if (name.ends_with(".tvn")) {
      contents.is_opaque = true;
    } else if (contents.is_chained) {
      std::string file = read_file(fs::path(package) / name);
      models.push_back(describe(std::as_bytes(std::span(file)), ""));
      if (models.back().subgraph != 0) refuse("onert cannot chain a model by its signature");
    }
  }
  if (!contents.is_chained && !contents.is_opaque) {
    contents.graph = describe(first_model.bytes(), signature);
  } else if (!signature.empty()) {
    refuse("a chained or compiled nnpackage has no signatures; leave signature out");
  } else if (!contents.is_opaque) {
    contents.graph = chain(manifest, models);
  }
  return contents;
}

std::shared_ptr<const Blob> with_graph_first(std::shared_ptr<const Blob> model,
                                             const tflite::Graph& graph) {
  if (graph.subgraph == 0) return model;
  std::vector<std::byte> bytes(model->bytes().begin(), model->bytes().end());
  tflite::move_to_front(bytes, graph.subgraph);
  return std::make_shared<Blob>(bytes);
}

}  // namespace asyncnnfw::onert
