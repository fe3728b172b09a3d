// What each step of a generator computes, with no threads and no model.
#include <string>

#include "check.h"
#include "generation/policy.h"

using namespace asyncnnfw::generation;

namespace {

constexpr Method kInPlace{Sharing::padded_right, true, true};

struct Slots {
  Method method = kInPlace;
  std::vector<asyncnnfw::generation::SlotState> slots = {};

  void add(int64_t held, int64_t pending, int64_t priority = 0) {
    slots.emplace_back();
    join(slots, slots.size() - 1, priority);
    slots.back().held = held;
    slots.back().pending = pending;
  }

  // The next steps: "a64" is a piece of the first slot's prompt, and "ab" a token for two slots.
  std::string next(int count) {
    std::string steps;
    while (count-- > 0) {
      Step step = choose_step(slots, method);
      move_line(slots, step);
      for (int slot : step.slots) {
        steps += 'a' + slot;
        slots[slot].held += step.tokens;
        slots[slot].pending = std::max<int64_t>(slots[slot].pending - step.tokens, 1);
      }
      if (step.tokens > 1) steps += std::to_string(step.tokens);
      if (count > 0) steps += ' ';
    }
    return steps;
  }
};

}  // namespace

TEST(a_long_prompt_goes_in_pieces_between_the_steps_of_others) {
  Slots slots;
  slots.add(10, 1);
  slots.add(0, 150);
  CHECK(slots.next(7) == "b64 a b64 a b22 ab ab");
}

TEST(short_prompts_go_first_until_they_add_up_to_a_piece) {
  Slots slots;
  slots.add(10, 1);
  for (int length : {30, 1, 40, 20}) slots.add(0, length);
  CHECK(slots.next(6) == "b30 c d40 abcd e20 abcde");
}

TEST(a_long_prompt_lets_a_later_one_by) {
  Slots slots;
  slots.add(0, 1000);
  slots.add(0, 10);
  CHECK(slots.next(7) == "a64 a64 a64 a64 b10 a64 b");
}

TEST(the_prompt_of_the_higher_priority_goes_first) {
  Slots slots;
  slots.add(0, 20);
  slots.add(0, 330, 1);
  CHECK(slots.next(7) == "b64 b64 b64 b64 b64 b10 a20");
}

TEST(a_paused_slot_is_left_out) {
  Slots slots;
  slots.add(10, 0);
  CHECK(choose_step(slots.slots, slots.method).slots.empty());
  slots.add(20, 1);
  CHECK(slots.next(2) == "b b");
}

TEST(streams_that_cannot_share_take_turns) {
  for (Sharing sharing : {Sharing::none, Sharing::equal_lengths}) {
    Slots slots{{sharing, false, true}};
    for (int held : {10, 50, 10}) slots.add(held, 1);
    slots.add(0, 200);
    CHECK(slots.next(5) == (sharing == Sharing::none ? "d64 a b c d64" : "d64 ac b d64 ac"));
  }
}

TEST(one_long_stream_does_not_pad_all_the_others_where_padding_is_copied) {
  for (Method method : {kInPlace, Method{Sharing::padded_left, false, true}}) {
    Slots slots{method};
    for (int held : {30, 40, 50, 4000}) slots.add(held, 1);
    CHECK(slots.next(3) == (method.in_place ? "abcd abcd abcd" : "abc cd abc"));
  }
}

TEST(a_model_that_takes_no_pieces_gets_its_prompt_whole) {
  Slots slots{{Sharing::padded_left, false, false}};
  slots.add(10, 1);
  slots.add(0, 150);
  CHECK(slots.next(2) == "b150 ab");
}
