"""What the timed batch sizes decide."""

from types import SimpleNamespace

import numpy as np
import pytest

from asyncnnfw import InferenceError
from asyncnnfw._trials.costs import Costs, measure_costs


@pytest.mark.parametrize("size", [2, 4])  # A GPU's sizes go from 1 straight to 4.
def test_a_model_that_loses_by_batching_gets_one_row_and_no_free_padding(size):
    costs = Costs(row_elements=100, seconds={1: 0.01, size: 0.02 * size})
    assert (costs.best_size(), costs.free_elements()) == (1, 0)


class Trials:
    """Of a model that fails."""

    axes = SimpleNamespace(inputs=[0])

    def run(self, *_, **__):
        raise InferenceError("it must not be run")


ROW = [SimpleNamespace(inputs=[np.zeros((1, 4))])]


def test_a_slow_proved_model_is_not_run_again_to_learn_its_costs():
    costs = measure_costs(Trials(), ROW, [1, 2, 4, 8, 16], True, False, {1: 0.04, 2: 0.06})
    assert costs.seconds == pytest.approx({1: 0.04, 2: 0.06, 4: 0.1}) and costs.best_size() == 4


def test_a_model_that_fails_while_it_is_timed_has_no_costs():
    costs = measure_costs(Trials(), ROW, [1, 2], True, False)
    assert (costs.seconds, costs.failed_at) == ({}, 1)
