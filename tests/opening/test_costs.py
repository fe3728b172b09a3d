"""What the timed batch sizes decide."""

import pytest

from asyncnnfw._opening.costs import Costs


@pytest.mark.parametrize("size", [2, 4])  # A GPU's sizes go from 1 straight to 4.
def test_a_model_that_loses_by_batching_gets_one_row_and_no_free_padding(size):
    costs = Costs(row_elements=100, seconds={1: 0.01, size: 0.02 * size})
    assert (costs.best_size(), costs.free_elements()) == (1, 0)
