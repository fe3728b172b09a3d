"""Racing set-ups on this machine."""

import re

import numpy as np
import pytest
from support import onnx_models, tflite_models
from support.onnx_models import build, node

from asyncnnfw import BatchPolicy, InputError, open_session, tune

pytestmark = pytest.mark.asyncio


async def test_the_winner_is_the_fastest_trial_and_its_options_open_a_session():
    model = tflite_models.dense()
    tuning = await tune(model, budget=6)
    kept = [trial for trial in tuning.trials if not trial.dropped]
    assert {"litert", "onert"} <= {trial.options["engine"] for trial in tuning.trials}
    assert tuning.inconclusive is None
    assert any("batching" in trial.options for trial in tuning.trials)
    assert tuning.best.requests_per_second == max(trial.requests_per_second for trial in kept)
    async with open_session(model, **tuning.options) as session:
        assert session.engine == tuning.options["engine"]


async def test_a_latency_limit_that_nothing_meets_has_no_winner():
    tuning = await tune(onnx_models.dense(), budget=1, max_p99=1e-9, engine="onnxruntime")
    assert tuning.best is tuning.options is None
    assert "p99" in tuning.trials[0].dropped and tuning.trials[0].callers == 1
    assert {trial.options["engine"] for trial in tuning.trials} == {"onnxruntime"}


async def test_a_set_up_whose_answers_disagree_is_dropped():
    model = build([node("Softmax", "x", "y", axis=0)], {"x": ["n", 4]}, {"y": ["n", 4]})
    on_trust = BatchPolicy(verify=False, max_size=8, max_delay=1)
    tuning = await tune(model, budget=1, engine="onnxruntime", workers=1, batching=on_trust)
    assert "disagrees" in tuning.trials[0].dropped and tuning.best is None


async def test_a_model_with_a_scalar_input_needs_examples():
    model = onnx_models.identity(np.int64, ())
    with pytest.raises(InputError, match="examples"):
        await tune(model, budget=1)
    assert (await tune(model, budget=0.5, examples=[[3], [4]])).best.requests_per_second > 0


async def test_a_race_that_compared_nothing_is_inconclusive_and_says_what_budget_would_do():
    tuning = await tune(tflite_models.dense(), budget=1e-3)
    assert sum(not trial.dropped for trial in tuning.trials) == 1
    assert re.fullmatch(
        r"only 1 of \d+ set-ups .* budget of about \d+ seconds .*", tuning.inconclusive
    )
