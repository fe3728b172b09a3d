#include "engines/registry.h"

#include "engines/armnn/plugin.h"
#include "engines/litert/litert.h"
#include "engines/onert/adapter.h"
#include "engines/onnxruntime/onnxruntime.h"
#include "engines/openvino/adapter.h"
#include "support/process.h"

namespace asyncnnfw {
namespace {

Engine find_engine(const std::string& name) {
  if (name == "onert") return {onert::load, nullptr};
  if (name == "litert") return {litert::load, nullptr};
  if (name == "onnxruntime") return {onnxruntime::load, onnxruntime::backends};
  if (name == "openvino") return openvino::engine();
  if (name == "armnn") return arm::engine();
  throw Error(ErrorKind::unsupported, "there is no engine called " + name);
}

}  // namespace

std::shared_ptr<Model> load_model(const std::string& engine, const ModelSpec& spec) {
  EngineUse use;
  try {
    return find_engine(engine).load(spec);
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
