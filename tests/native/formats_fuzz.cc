// Feeds the TFLite and ONNX readers seeded mutations of the files named. They must answer each with
// a Graph that is safe to use, or an Error. Run it with tests/native/fuzz.
#include <cstdio>
#include <cstring>
#include <fstream>
#include <random>

#include "formats/onnx.h"
#include "formats/tflite.h"
#include "support/error.h"

namespace {

using namespace asyncnnfw;

void mutate(std::vector<std::byte>& file, std::mt19937& random) {
  static constexpr uint32_t edges[] = {0, 1, 2, 4, 0x7f, 0xffff, 0x7fffffff, 0x80000000, ~0u, ~3u};
  if (file.size() < 4) return;
  size_t at = random() % (file.size() - 3), word = at & ~size_t{3};
  switch (random() % 8) {
    case 0:
      file.resize(at);
      break;
    case 1:
    case 2:
      std::memcpy(&file[word], &edges[random() % std::size(edges)], 4);
      break;
    case 3:  // Makes offsets lead to other objects.
      std::memmove(&file[word], &file[random() % (file.size() / 4) * 4], 4);
      break;
    default:
      file[at] ^= std::byte(1 << random() % 8);
  }
}

// A copy has no spare capacity to hide an overrun in.
bool is_read(std::vector<std::byte> file, bool is_onnx) {
  try {
    if (is_onnx) {
      onnx::weight_files(file);
      onnx::Graph graph = onnx::describe(file);
      onnx::is_compiled(file);
      std::vector<TensorSpec> fixed(graph.inputs.size());
      for (size_t i = 0; i < fixed.size(); ++i) fixed[i].name = graph.inputs[i].name;
      onnx::with_inputs(file, fixed);
      return true;
    }
    tflite::with_weights_in(file, "/folder");
    tflite::Graph graph = tflite::describe(file, "");
    if (graph.signatures.size() > 1) graph = tflite::describe(file, graph.signatures.back());
    for (const tflite::IndexInput& use : graph.index_inputs) {
      graph.inputs.at(use.input);
      if (use.table_input >= 0 && use.axis >= graph.inputs.at(use.table_input).shape.rank) abort();
    }
    tflite::move_to_front(file, graph.subgraph);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

int main(int count, char** arguments) {
  constexpr int rounds = 10000;
  for (int i = 1; i < count; ++i) {
    std::ifstream stream(arguments[i], std::ios::binary);
    std::vector<std::byte> original;
    for (char letter; stream.get(letter);) original.push_back(std::byte(letter));
    bool is_onnx = std::string_view(arguments[i]).ends_with(".onnx");
    std::mt19937 random(i);
    int accepted = 0;
    for (int round = 0; round < rounds; ++round) {
      auto file = original;
      for (int changes = 1 + random() % 4; changes > 0; --changes) mutate(file, random);
      accepted += is_read(file, is_onnx);
    }
    std::printf("%s: %d of %d mutations read\n", arguments[i], accepted, rounds);
    if (!is_read(original, is_onnx) || accepted == 0 || accepted == rounds) return 1;
  }
  return count < 2;
}
