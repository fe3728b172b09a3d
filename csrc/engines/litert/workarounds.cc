#include "engines/litert/workarounds.h"

#include <fcntl.h>

#include <map>
#include <set>

#include "formats/tflite_schema.h"

namespace asyncnnfw::litert {
namespace {

using flatbuffer::File;
using flatbuffer::Table;
using namespace tflite;

// FlatBuffers offsets lead only forwards, so new objects go in front of the old file, and are
// written last to first. A place is counted from the start of the old file: new ones are negative.
class Prefix {
 public:
  using Place = int64_t;
  using Fields = std::map<int, int64_t>;

  Place numbers(const std::vector<int32_t>& values) {
    for (size_t i = values.size(); i-- > 0;) words_.push_back(values[i]);
    return put(values.size());
  }

  Place list(const std::vector<Place>& objects) {
    for (size_t i = objects.size(); i-- > 0;) point_at(objects[i]);
    return put(objects.size());
  }

  // Every field takes a word, which suits numbers of up to 32 bits.
  Place table(const Fields& numbers, const Fields& objects) {
    Fields places;
    for (auto [field, value] : numbers) places[field] = put(value);
    for (auto [field, object] : objects) places[field] = point_at(object);
    Place start = here() - 4;
    std::vector<uint16_t> slots((places.rbegin()->first + 4) / 2 * 2);
    slots[0] = 2 * slots.size();
    slots[1] = 4 * (places.size() + 1);
    for (auto [field, place] : places) slots[2 + field] = place - start;
    put(slots[0]);  // The distance back to the slots, which come just before.
    for (size_t i = slots.size(); i > 0; i -= 2) put(slots[i - 2] | slots[i - 1] << 16);
    return start;
  }

  std::vector<std::byte> finish(Place root, std::span<const std::byte> old) {
    while ((here() - 8) % kAlignment) put(0);
    uint32_t identifier;
    std::memcpy(&identifier, "TFL3", sizeof identifier);
    put(identifier);
    point_at(root);
    std::ranges::reverse(words_);
    auto prefix = std::as_bytes(std::span(words_));
    std::vector<std::byte> file(prefix.begin(), prefix.end());
    file.insert(file.end(), old.begin(), old.end());
    return file;
  }

 private:
  static constexpr int kAlignment = 4096;  // Keeps whatever alignment the weights had.

  Place here() const { return -4 * std::ssize(words_); }
  Place put(uint32_t word) {
    words_.push_back(word);
    return here();
  }
  Place point_at(Place object) { return put(object - (here() - 4)); }

  std::vector<uint32_t> words_;
};

Prefix::Fields objects_of(File& file, Table table, int first, int last) {
  Prefix::Fields objects;
  for (int field = first; field <= last; ++field) {
    if (uint64_t position = table.find(field)) objects[field] = file.follow(position);
  }
  return objects;
}

std::vector<Prefix::Place> elements_of(File& file, Table table, int field) {
  auto list = table.vector<Table>(field);
  std::vector<Prefix::Place> places;
  for (uint32_t i = 0; i < list.size(); ++i) places.push_back(file.follow(list.position(i)));
  return places;
}

}  // namespace

std::vector<std::byte> with_copied_outputs(std::span<const std::byte> bytes, int index) {
  File file(bytes);
  Table root(file, file.follow(0));
  Table graph = root.vector<Table>(model::subgraphs)[index];
  auto codes = elements_of(file, root, model::codes);
  auto graphs = elements_of(file, root, model::subgraphs);
  auto tensors = elements_of(file, graph, subgraph::tensors);
  auto operators = elements_of(file, graph, subgraph::operators);
  std::set<int32_t> outputs;
  for (int32_t output : graph.vector<int32_t>(subgraph::outputs)) outputs.insert(output);

  // Each computed output gets a twin, which takes its place in the old operators.
  Prefix prefix;
  std::map<int32_t, int32_t> twins;
  for (Table operation : graph.vector<Table>(subgraph::operators)) {
    for (int32_t result : operation.vector<int32_t>(op::outputs)) {
      if (!outputs.contains(result) || !twins.emplace(result, tensors.size()).second) continue;
      tensors.push_back(tensors[result]);
      operators.push_back(
          prefix.table({{op::code, codes.size()}}, {{op::inputs, prefix.numbers({twins[result]})},
                                                    {op::outputs, prefix.numbers({result})}}));
    }
  }
  // Bitcast to the same type is the one copy that takes every type and needs no options.
  codes.push_back(prefix.table({{code::small_builtin, 127}, {code::builtin, kBitcast}}, {}));

  auto fields = objects_of(file, graph, subgraph::tensors, subgraph::name);
  fields[subgraph::tensors] = prefix.list(tensors);
  fields[subgraph::operators] = prefix.list(operators);
  graphs[index] = prefix.table({}, fields);
  fields = objects_of(file, root, model::codes, model::last_field);
  fields[model::codes] = prefix.list(codes);
  fields[model::subgraphs] = prefix.list(graphs);
  auto result = prefix.finish(
      prefix.table({{model::version, root.number<uint32_t>(model::version)}}, fields), bytes);

  uint64_t shift = result.size() - bytes.size();
  auto patch = [&](uint64_t position, auto value) {
    std::memcpy(&result[shift + position], &value, sizeof value);
  };
  for (Table operation : graph.vector<Table>(subgraph::operators)) {
    for (int field : {op::inputs, op::outputs}) {
      auto operands = operation.vector<int32_t>(field);
      for (uint32_t i = 0; i < operands.size(); ++i) {
        if (twins.contains(operands[i])) patch(operands.position(i), twins[operands[i]]);
      }
    }
  }
  // Large data is stored after the flatbuffer, and found by its distance from the file's start.
  auto relocate = [&](Table table, int field) {
    if (auto offset = table.number<uint64_t>(field); offset > 1) {
      patch(table.find(field), offset + shift);
    }
  };
  for (Table stored : root.vector<Table>(model::buffers)) relocate(stored, buffer::offset);
  for (Table each : root.vector<Table>(model::subgraphs)) {
    for (Table operation : each.vector<Table>(subgraph::operators)) {
      relocate(operation, op::large_options_offset);
    }
  }
  return result;
}

bool fits_weight_cache(std::span<const std::byte> bytes) {
  // The operators that pack their second operand, with any that follow.
  constexpr int kPacking[] = {kConv,        kDepthwiseConv, kFullyConnected, kTransposeConv,
                              kBatchMatmul, kPrelu,         kCustom};
  constexpr uint64_t kComputed = 0;

  File file(bytes);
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

VariablesHidden::VariablesHidden(std::shared_ptr<const Blob>& blob) {
  File file(blob->bytes());
  for (Table graph : Table(file, file.follow(0)).vector<Table>(model::subgraphs)) {
    for (Table each : graph.vector<Table>(subgraph::tensors)) {
      if (each.number<uint8_t>(tensor::is_variable))
        flags_.push_back(each.find(tensor::is_variable));
    }
  }
  if (flags_.empty()) return;
  blob = std::make_shared<Blob>(fcntl(blob->file().fd(), F_DUPFD_CLOEXEC, 0));
  bytes_ = blob->bytes();
  mark(false);
}

void VariablesHidden::mark(bool is_variable) const {
  for (uint64_t position : flags_) bytes_[position] = std::byte{is_variable};
}

}  // namespace asyncnnfw::litert
