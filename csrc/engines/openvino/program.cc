#include "engines/openvino/program.h"

#include <condition_variable>
#include <cstring>
#include <list>
#include <shared_mutex>

#include "support/clock.h"

namespace asyncnnfw::openvino {
namespace {

// Seconds. Handing a shorter run to OpenVINO's own threads is not worth it.
constexpr double kLongRun = 300e-6;

// One of OpenVINO's infer requests. One thread at a time uses it.
class Call {
 public:
  Call(const Api& api, const Source& source, Compiled* compiled, std::atomic<uint64_t>& ended)
      : api_(api),
        source_(source),
        ended_(ended),
        request_(create(api_, kFailed, api_.free_request, api_.make_request, compiled)),
        bound_(source.used_inputs.size()) {
    api_.check(api_.set_callback(request_.get(), &on_end_));
  }

  // Returns whether its last run had the same shapes.
  bool bind(std::span<const TensorView> inputs) {
    bool same_shapes = bytes_ > 1;
    bytes_ = 1;
    for (size_t port = 0; port < bound_.size(); ++port) {
      const TensorView& input = inputs[source_.used_inputs[port]];
      bytes_ += input.bytes();
      same_shapes &= bound_[port].shape == input.shape;
      if (bound_[port].data == input.data && bound_[port].shape == input.shape) continue;
      bound_[port] = {};
      auto array =
          create(api_, kFailed, api_.free_array, api_.wrap_array, element_code(input.dtype),
                 Dims{input.shape.rank, input.shape.begin()}, input.data);
      api_.check(api_.set_input(request_.get(), port, array.get()));
      bound_[port] = input;
    }
    return same_shapes;
  }

  double expected_seconds() const { return best_seconds_ * std::max(1.0, bytes_ / best_bytes_); }

  // Leaves the run's place among those that have ended in `place`.
  std::optional<Error> infer(bool on_this_thread) noexcept try {
    Time start = Clock::now();
    place.reset();
    int status = on_this_thread ? api_.infer(request_.get()) : api_.start(request_.get());
    if (!on_this_thread && status == 0) status = api_.wait(request_.get());
    take_place(this);
    api_.check(status);
    // Only the best time counts: a slow run may mean a busy machine, where handing the run to
    // another thread costs the most.
    if (double taken = seconds_between(start, Clock::now()); taken < expected_seconds()) {
      best_seconds_ = taken;
      best_bytes_ = bytes_;
    }
    return std::nullopt;
  } catch (...) {
    return current_error(kFailed);
  }

  void fetch(size_t index, Tensor& output) const {
    auto array = create(api_, kFailed, api_.free_array, api_.get_output, request_.get(),
                        source_.output_ports[index]);
    Dims dims{};
    // OpenVINO 2025.4 refuses to tell the shape of a scalar.
    int status = api_.array_shape(array.get(), &dims);
    if (status != kInvalidParameter) api_.check(status);
    std::unique_ptr<Dims, int (*)(Dims*)> owner(&dims, api_.free_dims);
    std::byte* target =
        output.allocate(source_.graph.outputs[index].dtype, Shape(dims.values, dims.rank));
    if (output.bytes() == 0) return;
    void* data = nullptr;
    api_.check(api_.array_data(array.get(), &data));
    std::memcpy(target, data, output.bytes());
  }

  std::optional<uint64_t> place;

 private:
  static void take_place(void* self) {
    Call& call = *static_cast<Call*>(self);
    if (!call.place) call.place = call.ended_++;
  }

  const Api& api_;
  const Source& source_;
  std::atomic<uint64_t>& ended_;
  const Callback on_end_{take_place, this};
  Owned<Request> request_;
  std::vector<TensorView> bound_;
  double bytes_ = 1, best_seconds_ = kLongRun, best_bytes_ = 1;
};

}  // namespace

// One compilation. OpenVINO has a copy of its graph for each stream, and does not tell which copy a
// run got. So a result counts only once each run that could have gone before it on the same copy is
// known to have succeeded. Those have ended earlier, because OpenVINO's one thread for callbacks
// reports each stream's runs in order. A run on the caller's thread has no callback, so it overlaps
// no other.
class Program::Build {
 public:
  Build(const Api& api, const Source& source, std::shared_ptr<Compiled> compiled)
      : api_(api), source_(source), compiled_(std::move(compiled)) {
    char* threads = nullptr;
    api_.compiled_property(compiled_.get(), "INFERENCE_NUM_THREADS", &threads);
    reports_failures_here_ = api_.take(threads) != "1";
  }

