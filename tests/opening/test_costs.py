"""What is estimated at open. tests/native has the limit that a pool learns while it serves."""

import pytest
from support import onnx_models, tflite_models

from asyncnnfw import open_session
from asyncnnfw._trials.costs import Costs


@pytest.mark.parametrize("size", [2, 4])  # A GPU's sizes go from 1 straight to 4.
def test_a_model_that_loses_by_batching_gets_no_free_padding(size):
    assert Costs(row_elements=100, seconds={1: 0.01, size: 0.02 * size}).free_elements() == 0


@pytest.mark.asyncio
@pytest.mark.parametrize("model", [tflite_models.dense(), onnx_models.embedding()], ids=["a", "b"])
@pytest.mark.parametrize("brief", [0, 100])
async def test_the_largest_batch_does_not_depend_on_a_timing(model, brief, monkeypatch):
    monkeypatch.setattr("asyncnnfw._trials.costs._BRIEF", brief)
    async with open_session(model) as session:
        assert session.batching.max_size == 64
