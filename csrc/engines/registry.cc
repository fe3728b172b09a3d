#include "engines/registry.h"

#include "engines/armnn/adapter.h"
#include "engines/indices.h"
#include "support/process.h"

namespace asyncnnfw {
namespace {

Engine find_engine(const std::string& name) {
  if (name == "onert") return onert::engine();
  if (name == "litert") return litert::engine();
  if (name == "onnxruntime") return onnxruntime::engine();
  if (name == "openvino") return openvino::engine();
  if (name == "armnn") return armnn::engine();
  throw Error(ErrorKind::unsupported, "there is no engine called " + name);
}

}  // namespace

std::shared_ptr<Model> load_model(const std::string& engine, const ModelSpec& spec) {
  EngineUse use;
  try {
    return with_index_checks(find_engine(engine).load(spec), spec.settings);
  } catch (...) {
    throw current_error(ErrorKind::model);
  }
}

std::vector<Backend> list_backends(const std::string& engine, const Settings& settings) {
  EngineUse use;
  auto backends = find_engine(engine).backends;
  return backends ? backends(settings) : std::vector<Backend>{};
}

}  // namespace asyncnnfw
