// How many threads and rows runs get, on imagined machines. Runs take the time that a formula
// gives.
#include <algorithm>
#include <functional>
#include <map>
#include <random>

#include "check.h"
#include "scheduler/sizes.h"

using namespace asyncnnfw;

namespace {

using Cost = std::function<double(int threads)>;

// Work that divides evenly, where each further thread costs `each` seconds.
Cost divisible(double seconds, double each) {
  return [=](int threads) { return seconds / threads + each * (threads - 1); };
}

ThreadChooser doubling_to(int most) {
  std::vector<int> steps;
  for (int threads = 1; threads < most; threads *= 2) steps.push_back(threads);
  steps.push_back(most);
  return ThreadChooser(steps);
}

struct LoneCaller {
  ThreadChooser chooser;
  std::mt19937 random{0};
  std::map<int, int> runs;  // By their threads.
  double clock = 0;

  int run(int spare, const Cost& cost, int64_t bytes = 1000) {
    int threads = chooser.choose(bytes, spare);
    // One run in twenty is disturbed.
    double seconds = cost(threads) * (random() % 20 == 0 ? 3 : 1 + random() % 100 * 0.0005);
    chooser.record(bytes, spare, threads, seconds);
    ++runs[threads];
    clock += seconds;
    return threads;
  }

  // The threads that most of the next 2,000 runs get.
  int settle(int spare, const Cost& cost, int64_t bytes = 1000) {
    runs.clear();
    for (int i = 0; i < 2000; ++i) run(spare, cost, bytes);
    return std::ranges::max_element(runs, {}, [](auto& entry) { return entry.second; })->first;
  }
};

}  // namespace

TEST(a_lone_run_may_have_every_core_and_a_full_machine_gives_one_each) {
  for (int cpus : {2, 16, 64}) {
    CHECK(spare_threads(cpus, {}, 0) == cpus);
    CHECK(spare_threads(cpus, {}, 1) == cpus / 2);
    CHECK(spare_threads(cpus, {}, cpus - 1) == 1);
    CHECK(spare_threads(cpus, {.runs = 1, .threads = cpus}, 0) == 1);
    CHECK(spare_threads(cpus, {.runs = 3 * cpus, .threads = 3 * cpus}, 0) == 1);
  }
}

TEST(a_large_model_soon_takes_all_cores_and_loses_little_by_checking) {
  for (int cpus : {2, 6, 16, 64}) {
    LoneCaller caller{doubling_to(cpus)};
    Cost cost = divisible(0.5, 10e-6);
    for (int i = 0; i < 14; ++i) caller.run(cpus, cost);
    CHECK(caller.run(cpus, cost) == cpus);
    CHECK(caller.settle(cpus, cost) == cpus);
    CHECK(caller.runs[cpus] > 1900);
  }
}

TEST(a_middling_model_stops_where_threads_no_longer_pay) {
  for (int cpus : {16, 64}) {
    LoneCaller caller{doubling_to(cpus)};
    CHECK(caller.settle(cpus, divisible(2e-3, 100e-6)) == 4);
    CHECK(!caller.runs.contains(32));
  }
}

TEST(a_tiny_model_never_gets_a_second_thread) {
  LoneCaller caller{doubling_to(64)};
  caller.settle(64, divisible(40e-6, 0));
  CHECK(caller.runs.size() == 1 && caller.runs[1] == 2000);
}

TEST(a_model_that_cannot_use_threads_keeps_to_one) {
  LoneCaller caller{doubling_to(16)};
  CHECK(caller.settle(16, [](int) { return 0.01; }) == 1);
  CHECK(caller.runs[1] > 1900);
}

TEST(threads_that_the_user_has_set_never_change) {
  LoneCaller caller{ThreadChooser({4})};
  for (int spare : {1, 4, 64}) CHECK(caller.settle(spare, divisible(0.5, 0)) == 4);
}

TEST(short_and_long_inputs_are_judged_apart) {
  LoneCaller caller{doubling_to(16)};
  CHECK(caller.settle(16, divisible(50e-6, 20e-6), 10) == 1);
  CHECK(caller.settle(16, divisible(50e-3, 20e-6), 10000) == 16);
  CHECK(caller.run(16, divisible(50e-6, 20e-6), 10) == 1);
}

TEST(it_gives_way_to_another_process_and_comes_back) {
  LoneCaller caller{doubling_to(16)};
  Cost free = divisible(0.1, 10e-6),
       crowded = [&](int n) { return free(std::min(n, 4)) * (n > 4 ? 2 : 1); };
  CHECK(caller.settle(16, free) == 16);
  CHECK(caller.settle(16, crowded) == 4);
  caller.settle(16, free);
  CHECK(caller.settle(16, free) == 16);
}

TEST(sessions_with_a_caller_each_divide_the_cores) {
  for (auto [cpus, sessions] : {std::pair{2, 2}, {16, 2}, {16, 4}, {64, 2}, {64, 8}}) {
    std::vector<LoneCaller> callers(sessions, {doubling_to(cpus)});
    std::vector<int> threads(sessions);
    Cost cost = divisible(0.5, 10e-6);
    callers[0].settle(cpus, cost);  // It has had the machine to itself.
    CpuUse use;
    int even = 0;
    for (LoneCaller& caller : callers) caller.clock = 0;
    for (int turn = 0; turn < 2000; ++turn) {
      size_t next = std::ranges::min_element(callers, {}, &LoneCaller::clock) - callers.begin();
      use = {use.runs - (threads[next] > 0), use.threads - threads[next]};
      int spare = spare_threads(cpus, use, 0);
      threads[next] = callers[next].run(spare, cost);
      CHECK(threads[next] == 1 || use.threads + threads[next] <= cpus);
      use = {use.runs + 1, use.threads + threads[next]};
      even += threads[next] == cpus / sessions;
    }
    CHECK(even > 1700);
  }
}

namespace {

// Serves full batches whose time is `start` and `each` for every row. Returns the commonest limit.
int64_t usual_limit(SizeChooser& chooser, double start, double each) {
  std::map<int64_t, int> counts;
  for (int batch = 0; batch < 4000; ++batch) {
    int64_t rows = chooser.limit();
    chooser.record({.rows = rows, .elements = 10 * rows, .seconds = start + each * rows});
    counts[rows] += batch >= 2000;
  }
  auto [limit, count] = *std::ranges::max_element(counts, {}, [](auto& it) { return it.second; });
  CHECK(count > 1900);
  return limit;
}

}  // namespace

TEST(the_limit_on_batches_follows_what_pays_wherever_it_starts) {
  for (int64_t first : {2, 8, 64}) {
    SizeChooser chooser({.merge = true, .max_rows = 64, .first_limit = first});
    CHECK(usual_limit(chooser, 1e-5, 1e-7) == 64);  // Nearly all of a run's cost is its start.
    SizeChooser flat({.merge = true, .max_rows = 64, .first_limit = first});
    CHECK(usual_limit(flat, 0, 1e-3) == 2);
    SizeChooser slow({.merge = true, .max_rows = 64, .first_limit = first, .seconds = 0.02});
    CHECK(usual_limit(slow, 0.01, 0.01) == 8);  // More would pay, but keep callers waiting.
  }
}

TEST(a_limit_that_the_user_set_is_kept) {
  SizeChooser chooser({.merge = true, .max_rows = 48});
  CHECK(usual_limit(chooser, 0, 1e-3) == 48);
}
