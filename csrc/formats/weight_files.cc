#include <map>

#include "formats/tflite.h"
#include "formats/tflite_schema.h"

namespace asyncnnfw::tflite {
namespace {

using flatbuffer::damaged;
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

}  // namespace asyncnnfw::tflite
