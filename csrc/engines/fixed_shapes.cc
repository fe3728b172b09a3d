#include "engines/fixed_shapes.h"

#include <filesystem>

#include "engines/direct.h"

namespace asyncnnfw {
namespace {

namespace fs = std::filesystem;

std::string text_of(const Shapes& shapes) {
  std::string text;
  for (const Shape& shape : shapes) text += (text.empty() ? "" : ", ") + shape.text();
  return text;
}

// FNV-1a of the sizes, since a model can have too many inputs for a name that spells them out.
// These names are stored in users' files, so they must never change. A model with guards on its
// indices has another output, so its forms have other names.
std::string file_name(const Shapes& shapes, bool is_guarded) {
  uint64_t hash = 0xcbf29ce484222325 + is_guarded;
  for (const Shape& shape : shapes) {
    std::string text = ";";
    for (int64_t size : shape) text += std::to_string(size) + ",";
    for (uint8_t letter : text) hash = (hash ^ letter) * 0x100000001b3;
  }
  return std::to_string(hash);
}

}  // namespace

std::shared_ptr<const Blob> compiled_file(const Settings& settings, const Shapes& shapes,
                                          const std::function<void(const std::string&)>& write) {
  if (!settings.contains("compiled_in")) return nullptr;
  std::string path =
      settings.at("compiled_in") + "/" + file_name(shapes, settings.contains("index_guard"));
  if (!fs::exists(path)) {
    if (!settings.contains("export")) return nullptr;
    std::string unfinished = path + ".unfinished";
    fs::remove(unfinished);  // A process that crashed may have left it.
    write(unfinished);
    fs::rename(unfinished, path);
  }
  return make_blob(Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC), path.c_str()).fd());
}

Error import_failure() {
  std::string cause = current_error(ErrorKind::model).what();
  return {ErrorKind::unsupported,
          "its compiled form does not load, and may be for another chip or another version of the "
          "engine; compile it again here (" +
              cause + ")"};
}

Error compile_failure(const Shapes& shapes) {
  Error error = current_error(ErrorKind::inference);
  if (error.kind() == ErrorKind::unsupported) return error;
  // Other shapes may yet compile, so this does not condemn the model.
  return {ErrorKind::inference,
          "cannot compile the model for inputs of shape " + text_of(shapes) + ": " + error.what()};
}

}  // namespace asyncnnfw
