// What the scheduler needs from an inference runtime. Adapters report failure by throwing Error.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "support/buffer.h"
#include "support/error.h"
#include "support/platform.h"
#include "support/process.h"
#include "support/tensor.h"

namespace asyncnnfw {

// Made by the engine's module in asyncnnfw/_engines/: library paths, the backend that stands for
// the device, and the user's options, already checked.
using Settings = std::map<std::string, std::string>;

struct ModelSpec {
  std::shared_ptr<const Blob> blob;  // Keep it only for as long as the engine reads from it.
  std::string format;                // "tflite", "circle", "nnpackage", "onnx" or "ir".
  // A private folder with the weight files that the model names, or empty if it names none. For
  // "nnpackage" it holds the whole package, and `blob` is its first model. It outlives the runners.
  std::string folder;
  std::string signature;  // Empty for the file's first.
  int threads = 1;        // For each runner.
  Settings settings;
  int runners = 1;  // How many there will be, for an engine whose runners share their threads.
  std::shared_ptr<const Blob> weights = {};  // The .bin file of "ir".

  // The most that Runner::use_threads will be given, or 1 if it will not be called.
  int most_threads() const {
    auto found = settings.find("most_threads");
    return found == settings.end() ? 1 : std::stoi(found->second);
  }
};

using CrashCount = std::atomic<uint64_t>;

// One worker's means of running the model. It is used by one thread at a time, though not always
// the same one, and keeps alive whatever it needs of its Model.
class Runner {
 public:
  virtual ~Runner() = default;

  // Runs the model once.
  //
  // `inputs` are in the model's order, with its dtypes and ranks, in the memory of a Buffer. Their
  // shapes may differ from run to run, and from the declared shapes along the batch axis even
  // where that is static: an engine that cannot do that throws. Addresses tend to repeat.
  //
  // If the request gives optional inputs, more tensors follow: an int32 vector of their places in
  // Model::optional_inputs, and then each of them.
  //
  // The runner calls `allocate` on each of `outputs` with the true shape, before the run if the
  // engine can write straight into that memory, and must not touch it after returning.
  //
  // Once `stop` is requested nobody wants the result, and the runner may throw early. After any
  // failure it must be fit for the next run, and so must the model's other runners.
  virtual void run(std::span<const TensorView> inputs, std::span<Tensor> outputs,
                   std::stop_token stop) = 0;

  // A run for the thread that opens a session. Returns the seconds that it took.
  virtual double run_trial(std::span<const TensorView> inputs, std::span<Tensor> outputs) {
    EngineUse use;
    Time start = Clock::now();
    run(inputs, outputs, {});
    return seconds_between(start, Clock::now());
  }

  // Runs as `run` does, but writes each output whose entry in `places` has data there, which may
  // be an input's own memory. It throws if such an output would have another shape.
  virtual void run_into(std::span<const TensorView> inputs, std::span<const TensorView> places,
                        std::span<Tensor> outputs, std::stop_token stop) {
    throw Error(ErrorKind::unsupported, "the engine cannot write into a cache on this device");
  }

  // A runner in another process returns the heap in which that process sees a tensor with no copy.
  // From then on its outputs may be borrowed from there until its next run, and the caller trims
  // it.
  virtual SharedHeap* share_memory() { return nullptr; }

  // Lets later runs use so many threads, where the engine can do that without more copies of the
  // weights. It starts at 1.
  virtual void use_threads(int) noexcept {}

  // A runner in another process throws Crash from `run` if that process dies, which any run in it
  // may have caused. Each request is then given to this by itself. It runs the request where no
  // other can be the cause, so that whatever it throws is that request's own error.
  virtual void run_suspect(std::span<const TensorView> inputs, std::span<Tensor> outputs,
                           std::stop_token stop) {
    run(inputs, outputs, stop);
  }
  // The deaths of that process, which all of a model's runners share. Null if there is none.
  virtual std::shared_ptr<const CrashCount> crashes() const { return nullptr; }

  // A runner in another process calls this while it waits for that one. It must not throw.
  std::function<void()> meanwhile;
};

// How much it costs a runner to see a new input shape.
enum class Reshaping {
  cheap,   // Batches may have any size.
  cached,  // It keeps a plan for each of its last few shapes (8 or more): use powers of two.
  costly,  // Likewise, but each plan is slow to build or large, as on a GPU: use few sizes.
};

// A loaded model, which workers share.
class Model : public std::enable_shared_from_this<Model> {
 public:
  virtual ~Model() = default;
  virtual std::unique_ptr<Runner> make_runner() = 0;

  // In the file's graph order, and the same on every engine.
  std::vector<TensorSpec> inputs, outputs;
  std::vector<TensorSpec> optional_inputs;
  std::vector<std::string> signatures;  // All that the file names, in its order.
  Reshaping reshaping = Reshaping::cheap;
  std::vector<std::string> notes;  // What the engine said while loading, for the log.
};

// A device as an engine sees it.
struct Backend {
  std::string name;         // The engine's own name for it.
  std::string description;  // The hardware, if the engine tells.
};

struct Engine {
  std::shared_ptr<Model> (*load)(const ModelSpec& spec);
  // What the runtime finds on this machine. Null if only the Python side can know.
  std::vector<Backend> (*backends)(const Settings& settings);
};

// Engines have one status for every failure, so only their words tell failures apart.
inline bool mentions(std::string_view message, std::initializer_list<const char*> phrases) {
  return std::ranges::any_of(phrases,
                             [&](auto words) { return message.find(words) != message.npos; });
}

}  // namespace asyncnnfw
