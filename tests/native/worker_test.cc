// Pools whose runners are in a real worker process, which is this program with a fake engine.
#include <signal.h>
#include <unistd.h>

#include <filesystem>
#include <random>
#include <set>

#include "check.h"
#include "fixtures.h"
#include "worker/isolated.h"

using namespace asyncnnfw;

namespace {

// What the fake engine does about a value, besides doubling it.
enum : int32_t { kAbort = -100, kCorrupt = -200, kHang = -300, kWaitForStop = -400, kFail = -500 };
constexpr int32_t kYield = -600;  // The first time, it waits for the run that comes after it.

std::atomic<bool> corrupted{false};

// A file through which the two processes signal to each other.
std::filesystem::path beside_program(const char* suffix) {
  return std::filesystem::read_symlink("/proc/self/exe").concat(suffix);
}

class FragileRunner : public Runner {
  void run(std::span<const TensorView> inputs, std::span<Tensor> outputs,
           std::stop_token stop) override {
    std::span values(reinterpret_cast<const int32_t*>(inputs[0].data), inputs[0].shape.elements());
    auto has = [&](int32_t value) { return std::ranges::count(values, value) > 0; };
    if (corrupted || has(kAbort)) std::abort();
    if (has(kYield) && !std::filesystem::exists(beside_program(".stuck"))) {
      while (true) pause();
    }
    if (has(kHang) || has(kWaitForStop)) {
      std::fclose(std::fopen(beside_program(".stuck").c_str(), "w"));
      Bench never;
      std::unique_lock lock(never.mutex);
      never.changed.wait(lock, has(kHang) ? std::stop_token() : stop, [] { return false; });
    }
    if (has(kFail) || has(kWaitForStop)) throw Error(ErrorKind::input, "refused");
    if (has(kCorrupt)) corrupted = true;
    auto* out = reinterpret_cast<int32_t*>(outputs[0].allocate(DType::i32, inputs[0].shape));
    std::ranges::transform(values, out, [](int32_t value) { return 2 * value; });
  }
};

class FragileModel : public Model {
 public:
  FragileModel() { inputs = outputs = {{"x", "", DType::i32, {kDynamic, kDynamic}}}; }
  std::unique_ptr<Runner> make_runner() override { return std::make_unique<FragileRunner>(); }
};

struct Isolated {
  std::shared_ptr<CompletionPort> port = std::make_shared<CompletionPort>();
  std::deque<Caller> callers;
  std::shared_ptr<Pool> pool;

  // The model does not load while a file called `veto` exists.
  explicit Isolated(int workers, worker::Launch launch = {}, std::string veto = "",
                    bool merge = true) {
    ModelSpec spec{.blob = std::make_shared<Blob>(std::span<const std::byte>()),
                   .settings = {{"veto", veto}},
                   .runners = workers};
    launch.program = std::filesystem::read_symlink("/proc/self/exe");
    auto model = load_isolated("fake", spec, launch);
    PoolConfig config{.layout = test_layout(), .cpus = 4};
    config.devices.push_back({{.merge = merge, .max_rows = 8}});
    for (int i = 0; i < workers; ++i) config.devices[0].runners.push_back(model->make_runner());
    pool = Pool::start(config);
  }
  ~Isolated() {
    finish();
    port->close();
  }

  Caller& submit(int32_t value, int64_t rows = 1, int64_t length = 1) {
    Caller& caller = callers.emplace_back(rows, length, value);
    caller.request->port = port;
    pool->submit(caller.request, kNoLimit, false);
    return caller;
  }
  Caller& run(int32_t value) {
    Caller& caller = submit(value);
    while (!caller.request->ended) wait_on(*port);
    return caller;
  }
  void abandon_once_stuck(int32_t value) {
    std::filesystem::remove(beside_program(".stuck"));
    Caller& caller = submit(value);
    while (!std::filesystem::exists(beside_program(".stuck"))) std::this_thread::yield();
    pool->withdraw(*caller.request, Pool::Ending::cancelled);
  }
  void finish() {
    pool->close(true);
    pool->join();
  }
};

bool failed_with(const Caller& caller, const char* words) {
  const auto& error = caller.request->error;
  return error && std::string_view(error->what()).find(words) != std::string_view::npos;
}

}  // namespace

