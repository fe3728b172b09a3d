// The pool with real threads and a fake engine.
#include <random>

#include "check.h"
#include "fixtures.h"

using namespace asyncnnfw;
using SubmitResult = Pool::SubmitResult;
using Ending = Pool::Ending;

namespace {

constexpr double kNoTimeout = INFINITY;

// A pool whose only worker is held inside a first request.
struct Held {
  Bench bench{.held = true};
  std::shared_ptr<CompletionPort> port = std::make_shared<CompletionPort>();
  std::deque<Caller> callers;
  std::shared_ptr<Pool> pool;

  explicit Held(Limits limits = {}, DevicePolicy policy = {.merge = true, .max_rows = 8})
      : pool(start_pool(bench, 1, policy, limits)) {
    submit(1);
    bench.wait_for_runs(1);
  }
  ~Held() {
    finish();
    port->close();
  }

  SubmitResult submit(int32_t first, double timeout = kNoTimeout, bool deferred = false) {
    RequestPtr request = callers.emplace_back(1, 4, first).request;
    request->port = port;
    request->deferred = deferred;
    return pool->submit(request, timeout, false);
  }
  void finish() {
    bench.release();
    pool->close(true);
    pool->join();
  }
};

}  // namespace

TEST(requests_that_queue_up_share_a_run) {
  Held held;
  for (int i = 0; i < 8; ++i) CHECK(held.submit(10 * i) == SubmitResult::queued);
  held.finish();
  CHECK(held.bench.runs == std::vector<Shape>{{1, 4}, {8, 4}});
  CHECK(wait_on(*held.port).size() == 9);
  for (Caller& caller : held.callers) CHECK(caller.has_own_result());
}

TEST(the_engine_sees_only_its_lengths_unless_a_request_fails_at_one) {
  Held held({}, {.merge = true, .max_rows = 8, .pad = true, .lengths = {2, 6}});
  held.submit(10), held.submit(-9);
  held.finish();
  CHECK(held.bench.runs == std::vector<Shape>{{1, 6}, {2, 6}, {1, 6}, {1, 6}, {1, 4}});
  for (int i = 0; i < 3; ++i) CHECK(held.callers[i].has_own_result() == (i != 2));
}

TEST(one_bad_request_fails_alone_at_a_bounded_cost) {
  Held held;
  for (int i = 0; i < 8; ++i) held.submit(i == 5 ? -9 : 10 * i);
  held.finish();
  for (int i = 0; i < 9; ++i) CHECK(held.callers[i].has_own_result() == (i != 6));
  CHECK(held.callers[6].request->error->what() == std::string("out of memory"));
  CHECK(held.bench.runs.size() == 1 + 1 + 2 * 3);
}

TEST(a_fixed_batch_is_filled) {
  Held held({}, {.merge = true, .max_rows = 8, .sizes = {8}});
  for (int i = 0; i < 3; ++i) held.submit(10 * i);
  held.finish();
  CHECK(held.bench.runs == std::vector<Shape>{{8, 4}, {8, 4}});
  for (Caller& caller : held.callers) CHECK(caller.has_own_result());
}

TEST(expired_and_withdrawn_requests_never_start) {
  Held held;
  held.submit(20, 0);
  held.submit(30);
  CHECK(held.pool->withdraw(*held.callers[2].request, Ending::cancelled));
  CHECK(held.pool->stats().queued == 1);
  held.finish();
  CHECK(held.bench.runs.size() == 1);
  CHECK(held.callers[1].request->error->kind() == ErrorKind::deadline);
}

TEST(a_run_that_nobody_wants_is_stopped_and_the_next_is_not) {
  Held held;
  held.submit(20);
  held.pool->withdraw(*held.callers[0].request, Ending::cancelled);
  held.bench.wait_for_runs(2);
  held.finish();
  CHECK(held.callers[1].has_own_result());
}

