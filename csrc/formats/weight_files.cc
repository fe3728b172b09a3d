#include "formats/weight_files.h"

#include <map>
#include <string_view>
#include <utility>

#include "formats/tflite_schema.h"

namespace asyncnnfw {

using flatbuffer::damaged;

namespace onnx {
namespace {

// One field of a protocol buffer message. It has an integer, or else bytes.
struct Field {
  uint64_t number = 0, integer = 0;
  std::string_view bytes;
};
using Message = std::vector<Field>;

Message parse(std::string_view rest) {
  auto take = [&](uint64_t size) {
    if (size > rest.size()) damaged("a field runs past the end of its message");
    return std::exchange(rest, rest.substr(size)).substr(0, size);
  };
  auto varint = [&] {
    uint64_t value = 0, byte = 0x80;
    for (int shift = 0; byte >= 0x80 && shift < 64; shift += 7) {
      byte = static_cast<uint8_t>(take(1)[0]);
      value |= (byte & 0x7f) << shift;
    }
    return value;
  };
  Message fields;
  while (!rest.empty()) {
    uint64_t key = varint(), wire = key & 7;
    if (wire == 0) {
      fields.push_back({key >> 3, varint(), {}});
    } else if (wire == 2) {
      fields.push_back({key >> 3, 0, take(varint())});
    } else {
      take(wire == 1 ? 8 : 4);
    }
  }
  return fields;
}

// The last of a repeated field is the one that counts.
Field last(const Message& message, uint64_t number) {
  auto found = std::find_if(message.rbegin(), message.rend(),
                            [&](const Field& field) { return field.number == number; });
  return found == message.rend() ? Field() : *found;
}

enum class Kind { model, function, graph, node, attribute, sparse, tensor };

// The fields of onnx.proto that lead to a tensor.
struct Link {
  Kind from;
  uint64_t field;
  Kind to;
};
constexpr Link kLinks[] = {
    {Kind::model, 7, Kind::graph},       {Kind::model, 25, Kind::function},
    {Kind::function, 7, Kind::node},     {Kind::function, 11, Kind::attribute},
    {Kind::graph, 1, Kind::node},        {Kind::graph, 5, Kind::tensor},
    {Kind::graph, 15, Kind::sparse},     {Kind::node, 5, Kind::attribute},
    {Kind::attribute, 5, Kind::tensor},  {Kind::attribute, 10, Kind::tensor},
    {Kind::attribute, 6, Kind::graph},   {Kind::attribute, 11, Kind::graph},
    {Kind::attribute, 22, Kind::sparse}, {Kind::attribute, 23, Kind::sparse},
    {Kind::sparse, 1, Kind::tensor},     {Kind::sparse, 2, Kind::tensor}};
constexpr int kDeepest = 100;  // As deep as protocol buffers themselves go.

void note_external_data(const Message& tensor, std::set<std::string>& found) {
  constexpr int kExternalData = 13, kDataLocation = 14, kKey = 1, kValue = 2;
  if (last(tensor, kDataLocation).integer != 1) return;
  for (const Field& field : tensor) {
    if (field.number != kExternalData) continue;
    Message entry = parse(field.bytes);
    if (last(entry, kKey).bytes == "location") found.emplace(last(entry, kValue).bytes);
  }
}

// ONNX Runtime's EPContext operator may keep a graph that was compiled for an NPU in a file.
void note_compiled_graph(const Message& node, std::set<std::string>& found) {
  constexpr int kOpType = 4, kAttribute = 5, kName = 1, kInteger = 3, kText = 4;
  if (last(node, kOpType).bytes != "EPContext") return;
  bool embedded = true;
  std::string_view context;
  for (const Field& field : node) {
    if (field.number != kAttribute) continue;
    Message attribute = parse(field.bytes);
    std::string_view name = last(attribute, kName).bytes;
    if (name == "embed_mode") embedded = last(attribute, kInteger).integer != 0;
    if (name == "ep_cache_context") context = last(attribute, kText).bytes;
  }
  if (!embedded && !context.empty()) found.emplace(context);
}

void search(std::string_view bytes, Kind kind, int depth, std::set<std::string>& found) {
  if (depth > kDeepest) damaged("its graphs are nested too deeply");
  Message message = parse(bytes);
  if (kind == Kind::tensor) note_external_data(message, found);
  if (kind == Kind::node) note_compiled_graph(message, found);
  for (const Field& field : message) {
    for (auto [from, number, to] : kLinks) {
      if (from == kind && number == field.number) search(field.bytes, to, depth + 1, found);
    }
  }
}

}  // namespace

std::set<std::string> weight_files(std::span<const std::byte> file) {
  std::set<std::string> found;
  search({reinterpret_cast<const char*>(file.data()), file.size()}, Kind::model, 0, found);
  return found;
}

}  // namespace onnx

namespace tflite {
namespace {

using flatbuffer::Table;

// Each name of a file that holds a buffer, by the position of the offset that leads to it.
std::map<uint64_t, std::string> group_names(std::span<const std::byte> bytes) {
  constexpr int kGroups = 8, kExternalBuffers = 9, kGroupOfBuffer = 1, kName = 0;
  flatbuffer::File file(bytes);
  Table root(file, file.follow(0));
  std::map<uint64_t, std::string> names;
  for (Table stored : root.vector<Table>(kExternalBuffers)) {
    Table group = root.vector<Table>(kGroups)[stored.number<uint32_t>(kGroupOfBuffer)];
    if (!names.contains(group.find(kName))) names[group.find(kName)] = group.string(kName);
  }
  for (const auto& [position, name] : names) {
    if (name.empty()) damaged("it keeps weights in a file that has no name");
  }
  return names;
}

}  // namespace

std::set<std::string> weight_files(std::span<const std::byte> file) {
  std::set<std::string> found;
  for (const auto& [position, name] : group_names(file)) found.insert(name);
  return found;
}

std::vector<std::byte> with_weights_in(std::span<const std::byte> file, const std::string& folder) {
  if (file.size() >= INT32_MAX) {
    throw Error(ErrorKind::model, "a model with weight files must itself be under 2 GiB");
  }
  std::vector<std::byte> copy(file.begin(), file.end());
  for (const auto& [position, name] : group_names(file)) {
    // Offsets lead only forwards, so the new string goes at the end: its length, its text, a zero.
    std::string path = folder + "/" + name;
    size_t start = (copy.size() + 3) / 4 * 4;
    uint32_t offset = start - position, length = path.size();
    copy.resize(start + sizeof length + length + 1);
    std::memcpy(&copy[start], &length, sizeof length);
    std::memcpy(&copy[start + sizeof length], path.data(), length);
    std::memcpy(&copy[position], &offset, sizeof offset);
  }
  return copy;
}

void refuse_weight_files(std::span<const std::byte> file, const std::string& engine) {
  if (group_names(file).empty()) return;
  throw Error(ErrorKind::model, "the model keeps its weights in other files, where " + engine +
                                    " does not look; use engine='litert'");
}

}  // namespace tflite
}  // namespace asyncnnfw