std::shared_ptr<Model> load_fake(const std::string&, const ModelSpec& spec) {
  if (std::filesystem::exists(spec.settings.at("veto"))) throw Error(ErrorKind::model, "vetoed");
  return std::make_shared<FragileModel>();
}

TEST(only_the_requests_that_kill_the_child_fail) {
  for (unsigned seed = 0; seed < 4; ++seed) {
    std::mt19937 random(seed);
    Isolated isolated(1 + seed);
    std::set<const Caller*> gone;
    for (int i = 0; i < 400; ++i) {
      int luck = random() % 100;
      int32_t value = luck < 2 ? kAbort : luck < 4 ? kFail : i;
      isolated.submit(value, value >= 0 && luck > 90 ? 20 : 1);
      if (random() % 10) continue;
      Caller& earlier = isolated.callers[random() % isolated.callers.size()];
      if (isolated.pool->withdraw(*earlier.request, Pool::Ending::cancelled)) gone.insert(&earlier);
    }
    isolated.finish();
    for (const Caller& caller : isolated.callers) {
      if (gone.contains(&caller)) continue;
      if (caller.data[0] == kAbort) CHECK(failed_with(caller, "SIGABRT"));
      if (caller.data[0] == kFail) CHECK(failed_with(caller, "refused"));
      if (caller.data[0] >= 0) CHECK(caller.has_own_result());
    }
  }
}

TEST(a_request_is_not_blamed_for_what_an_earlier_one_did_to_the_child) {
  Isolated isolated(2);
  CHECK(isolated.run(kCorrupt).has_own_result());
  CHECK(isolated.run(1).has_own_result());
  CHECK(isolated.pool->stats().crashes == 1);
  // Here they meet as suspects too, one after the other.
  for (int i = 0; i < 40; ++i) isolated.submit(i % 4 ? i : kCorrupt);
  isolated.finish();
  for (const Caller& caller : isolated.callers) CHECK(caller.has_own_result());
}

TEST(an_abandoned_run_is_stopped_or_else_killed) {
  Isolated patient(1);
  patient.abandon_once_stuck(kWaitForStop);
  CHECK(patient.run(1).has_own_result() && patient.pool->stats().crashes == 0);

  Isolated strict(3, {.grace = 0.05});
  strict.abandon_once_stuck(kHang);
  for (int i = 0; strict.pool->stats().crashes == 0 && i < 100'000; ++i) {
    CHECK(strict.run(i).has_own_result());
  }
  CHECK(strict.run(1).has_own_result() && strict.pool->stats().crashes == 1);
}

TEST(a_run_that_was_abandoned_while_it_waited_never_reaches_the_child) {
  ModelSpec spec{.blob = std::make_shared<Blob>(std::span<const std::byte>()),
                 .settings = {{"veto", ""}}};
  worker::Launch launch{.program = std::filesystem::read_symlink("/proc/self/exe"), .grace = 0};
  auto runner = load_isolated("fake", spec, launch)->make_runner();
  Caller endless(1, 1, kHang);
  Tensor output;
  std::stop_source stop;
  stop.request_stop();
  for (auto method : {&Runner::run, &Runner::run_suspect}) {
    try {
      (*runner.*method)(endless.request->inputs, {&output, 1}, stop.get_token());
    } catch (const Error&) {
    }
    CHECK(*runner->crashes() == 0);
  }
}