TEST(a_full_queue_rejects_or_lets_in_by_turn) {
  Held strict({.requests = 1, .reject = true});
  CHECK(strict.submit(2) == SubmitResult::queued && strict.submit(3) == SubmitResult::full);

  Held patient({.bytes = 16});
  CHECK(patient.submit(2) == SubmitResult::queued);
  for (int first : {3, 4}) CHECK(patient.submit(first) == SubmitResult::waiting);
  patient.finish();
  CHECK(patient.bench.first_values == std::vector{1, 2, 3, 4});
}

TEST(closing_without_drain_fails_only_what_has_not_started) {
  Held held({.requests = 2});
  held.submit(2), held.submit(3, kNoTimeout, true), held.submit(4);
  held.pool->close(false);
  CHECK(held.submit(5) == SubmitResult::closed);
  held.finish();
  CHECK(held.callers[0].has_own_result());
  for (int i : {1, 2, 3}) CHECK(held.callers[i].request->error->kind() == ErrorKind::closed);
}

TEST(closing_without_drain_finishes_a_request_that_has_partly_run) {
  Bench bench{.held = true};
  auto pool = start_pool(bench, 1, {.merge = true, .max_rows = 8});
  auto port = std::make_shared<CompletionPort>();
  Caller split(20, 4), waiting(1, 4);
  split.request->port = waiting.request->port = port;
  pool->submit(split.request, kNoTimeout, false);
  bench.wait_for_runs(1);
  pool->submit(waiting.request, kNoTimeout, false);
  pool->close(false);
  bench.release();
  pool->join();
  port->close();
  CHECK(split.has_own_result() && waiting.request->error->kind() == ErrorKind::closed);
}

TEST(a_slow_run_of_a_quick_model_does_not_hold_up_other_workers) {
  Bench bench;
  auto port = std::make_shared<CompletionPort>();
  auto pool = start_pool(bench, 2, {.merge = true, .max_rows = 8});
  std::deque<Caller> callers;
  for (size_t runs = 1; runs <= 102; ++runs) {
    if (runs == 101) {
      std::lock_guard lock(bench.mutex);
      bench.held = true;
    }
    callers.emplace_back(1, 4).request->port = port;
    pool->submit(callers.back().request, kNoTimeout, false);
    bench.wait_for_runs(runs);
  }
  bench.release();
  pool->close(true);
  pool->join();
  port->close();
  for (Caller& caller : callers) CHECK(caller.has_own_result());
}

namespace {

// How many of 60 lone requests go to the slower of two devices.
uint64_t lone_requests_on(size_t slow, bool timed_at_open) {
  struct Timed : FakeRunner {
    Timed(Bench& bench, double seconds) : FakeRunner(bench), seconds(seconds) {}
    void run(std::span<const TensorView> in, std::span<Tensor> out, std::stop_token stop) override {
      FakeClock::step(seconds);
      FakeRunner::run(in, out, stop);
    }
    double seconds;
  };
  FakeClock clock;
  Bench bench;
  PoolConfig config{.layout = test_layout()};
  for (size_t device : {0, 1}) {
    double seconds = device == slow ? 2 : 1;
    config.devices.push_back({{.seconds = timed_at_open ? seconds : 0}});
    config.devices.back().runners.push_back(std::make_unique<Timed>(bench, seconds));
  }
  auto pool = Pool::start(config);
  auto port = std::make_shared<CompletionPort>();
  for (int i = 0; i < 60; ++i) {
    while (!pool->is_at_rest()) std::this_thread::yield();
    Caller caller(1, 4);
    caller.request->port = port;
    pool->submit(caller.request, kNoTimeout, false);
    wait_on(*port);
    caller.request->wait_for_readers();
  }
  pool->close(true);
  pool->join();
  return pool->stats().devices[slow].completed;
}

}  // namespace

TEST(lone_requests_go_to_the_quickest_device) {
  for (size_t slow : {0, 1}) CHECK(lone_requests_on(slow, true) == 0);
}

TEST(devices_that_were_not_timed_are_ranked_by_their_runs) {
  for (size_t slow : {0, 1}) {
    uint64_t on_slow = lone_requests_on(slow, false);
    CHECK(on_slow >= 4 && on_slow < 10);
  }
}

