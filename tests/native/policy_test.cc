// The batch policy, stepped by hand with no threads and no clock.
#include "check.h"
#include "fixtures.h"

using namespace asyncnnfw;
using namespace std::chrono_literals;

namespace {

using Parts = std::vector<std::pair<int, int64_t>>;  // Each request's number, and its rows.

struct Scene {
  DevicePolicy policy{.merge = true, .max_rows = 8};
  BatchLayout layout = test_layout();
  std::deque<Caller> callers;
  RequestQueue queue;
  Choice choice;

  Request& add(int64_t rows, int64_t length = 4, int64_t priority = 0, int32_t first = 1) {
    RequestPtr request = callers.emplace_back(rows, length).request;
    if (layout.mask) {
      std::ranges::fill(callers.back().data, 1);
      callers.back().data[0] = first;
    }
    CHECK(layout.measure(*request));
    request->priority = priority;
    request->turn = callers.size() - 1;
    queue.push(request);
    return *request;
  }

  Parts next(Clock::duration now = {}, int free_workers = 1) {
    choose(queue, layout, policy, Time(now), free_workers, false, choice);
    Parts parts;
    for (auto [request, rows] : choice.parts) {
      parts.emplace_back(request->turn, rows);
      request->last_taken = Time(now);
      queue.take(*request, rows);
    }
    return parts;
  }
};

}  // namespace

TEST(an_idle_worker_takes_a_lone_request_at_once) {
  Scene scene;
  scene.add(1);
  CHECK(scene.next() == Parts{{0, 1}});
  CHECK(scene.next().empty());
}

TEST(the_limit_counts_rows_and_a_large_request_is_split) {
  Scene scene;
  for (int rows : {10, 2, 10}) scene.add(rows);
  CHECK(scene.next() == Parts{{0, 8}});
  CHECK(scene.next() == Parts{{0, 2}, {1, 2}});
  CHECK(scene.next() == Parts{{2, 8}});
  CHECK(scene.next() == Parts{{2, 2}});
}

TEST(small_requests_that_have_waited_go_ahead_of_a_split_one_but_do_not_starve_it) {
  Scene scene;
  for (int rows : {100, 90, 30, 1}) scene.add(rows);
  scene.add(1, 4, -1);
  CHECK(scene.next(1ms) == Parts{{0, 8}});
  CHECK(scene.next(49ms) == Parts{{0, 8}});
  CHECK(scene.next(50ms) == Parts{{2, 8}});
  scene.add(8).arrival = Time(51ms);
  CHECK(scene.next(200ms) == Parts{{3, 1}, {4, 1}});
  for (int rows : {8, 8, 6}) CHECK(scene.next(200ms) == Parts{{2, rows}});
  CHECK(scene.queue.rows() == 84 + 90 + 8);
  CHECK(scene.next(201ms) == Parts{{0, 8}});
  CHECK(scene.next(202ms) == Parts{{5, 8}});
}

TEST(rows_that_may_interact_are_never_split) {
  Scene scene;
  scene.layout.splittable = false;
  scene.add(10);
  CHECK(scene.next() == Parts{{0, 10}});
}

TEST(without_padding_only_equal_shapes_meet_and_the_oldest_leads) {
  Scene scene;
  for (int length : {3, 5, 5, 3, 5}) scene.add(1, length);
  CHECK(scene.next() == Parts{{0, 1}, {3, 1}});
  CHECK(scene.next() == Parts{{1, 1}, {2, 1}, {4, 1}});
}

TEST(padding_joins_near_lengths_within_its_budget) {
  Scene scene;
  scene.policy.pad = true;
  for (int length : {100, 10, 98, 300, 101}) scene.add(1, length);
  CHECK(scene.next() == Parts{{0, 1}, {4, 1}, {2, 1}});
  CHECK(scene.next() == Parts{{1, 1}});
}

