// When workers rest and wake, stepped by hand with no threads and no clock.
#include "scheduler/wakeups.h"

#include <random>

#include "check.h"

using namespace asyncnnfw;
using namespace std::chrono_literals;
using enum Wakeups::State;

namespace {

constexpr Backlog kEmpty, kOne{.requests = 1}, kDeep{.requests = 6400, .full_batches = 100};
constexpr Time kStart;

// Workers that are all asleep, on a model whose batches take `seconds`. The last wakes first.
Wakeups at_rest(size_t workers, double seconds, int cpus = 4) {
  Wakeups wakeups(std::vector(workers, true), cpus);
  wakeups.record_run(seconds);
  for (size_t i = 0; i < workers; ++i) CHECK(wakeups.sleep(i, kStart, kNever, kEmpty) == kNever);
  return wakeups;
}

size_t put_to_work(Wakeups& wakeups, Time now = kStart + 1s) {
  size_t worker = wakeups.announce(kOne).value();
  wakeups.end_rest(worker, now);
  wakeups.begin_batch(worker);
  return worker;
}

}  // namespace

TEST(a_request_wakes_the_worker_that_slept_last_and_no_other) {
  Wakeups wakeups = at_rest(3, 1e-3);
  CHECK(!wakeups.announce(kEmpty));
  CHECK(wakeups.announce(kOne) == 2);
  CHECK(!wakeups.announce(kDeep));
  wakeups.end_rest(2, kStart);
  wakeups.begin_batch(2);
  CHECK(wakeups.announce(kOne) == 1);
}

TEST(a_quick_model_gets_a_second_worker_only_for_a_deep_queue) {
  Wakeups wakeups = at_rest(2, 1e-6);
  put_to_work(wakeups);
  CHECK(wakeups.announce(kOne) == 0);
  wakeups.end_rest(0, kStart);
  CHECK(wakeups.sleep(0, kStart, kNever, kEmpty) == kStart + 1ms);
  CHECK(wakeups.state(0) == standing_by);
  CHECK(!wakeups.announce(kOne));
  CHECK(wakeups.announce(kDeep) == 0);
}

TEST(a_spinning_worker_is_called_before_a_sleeper_is_woken) {
  Wakeups wakeups = at_rest(2, 1e-3);
  size_t worker = put_to_work(wakeups);
  wakeups.end_batch(worker);
  CHECK(wakeups.spin(worker, kStart, kNever) == kStart + 150us);
  CHECK(wakeups.announce(kDeep) == worker);
  CHECK(wakeups.state(worker) == called);
  CHECK(!wakeups.announce(kDeep));
}

TEST(spinning_stops_when_it_did_not_pay_and_resumes_when_it_would_have) {
  Wakeups wakeups({true}, 2);
  CHECK(wakeups.spin(0, kStart, kNever));
  wakeups.end_rest(0, kStart + 150us);
  for (auto [gap, spins] : {std::pair{10000us, false}, {100us, true}}) {
    CHECK(!wakeups.spin(0, kStart, kNever));
    wakeups.sleep(0, kStart, kNever, kEmpty);
    wakeups.end_batch(put_to_work(wakeups, kStart + gap));
    CHECK(wakeups.spin(0, kStart, kNever).has_value() == spins);
  }
}

TEST(spinning_leaves_a_core_for_the_loop_and_each_busy_worker) {
  CHECK(!Wakeups({true}, 1).spin(0, kStart, kNever));
  Wakeups wakeups({true, true}, 2);
  wakeups.begin_batch(0);
  CHECK(!wakeups.spin(1, kStart, kNever));
}

TEST(a_slower_device_never_spins_and_wakes_last) {
  Wakeups wakeups({true, false}, 4);
  CHECK(!wakeups.spin(1, kStart, kNever));
  for (size_t worker : {0, 1}) wakeups.sleep(worker, kStart, kNever, kEmpty);
  CHECK(wakeups.announce(kOne) == 0);
}

TEST(a_burst_is_held_back_until_it_is_announced) {
  Wakeups wakeups = at_rest(1, 1e-6);
  wakeups.hold_back();
  CHECK(wakeups.held_back());
  CHECK(wakeups.announce(kOne) == 0 && !wakeups.held_back());
}

TEST(the_invariants_hold_after_any_events) {
  std::mt19937 random(1);
  for (size_t workers : {1, 2, 5}) {
    Wakeups wakeups(std::vector(workers, true), 4);
    for (int step = 0; step < 100000; ++step) {
      Time now = kStart + step * 20us;
      size_t worker = random() % workers;
      Backlog backlog = std::array{kEmpty, kOne, kDeep}[random() % 3];
      if (random() % 3 == 0) {
        wakeups.announce(backlog);
        size_t coming = 0;
        for (auto state : {looking, called, waking, standing_by}) coming += wakeups.count(state);
        CHECK(backlog.requests == 0 || coming > 0 || wakeups.count(busy) == workers);
      } else if (wakeups.state(worker) == busy) {
        wakeups.record_run(step / 1000 % 2 ? 1e-6 : 1e-3);
        wakeups.end_batch(worker);
      } else if (wakeups.state(worker) != looking) {
        wakeups.end_rest(worker, now);
      } else if (backlog.requests > 0) {
        wakeups.begin_batch(worker);
      } else if (!wakeups.spin(worker, now, kNever)) {
        bool has_timer = wakeups.sleep(worker, now, kNever, backlog) != kNever;
        CHECK(!has_timer || wakeups.count(asleep) + 1 < workers);
      }
      CHECK(wakeups.count(spinning) + wakeups.count(called) <= 1);
      CHECK(wakeups.count(standing_by) <= 1);
    }
    while (wakeups.rouse_any()) continue;
    CHECK(wakeups.count(asleep) + wakeups.count(standing_by) + wakeups.count(spinning) == 0);
  }
}
