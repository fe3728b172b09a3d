// The guard of an accelerator, before a fake device whose faults each test chooses.
#include <cmath>
#include <functional>
#include <random>

#include "check.h"
#include "fixtures.h"

namespace asyncnnfw {
namespace {

// Doubles its input, as the CPU does, and then lets `spoil` change the result.
struct Device : FakeRunner {
  using Spoil = std::function<void(const Shape&, std::span<int32_t>)>;
  Device(Bench& bench, Spoil spoil) : FakeRunner(bench), spoil(std::move(spoil)) {}

  void run(std::span<const TensorView> inputs, std::span<Tensor> outputs,
           std::stop_token stop) override {
    FakeRunner::run(inputs, outputs, stop);
    const Shape& shape = inputs[0].shape;
    spoil(shape, {reinterpret_cast<int32_t*>(outputs[0].view().data), shape.elements()});
  }
  Spoil spoil;
};

void saturate(const Shape&, std::span<int32_t> values) {
  for (int32_t& value : values) value = std::min(value, 1000);
}

std::shared_ptr<DeviceGuard> guard_of(Bench* cpu, int rows_to_trust = 1, bool compiles = true) {
  GuardConfig config{.device = "npu", .rules = {{}}, .rows_to_trust = rows_to_trust};
  config.rows_after_fault = 4, config.compiles_shapes = compiles;
  if (cpu) config.cpu = std::make_unique<FakeRunner>(*cpu);
  return std::make_shared<DeviceGuard>(config);
}

struct Guarded {
  explicit Guarded(Device::Spoil spoil, bool has_cpu = true, int rows = 1, bool compiles = true)
      : device(bench, spoil), guard(guard_of(has_cpu ? &cpu : nullptr, rows, compiles)) {}

  // Whether the caller got its own result, and not an error. It never gets another.
  bool answers(Caller&& caller) {
    Request& request = *caller.request;
    layout.measure(request);
    request.outputs.resize(1);
    Slice slice{caller.request, 0, request.rows};
    try {
      guard->run({layout,
                  device,
                  &Runner::run,
                  {},
                  request.inputs,
                  request.outputs,
                  {&slice, 1},
                  request.rows,
                  true});
    } catch (const Error&) {
      return false;
    }
    request.ended = true;
    CHECK(caller.has_own_result());
    return true;
  }
  size_t comparisons() { return std::exchange(cpu.runs, {}).size(); }

