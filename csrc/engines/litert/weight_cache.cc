#include "engines/litert/weight_cache.h"

#include <algorithm>
#include <map>
#include <set>

#include "formats/flatbuffer.h"
#include "formats/tflite_schema.h"

namespace asyncnnfw::litert {

using flatbuffer::Table;
using namespace tflite;

bool fits_weight_cache(std::span<const std::byte> bytes) {
  // The operators that pack their second operand, with any that follow.
  constexpr int kPacking[] = {kConv,        kDepthwiseConv, kFullyConnected, kTransposeConv,
                              kBatchMatmul, kPrelu,         kCustom};
  constexpr uint64_t kComputed = 0;

  flatbuffer::File file(bytes);
  Table root(file, file.follow(0));
  auto buffers = root.vector<Table>(model::buffers);
  std::set<uint64_t> packed;
  for (Table graph : root.vector<Table>(model::subgraphs)) {
    std::map<int32_t, uint64_t> constants;  // Where in the file each one's values come from.
    for (int32_t index = -1; Table tensor : graph.vector<Table>(subgraph::tensors)) {
      ++index;
      auto number = tensor.number<uint32_t>(tensor::buffer);
      if (number == 0) continue;
      auto data = buffers[number].vector<uint8_t>(buffer::data);
      auto start =
          data.size() ? data.position(0) : buffers[number].number<uint64_t>(buffer::offset);
      if (start > 1) constants[index] = start;
    }
    for (Table operation : graph.vector<Table>(subgraph::operators)) {
      int kind = builtin_of(root.vector<Table>(model::codes), operation);
      bool packs = std::ranges::count(kPacking, kind), all_constant = true;
      auto operands = operation.vector<int32_t>(op::inputs);
      for (uint32_t i = 0; i < operands.size(); ++i) {
        auto constant = constants.find(operands[i]);
        if (constant == constants.end()) {
          all_constant &= operands[i] == -1;
        } else if (packs && i > 0) {
          if (constant->second == kComputed) return false;
          if (i == 1 && !packed.insert(constant->second).second) return false;
        }
      }
      if (!all_constant) continue;
      for (int32_t result : operation.vector<int32_t>(op::outputs)) {
        constants[result] = kind == kDequantize ? constants[operands[0]] : kComputed;
      }
    }
  }
  return true;
}

}  // namespace asyncnnfw::litert
