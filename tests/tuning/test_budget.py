from asyncnnfw._tuning.budget import Budget


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_measuring_leaves_time_to_open_the_other_set_ups():
    budget = Budget(10, clock := Clock())
    clock.now = 1
    budget.note_overhead("a", 1)
    assert budget.measuring_seconds(still_to_open=4) == 1
    assert budget.measuring_seconds(still_to_open=0) == 9


def test_a_set_up_that_cannot_open_in_time_is_not_begun_and_counts_towards_the_advice():
    budget = Budget(10, clock := Clock())
    budget.note_overhead("a", 3)
    clock.now = 8
    assert budget.affords("b") and not budget.affords("a")
    for _ in range(4):
        budget.note_missed("a")
    assert 10 + 4 * 3 < budget.needed() < 2 * (10 + 4 * 3)