  // Returns false if another run has spoiled the build, so that this one proves nothing.
  bool run(std::span<const TensorView> inputs, std::span<Tensor> outputs, bool must_be_alone) {
    std::list<Call> borrowed = borrow();
    Call& call = borrowed.front();
    bool cannot_fail = call.bind(inputs) && source_.fails_only_on_shapes;
    bool may_run_here = reports_failures_here_ || cannot_fail;
    std::unique_lock alone(overlap_, std::defer_lock);
    std::shared_lock beside_others(overlap_, std::defer_lock);
    if (std::lock_guard in_turn(entrance_); must_be_alone) {
      alone.lock();
    } else if (!may_run_here || call.expected_seconds() >= kLongRun || !alone.try_lock()) {
      beside_others.lock();
    }
    if (spoiled) return false;
    std::optional<Error> error = call.infer(may_run_here && alone.owns_lock());
    if (!report(*call.place, error.has_value())) return false;
    if (error) throw Error(ErrorKind::costly, *error);
    for (size_t i = 0; i < outputs.size(); ++i) call.fetch(i, outputs[i]);
    std::lock_guard lock(mutex_);
    idle_.splice(idle_.begin(), borrowed);
    return true;
  }

  std::atomic<bool> spoiled{false};

 private:
  std::list<Call> borrow() {
    std::list<Call> borrowed;
    if (std::lock_guard lock(mutex_); !idle_.empty()) {
      borrowed.splice(borrowed.end(), idle_, idle_.begin());
    }
    if (borrowed.empty()) borrowed.emplace_back(api_, source_, compiled_.get(), ended_);
    return borrowed;
  }

  // Returns whether all the runs that ended before this one succeeded.
  bool report(uint64_t place, bool failed) noexcept {
    std::unique_lock lock(mutex_);
    reported_one_.wait(lock, [&] { return reported_ == place; });
    ++reported_;
    reported_one_.notify_all();
    return !spoiled.exchange(spoiled || failed);
  }

  const Api& api_;
  const Source& source_;
  const std::shared_ptr<Compiled> compiled_;
  // OpenVINO 2026.5, with one thread in all: if a run on the caller's thread fails, it reports
  // success, and the outputs are those of the run before.
  bool reports_failures_here_;
  std::shared_mutex overlap_;
  std::mutex entrance_;  // Held while waiting for `overlap_`, which would let others push in.
  std::atomic<uint64_t> ended_{0};
  std::mutex mutex_;  // Guards the rest, and each change of `spoiled`.
  std::condition_variable reported_one_;
  uint64_t reported_ = 0;
  std::list<Call> idle_;
};

Program::Program(const Api& api, const Source& source, Compile compile)
    : api_(api), source_(source), compile_(std::move(compile)) {
  sound_build();
}

std::shared_ptr<Program::Build> Program::sound_build() {
  std::lock_guard lock(mutex_);
  if (build_ && build_->spoiled) build_.reset();  // Its memory goes before the next takes its own.
  if (!build_) build_ = std::make_shared<Build>(api_, source_, compile_());
  return build_;
}

// After two interruptions the run has a build to itself, so that failures cannot starve it.
void Program::run(std::span<const TensorView> inputs, std::span<Tensor> outputs) try {
  for (int attempt = 0; !sound_build()->run(inputs, outputs, attempt >= 2);) ++attempt;
} catch (const Error& error) {
  if (error.kind() == ErrorKind::costly) sound_build();  // The request at fault does the waiting.
  throw;
}

}  // namespace asyncnnfw::openvino