TEST(padding_that_costs_less_than_a_run_is_free) {
  Scene scene;
  scene.policy.pad = true;
  scene.policy.free_elements = 15;
  for (int length : {3, 18, 40}) scene.add(1, length);
  CHECK(scene.next() == Parts{{0, 1}, {1, 1}});
}

TEST(padding_up_to_an_engine_length_is_not_held_against_a_batch) {
  Scene scene;
  scene.policy.pad = true;
  scene.policy.lengths = {32, 256};
  for (int length : {2, 200, 31, 33, 9}) scene.add(1, length);
  CHECK(scene.next() == Parts{{0, 1}, {4, 1}, {2, 1}});
  CHECK(scene.next() == Parts{{1, 1}, {3, 1}});
}

TEST(long_rows_make_smaller_batches) {
  Scene scene;
  scene.policy.max_seconds = 0.25;
  scene.policy.element_seconds = {0.001};
  for (int length : {100, 100, 100, 400, 400, 10, 10, 10}) scene.add(1, length);
  for (size_t size : {2, 1, 1, 1, 3}) CHECK(scene.next().size() == size);
}

TEST(a_request_whose_mask_begins_with_zero_is_never_padded) {
  Scene scene;
  scene.policy.pad = true;
  scene.policy.free_elements = 100;
  scene.layout.mask = 0;
  for (auto [length, first] : {std::pair{4, 1}, {4, 0}, {5, 1}, {3, 0}, {6, 1}}) {
    scene.add(1, length, 0, first);
  }
  CHECK(scene.next() == Parts{{0, 1}, {1, 1}});
  CHECK(scene.next() == Parts{{2, 1}, {4, 1}});
  CHECK(scene.next() == Parts{{3, 1}});
}

TEST(a_request_of_a_length_that_the_proof_leaves_out_is_never_padded) {
  Scene scene;
  scene.policy.pad = true;
  scene.policy.free_elements = 100;
  scene.layout.paddable_lengths = {{{0, 1}, 3, 5}};
  for (int length : {4, 2, 3, 6, 5}) scene.add(1, length);
  CHECK(scene.next() == Parts{{0, 1}, {2, 1}, {4, 1}});
  CHECK(scene.next() == Parts{{1, 1}});
}

TEST(higher_priority_goes_first_then_arrival) {
  Scene scene;
  for (int priority : {0, -1, 5, 0, 5}) scene.add(1, 4, priority);
  CHECK(scene.next() == Parts{{2, 1}, {4, 1}, {0, 1}, {3, 1}, {1, 1}});
}

TEST(an_expired_request_is_never_chosen) {
  Scene scene;
  Request& late = scene.add(1);
  late.deadline = Time(1ms);
  scene.add(1);
  CHECK(scene.next(1ms) == Parts{{1, 1}});
  CHECK(scene.choice.expired == std::vector{&late});
}

TEST(max_delay_waits_until_its_end_or_a_full_batch) {
  Scene scene;
  scene.policy.max_delay = 0.5;
  scene.add(1);
  CHECK(scene.next(499ms).empty() && scene.choice.ready_at == Time(500ms));
  CHECK(scene.next(500ms).size() == 1);
  scene.add(7), scene.add(1);
  CHECK(scene.next().size() == 2);
}

TEST(free_workers_divide_the_queue) {
  Scene scene;
  for (int i = 0; i < 6; ++i) scene.add(1);
  CHECK(scene.next({}, 2).size() == 3);
}

TEST(a_batch_is_cut_to_an_engine_size_unless_filler_is_cheap) {
  Scene scene;
  scene.policy.sizes = {1, 2, 4, 8};
  for (int i = 0; i < 7; ++i) scene.add(1);
  CHECK(scene.next().size() == 4);
  scene.policy.free_elements = 4;
  CHECK(scene.next().size() == 3 && scene.policy.filled(3) == 4);
}

TEST(the_search_for_company_is_bounded) {
  Scene scene;
  scene.add(1, 3);
  for (int i = 0; i < 1000; ++i) scene.add(1, 4);
  scene.add(1, 3);
  CHECK(scene.next() == Parts{{0, 1}});
}
