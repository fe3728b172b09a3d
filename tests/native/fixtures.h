// A model of one int32 input (rows, length) and one output of that shape, for scheduler tests.
#pragma once

#include <poll.h>

#include <numeric>

#include "scheduler/pool.h"

namespace asyncnnfw {

inline BatchLayout test_layout() {
  return {
      .inputs = {{.dtype = DType::i32, .shape = {kDynamic, kDynamic}, .axis = 0, .padded = true}},
      .outputs = {{"y", 0, {{1, {0, 1}}}, {1, 1}}},
      .splittable = true};
}

// A request with the memory that it borrows, which counts up from `first`.
struct Caller {
  std::vector<int32_t> data;
  RequestPtr request = std::make_shared<Request>();

  Caller(int64_t rows, int64_t length, int32_t first = 1) : data(rows * length) {
    std::iota(data.begin(), data.end(), first);
    request->inputs = {{DType::i32, {rows, length}, reinterpret_cast<std::byte*>(data.data())}};
  }

  bool has_own_result() const {
    if (!request->ended || request->error) return false;
    const Tensor& output = request->outputs.at(0);
    auto* values = reinterpret_cast<const int32_t*>(output.buffer.data());
    return output.shape == request->inputs[0].shape &&
           std::equal(data.begin(), data.end(), values, [](int x, int y) { return y == 2 * x; });
  }
};

// Stops the clock for as long as it lives. It stops in the future, so no timed wait runs out.
struct FakeClock {
  FakeClock() { Clock::stopped_at = after(Clock::now(), 3600); }
  ~FakeClock() { Clock::stopped_at = Time(); }
  static void step(double seconds) { Clock::stopped_at = after(Clock::now(), seconds); }
};

// What a test sees of its fake runners, and how it holds them up.
struct Bench {
  std::mutex mutex;
  std::condition_variable_any changed;
  bool held = false;
  std::vector<Shape> runs;
  std::vector<int32_t> first_values;

  void release() {
    std::lock_guard lock(mutex);
    held = false;
    changed.notify_all();
  }
  void wait_for_runs(size_t count) {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return runs.size() >= count; });
  }
};

// Doubles its input, and fails on a negative value.
class FakeRunner : public Runner {
 public:
  explicit FakeRunner(Bench& bench) : bench_(bench) {}

  void run(std::span<const TensorView> inputs, std::span<Tensor> outputs,
           std::stop_token stop) override {
    std::span values(reinterpret_cast<const int32_t*>(inputs[0].data), inputs[0].shape.elements());
    {
      std::unique_lock lock(bench_.mutex);
      bench_.runs.push_back(inputs[0].shape);
      bench_.first_values.push_back(values[0]);
      bench_.changed.notify_all();
      if (!bench_.changed.wait(lock, stop, [&] { return !bench_.held; })) {
        throw Error(ErrorKind::inference, "stopped");
      }
    }
    if (std::ranges::min(values) < 0) throw std::bad_alloc();
    auto* out = reinterpret_cast<int32_t*>(outputs[0].allocate(DType::i32, inputs[0].shape));
    std::ranges::transform(values, out, [](int32_t value) { return 2 * value; });
  }

 private:
  Bench& bench_;
};

inline std::shared_ptr<Pool> start_pool(Bench& bench, int workers, DevicePolicy policy,
                                        Limits limits = {}) {
  PoolConfig config{.layout = test_layout(), .limits = limits, .cpus = 4};
  config.devices.push_back({std::move(policy)});
  for (int i = 0; i < workers; ++i) {
    config.devices[0].runners.push_back(std::make_unique<FakeRunner>(bench));
  }
  return Pool::start(config);
}

// Blocks until something has arrived, as an event loop would.
inline std::vector<RequestPtr> wait_on(CompletionPort& port) {
  std::vector<RequestPtr> arrived;
  while (arrived.empty()) {
    pollfd watch{port.fd(), POLLIN, 0};
    poll(&watch, 1, -1);
    port.collect(arrived);
  }
  return arrived;
}

}  // namespace asyncnnfw