namespace {

// The current pool, which a reload replaces as Session.reload does.
struct Service {
  std::mutex mutex;
  std::shared_ptr<Pool> pool;
  std::atomic<uint64_t> accepted{0};
  std::atomic<bool> closed{false};

  std::shared_ptr<Pool> current() {
    std::lock_guard lock(mutex);
    return pool;
  }
};

// One event loop's worth of random callers. Each frees its input the moment that it may.
void run_callers(Service& service, unsigned seed) {
  struct Entry {
    Caller caller;
    std::shared_ptr<Pool> pool;
  };
  std::mt19937 random(seed);
  auto port = std::make_shared<CompletionPort>();
  std::map<Request*, Entry> live;
  while (!service.closed || !live.empty()) {
    for (int burst = service.closed ? 0 : random() % 12; burst > 0; --burst) {
      Entry entry{{random() % 6 ? 1 : 1 + int64_t(random() % 20), 1 + int64_t(random() % 5),
                   random() % 16 ? int(random() % 1000) : -1},
                  service.current()};
      RequestPtr request = entry.caller.request;
      request->port = port;
      request->priority = random() % 3;
      request->deferred = random() % 4 == 0;
      SubmitResult result =
          entry.pool->submit(request, random() % 8 ? kNoTimeout : 1e-4, burst > 1);
      if (result == SubmitResult::closed) continue;
      CHECK(result <= SubmitResult::invited);
      ++service.accepted;
      if (result == SubmitResult::invited) entry.pool->supply(*request);
      if (result == SubmitResult::queued_quietly) entry.pool->nudge();
      live.emplace(request.get(), std::move(entry));
    }
    if (!live.empty() && random() % 2) {
      auto entry = std::next(live.begin(), random() % live.size());
      if (entry->second.pool->withdraw(*entry->first, Ending::cancelled)) {
        entry->first->wait_for_readers();
        live.erase(entry);
      }
    }
    if (live.empty()) continue;
    for (RequestPtr& request : wait_on(*port)) {
      auto entry = live.find(request.get());
      if (entry == live.end()) {
        CHECK(request->deferred);  // Its invitation; no other request arrives twice or unwanted.
      } else if (!request->ended) {
        entry->second.pool->supply(*request);
      } else {
        request->wait_for_readers();
        const Caller& caller = entry->second.caller;
        if (request->error) {
          CHECK(request->error->kind() != ErrorKind::inference || caller.data[0] < 0);
        } else {
          CHECK(caller.data[0] >= 0 && caller.has_own_result());
        }
        live.erase(entry);
      }
    }
  }
  port->close();
}

}  // namespace

TEST(every_request_ends_once_while_cancel_reload_and_close_race_with_submit) {
  for (unsigned seed = 0; seed < 8; ++seed) {
    Bench bench;
    DevicePolicy policy{.merge = true, .max_rows = 8, .pad = seed % 2 == 0, .free_elements = 4};
    if (seed % 4 >= 2) policy.sizes = {1, 2, 4, 8};
    if (seed == 7) policy.max_delay = 1e-4;
    auto start = [&] { return start_pool(bench, 1 + seed % 3, policy, {.requests = 8}); };
    Service service{.pool = start()};
    std::vector<std::shared_ptr<Pool>> pools;
    {
      std::vector<std::jthread> loops;
      for (unsigned i = 0; i < 3; ++i)
        loops.emplace_back(run_callers, std::ref(service), 3 * seed + i);
      for (int reloads = 1; reloads <= 5; ++reloads) {
        bench.wait_for_runs(400 * reloads);
        pools.push_back(service.current());
        if (reloads < 5) {
          auto next = start();
          std::lock_guard lock(service.mutex);
          service.pool = next;
        }
        pools.back()->close(reloads < 5 || seed % 2);
        pools.back()->join();
      }
      service.closed = true;
    }
    uint64_t ended = 0;
    for (auto& pool : pools) {
      Stats stats = pool->stats();
      ended += stats.devices[0].completed + stats.failed + stats.cancelled;
    }
    CHECK(ended == service.accepted);
  }
}