  BatchLayout layout = test_layout();
  Bench bench, cpu;
  Device device;
  std::shared_ptr<DeviceGuard> guard;
};

TEST(only_a_new_shape_or_range_is_compared) {
  Guarded it(saturate);
  CHECK(it.answers({1, 2, 40}) && it.comparisons() == 1);
  CHECK(it.answers({1, 2, 41}) && it.comparisons() == 0);
  CHECK(it.answers({1, 3, 33}) && it.comparisons() == 1);
  CHECK(it.answers({1, 2, 300}) && it.comparisons() == 1);
  CHECK(it.answers({1, 2, 301}) && it.comparisons() == 0);
  CHECK(it.answers({1, 2, 100}) && it.comparisons() == 1);  // It lies between two known ranges.
  CHECK(!it.answers({1, 2, 900}) && !it.answers({1, 2, 900}));
}

TEST(a_range_is_trusted_after_enough_rows_and_a_fault_takes_that_back) {
  Guarded it(saturate, true, 3);
  std::vector<size_t> counts;
  for (int first : {400, 400, 505, 400, 400, 400, 400, 400}) {
    CHECK(it.answers({1, 1, first}) == (first == 400));
    counts.push_back(std::min<size_t>(it.comparisons(), 1));
  }
  CHECK(counts == std::vector<size_t>{1, 1, 1, 1, 1, 1, 1, 0});
}

TEST(a_fault_is_not_charged_to_what_other_rows_share) {
  Guarded it(saturate);
  CHECK(!it.answers({1, 2, 900}) && it.answers({1, 2, 40}) && it.comparisons() > 0);
  CHECK(it.answers({1, 2, 41}) && it.comparisons() == 0);
  CHECK(!it.answers({1, 2, 5000}) && it.comparisons() > 0);
  CHECK(it.answers({1, 2, 41}) && it.comparisons() == 0);
}

TEST(peaks_come_to_cover_steady_traffic_but_not_a_feature_that_grows) {
  // In each, the quiet values are one feature or one channel.
  struct Case {
    Shape shape;
    size_t stride, count;
  };
  for (Case each : {Case{{1, 16}, 1, 16}, Case{{1, 1024}, 1, 1024}, Case{{1, 4, 8}, 1, 32},
                    Case{{1, 3, 20, 20}, 400, 3}, Case{{1, 20, 20, 3}, 1, 3}}) {
    Peaks peaks(256);
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    std::vector<float> values(each.shape.elements());
    TensorView row{DType::f32, each.shape, reinterpret_cast<std::byte*>(values.data())};
    int compared_late = 0;
    for (int turn = 0; turn < 3000; ++turn) {
      for (size_t i = 0; i < values.size(); ++i) {
        values[i] = normal(random) * (i / each.stride % each.count == 2 ? 1e-3f : 1);
      }
      if (peaks.covers(row, 0, 0)) continue;
      peaks.record(row, 0, 0, true);
      compared_late += turn >= 2000;
    }
    CHECK(compared_late < 20);
    std::ranges::fill(values, 0);
    values[2 * each.stride] = 0.5;
    peaks.record(row, 0, 0, true);  // One may agree by luck.
    CHECK(!peaks.covers(row, 0, 0));
    peaks.record(row, 0, 0, false);
    for (int turn = 0; turn < 100; ++turn) peaks.record(row, 0, 0, true);
    CHECK(!peaks.covers(row, 0, 0));
  }
}

TEST(a_lone_row_of_a_new_shape_is_compared) {
  Guarded it([](const Shape& shape, auto values) { values[0] += shape[1] == 5; });
  CHECK(it.answers({1, 4, 9}) && !it.answers({1, 5, 9}) && it.answers({1, 4, 9}));
}

TEST(a_shape_whose_batches_are_wrong_runs_row_by_row) {
  for (bool has_cpu : {false, true}) {
    Guarded it([](const Shape& shape, auto values) { values.back() += shape == Shape{2, 3}; },
               has_cpu);
    CHECK(it.answers({2, 3}) && it.answers({2, 5}));
    it.bench.runs.clear();
    CHECK(it.answers({2, 3}) && it.answers({2, 5}));
    CHECK(it.bench.runs == std::vector<Shape>{{1, 3}, {1, 3}, {2, 5}});
  }
}

TEST(copies_of_the_first_row_do_not_vouch_for_a_shape) {
  Guarded it([](const Shape&, auto values) { values.back() = values[0]; }, false);
  std::vector<bool> ran_once;
  for (int different : {1, 1, 2, 2, 1, 3, 3}) {
    Caller caller(3, 1);
    std::fill(caller.data.begin() + different, caller.data.end(), caller.data[0]);
    CHECK(it.answers(std::move(caller)));
    ran_once.push_back(std::exchange(it.bench.runs, {}).size() == 1);
  }
  CHECK(ran_once == std::vector<bool>{false, true, false, true, true, false, false});
}

TEST(endless_shapes_come_to_be_compared_by_their_kind_unless_each_is_compiled) {
  for (bool compiles : {false, true}) {
    Guarded it([](const Shape&, auto) {}, true, 1, compiles);
    for (int length = 1; length <= 1000; ++length) CHECK(it.answers({1, length}));
    size_t count = it.comparisons();
    CHECK(compiles ? count == 1000 : count < 200);
  }
}

TEST(only_the_request_that_the_device_gets_wrong_fails) {
  Bench bench, cpu;
  bench.held = true;
  PoolConfig config{.layout = test_layout(), .cpus = 4};
  config.devices.push_back({{.merge = true, .max_rows = 8, .pad = true}, {}, guard_of(&cpu, 32)});
  for (int i = 0; i < 2; ++i) {
    config.devices[0].runners.push_back(std::make_unique<Device>(bench, saturate));
  }
  auto pool = Pool::start(config);
  auto port = std::make_shared<CompletionPort>();
  std::deque<Caller> callers;
  for (int i = 0; i < 40; ++i) {
    RequestPtr request = callers.emplace_back(1 + i % 2, 1 + i % 3, i % 7 ? i : 600).request;
    request->port = port;
    pool->submit(request, INFINITY, false);
  }
  bench.release();
  pool->close(true);
  pool->join();
  wait_on(*port);
  for (int i = 0; i < 40; ++i) CHECK(callers[i].has_own_result() == (i % 7 != 0));
}

TEST(a_row_is_measured_by_its_finite_values) {
  std::vector<float> values(2 * 50, 2);
  values[3] = -7, values[49] = 5, values[60] = NAN, values[61] = -INFINITY, values[70] = 9;
  TensorView tensor{DType::f32, {2, 50}, reinterpret_cast<std::byte*>(values.data())};
  Extent first = extent_of(tensor, 0, 0), second = extent_of(tensor, 0, 1);
  CHECK(first.lowest == -7 && first.highest == 5 && !first.has_nan && !first.has_infinity);
  CHECK(std::abs(first.norm * first.norm - (48 * 4 + 49 + 25)) < 1e-3);
  CHECK(second.lowest == 0 && second.highest == 9 && second.has_nan && second.has_infinity);
  CHECK(extent_of(tensor, 1, 20).highest == 9 && extent_of(tensor, kNoAxis, 0).peak() == 9);

  std::vector<uint16_t> halves{0x3c00, 0xfbff, 0x7c00, 0x0001};
  Extent half = extent_of({DType::f16, {4}, reinterpret_cast<std::byte*>(halves.data())}, -1, 0);
  CHECK(half.highest == 1 && half.lowest == -65504 && half.has_infinity && !half.has_nan);
}

}  // namespace
}  // namespace asyncnnfw