TEST(requests_fail_while_the_model_will_not_load_again_and_then_recover) {
  auto veto = beside_program(".veto");
  Isolated isolated(2, {}, veto);
  std::fclose(std::fopen(veto.c_str(), "w"));
  bool failed =
      failed_with(isolated.run(kAbort), "vetoed") && failed_with(isolated.run(1), "vetoed");
  std::filesystem::remove(veto);
  CHECK(failed && isolated.run(2).has_own_result());
}

TEST(a_request_that_has_crashed_is_not_run_again) {
  Isolated isolated(2);
  for (int i = 0; i < 200; ++i) {
    Caller &deadly = isolated.submit(kAbort), &good = isolated.run(i);
    while (!deadly.request->ended) wait_on(*isolated.port);
    CHECK(failed_with(deadly, "SIGABRT") && good.has_own_result());
  }
  CHECK(isolated.pool->stats().crashes <= 3);
}

TEST(a_request_that_has_crashed_is_given_another_chance_after_a_minute) {
  FakeClock clock;
  KnownFailures failures;
  Caller deadly(1, 4), same(1, 4), other(1, 4, 2);
  failures.add(*deadly.request, Error(ErrorKind::costly, "crashed"));
  clock.step(59);
  CHECK(failures.find(*same.request) && !failures.find(*other.request));
  clock.step(2);
  CHECK(!failures.find(*same.request));
}

TEST(only_a_request_that_runs_too_long_is_ended) {
  Isolated isolated(1, {.run_limit = 0.3});
  for (int32_t value : {1, int32_t{kHang}, 2, int32_t{kWaitForStop}, 3}) isolated.submit(value);
  isolated.finish();
  for (const Caller& caller : isolated.callers) {
    CHECK(caller.data[0] > 0 ? caller.has_own_result() : failed_with(caller, "max_run_seconds"));
  }
}

TEST(a_run_that_only_waits_for_an_endless_one_is_not_blamed) {
  Isolated isolated(2, {.run_limit = 0.2}, "", false);
  std::filesystem::remove(beside_program(".stuck"));
  Caller &waiting = isolated.submit(kYield), &endless = isolated.submit(kHang);
  isolated.finish();
  CHECK(waiting.has_own_result() && failed_with(endless, "max_run_seconds"));
}

TEST(a_heap_is_emptied_after_a_block_was_refused) {
  SharedHeap heap;
  std::byte* block = heap.take(1 << 20);
  heap.trim();
  CHECK(heap.offset_of(block));
  try {
    heap.take(size_t{1} << 55);
    CHECK(false);
  } catch (const std::bad_alloc&) {
  }
  heap.trim();
  CHECK(heap.epoch() == 1);
}

TEST(large_tensors_cross_in_the_heap_as_it_grows_and_is_trimmed) {
  Isolated isolated(2);
  for (int64_t length : {5000, 3, 9000, 9 << 20, 5000, 9 << 20, 70'000}) {
    for (int32_t value : {1, 2}) isolated.submit(value, 1, length);
    if (length == 9000) isolated.submit(kAbort, 1, length);
  }
  isolated.finish();
  for (const Caller& caller : isolated.callers)
    CHECK(caller.data[0] < 0 || caller.has_own_result());
}

TEST(a_garbled_message_is_noticed) {
  worker::Channel channel;
  Tensor tensor;
  std::fill_n(tensor.allocate(DType::u8, {3, 5}), 15, std::byte{1});
  std::mt19937 random(0);
  int noticed = 0;
  for (int round = 0; round < 2000; ++round) {
    worker::Writer{channel}(std::span<const Tensor>(&tensor, 1));
    channel.reserve(32)[random() % 32] = std::byte(random());
    if (round % 4 == 0) channel.signals().message_size = uint64_t{1} << random() % 64;
    try {
      for (const TensorView& view : worker::Reader(channel).next<std::vector<TensorView>>()) {
        CHECK(view.bytes() <= channel.message().size());
      }
    } catch (const worker::Garbled&) {
      ++noticed;
    }
  }
  CHECK(noticed > 1000 && noticed < 2000);
}
