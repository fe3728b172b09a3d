// Turns a model file into OpenVINO's graph, described as every other engine describes it.
#pragma once

#include "engines/engine.h"
#include "engines/openvino/api.h"
#include "formats/tflite.h"

namespace asyncnnfw::openvino {

struct Source {
  std::shared_ptr<const Blob> weights;  // The network and its compiled forms read IR's from here.
  Owned<Network> network{nullptr, nullptr};
  tflite::Graph graph;
  // For each of the network's inputs, its place in `graph.inputs`: OpenVINO drops unused ones.
  std::vector<size_t> used_inputs;
  std::vector<size_t> output_ports;   // For each of `graph.outputs`, its place in the network's.
  bool fails_only_on_shapes = false;  // If not, it may also fail on the inputs' values.
};

Source read_source(const Api& api, const ModelSpec& spec);

}  // namespace asyncnnfw::openvino
