// Reads what onert must be told about a model, and refuses a model that it would crash on.
#pragma once

#include "engines/engine.h"
#include "formats/tflite.h"

namespace asyncnnfw::onert {

struct Contents {
  // A chained package's graph has the package's inputs and outputs. An opaque one has none.
  tflite::Graph graph;
  bool is_chained = false;  // A package of several models.
  bool is_opaque = false;   // It holds a model compiled for an NPU, which only onert can read.
};

// `package` is empty, or a folder as asyncnnfw/_models/source.py writes it. Throws ErrorKind::model
// for a file that onert would crash on or misread. `custom_operators` keeps those that need a
// kernel.
Contents inspect(const Blob& first_model, const std::string& package, const std::string& signature);

// 1.30 runs only a file's first graph, and 1.31 infers shapes for no other.
std::shared_ptr<const Blob> with_graph_first(std::shared_ptr<const Blob> model,
                                             const tflite::Graph& graph);

}  // namespace asyncnnfw::onert
