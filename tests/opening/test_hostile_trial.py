"""Models whose graphs prove nothing: what the trial among hostile rows catches."""

import numpy as np
import pytest
from support import engines, onnx_models
from support.onnx_models import build, node
from support.proofs import assert_stock_results

from asyncnnfw import BatchPolicy, open_session
from asyncnnfw._proof import survey
from asyncnnfw._proof.rules.onnx import RULES

pytestmark = pytest.mark.asyncio
random = np.random.default_rng(0)
TESTED = BatchPolicy(verify="test")
X, Y = {"x": ["n", 4]}, {"y": ["n", 4]}
CONSTANTS = {"limit": np.float32(100), "nought": np.float32(0), "tiny": np.float32(1e-9)}
CONSTANTS |= {"huge": np.float32(1e6), "zero": [0]}


def model_of(*nodes, inputs=X, outputs=Y):
    used = {name for each in nodes for name in each.input}
    return build(nodes, inputs, outputs, {k: v for k, v in CONSTANTS.items() if k in used})


def over_all(reduction, source, result):
    return node(reduction, source, result, axes=[0])


@pytest.fixture(params=["unknown operators", "unreadable graph"])
def blind(request, monkeypatch):
    """The engine runs the model as ever, but the graph tells nothing of the steps that mix rows."""

    def unreadable(*_):
        raise ValueError("damaged")

    if request.param == "unreadable graph":
        monkeypatch.setattr(survey, "analyse", unreadable)
        return "the graph cannot be read"
    for kind in "ReduceMax", "ReduceMin", "ReduceMean", "DynamicQuantizeLinear", "CumSum", "Tanh":
        monkeypatch.delitem(RULES, kind)
    return "has no rule"


MIXING = {
    "a large neighbour": model_of(
        over_all("ReduceMax", "x", "top"),
        node("Sub", "top limit", "floor"),
        node("Max", "x floor", "y"),
    ),
    "a negative neighbour": model_of(
        over_all("ReduceMin", "x", "least"),
        node("Add", "least limit", "ceiling"),
        node("Min", "x ceiling", "y"),
    ),
    "a NaN neighbour": model_of(
        over_all("ReduceMean", "x", "mean"),
        node("IsNaN", "mean", "bad"),
        node("Where", "bad nought x", "y"),
    ),
    "a change below rounding": model_of(
        over_all("ReduceMean", "x", "mean"),
        node("Mul", "mean tiny", "nudge"),
        node("Add", "x nudge", "y"),
    ),
    "an outlier takes from the others": model_of(
        over_all("ReduceMin", "x", "least"),
        node("Greater", "x limit", "outlier"),
        node("Where", "outlier least x", "y"),
    ),
    "a gap is filled from the others": model_of(
        node("IsNaN", "x", "gap"),
        node("Where", "gap nought x", "known"),
        over_all("ReduceMean", "known", "mean"),
        node("Where", "gap mean x", "y"),
    ),
    "an outlier takes from its place": model_of(
        node("Mul", "x nought", "nothing"),
        node("Exp", "nothing", "units"),
        node("CumSum", "units zero", "place"),
        node("Greater", "x limit", "outlier"),
        node("Where", "outlier place x", "y"),
    ),
    "dynamic quantization": model_of(
        node("DynamicQuantizeLinear", "x", "q scale middle"), node("Cast", "q", "y", to=1)
    ),
    "large counts": model_of(
        node("Cast", "x", "real", to=1),
        over_all("ReduceMax", "real", "top"),
        node("Sub", "top limit", "floor"),
        node("Max", "real floor", "y"),
        inputs={"x": (np.int64, ["n", 4])},
    ),
}


@pytest.mark.parametrize("model", MIXING.values(), ids=MIXING)
async def test_mixing_that_the_graph_does_not_show_is_caught(blind, model):
    async with open_session(model, batching=TESTED) as session:
        assert (session.batching.enabled, session.batching.evidence) == (False, None)
        assert blind in session.batching.reason and "changes output 'y'" in session.batching.reason


@engines.each(engines.ONNX)
async def test_a_model_that_passes_is_tested_and_not_proved(blind, target):
    model = model_of(node("Tanh", "x", "y"))
    async with target.open(model, batching=TESTED) as session:
        assert (session.batching.evidence, session.batching.reason) == ("tested", None)
        await assert_stock_results(session, model, list(random.random((20, 1, 4), np.float32)))
    async with target.open(model) as session:
        assert (session.batching.enabled, session.batching.evidence) == (False, None)
        assert blind in session.batching.reason and "verify='test'" in session.batching.reason


@pytest.mark.parametrize(
    ("batching", "evidence"),
    [
        (True, "proved"),
        (BatchPolicy(verify="proof"), "proved"),
        (TESTED, "proved"),
        (BatchPolicy(verify=False), "trusted"),
        (False, None),
    ],
)
async def test_evidence_follows_what_was_asked(batching, evidence):
    async with open_session(onnx_models.dense(), batching=batching) as session:
        assert session.batching.evidence == evidence


async def test_operators_after_an_unknown_one_still_refuse(monkeypatch):
    monkeypatch.delitem(RULES, "Tanh")
    model = model_of(node("Tanh", "x", "bent"), node("Softmax", "bent", "y", axis=0))
    async with open_session(model, batching=TESTED) as session:
        assert session.batching.reason.startswith("Softmax ('y') normalizes across the rows")


async def test_large_values_do_not_hide_a_change_in_small_ones(blind):
    """The change depends on the size of the batch alone, so no neighbour shows it."""
    model = model_of(
        node("Mul", "x nought", "nothing"),
        node("Exp", "nothing", "units"),
        node("CumSum", "units zero", "place"),
        over_all("ReduceMax", "place", "count"),
        node("Mul", "x count", "small"),
        node("Mul", "x huge", "large"),
        node("Concat", "small large", "y", axis=1),
        outputs={"y": ["n", 8]},
    )
    async with open_session(model, batching=TESTED) as session:
        assert "changes output 'y': a value of" in session.batching.reason


async def test_an_output_that_never_responds_needs_examples(blind):
    nodes = [node("Tanh", "x", "y"), node("Equal", "x rare", "found")]
    outputs = Y | {"found": (bool, ["n", 4])}
    model = build(nodes, X, outputs, {"rare": np.float32(7.25)})
    async with open_session(model, batching=TESTED) as session:
        assert "output 'found' was the same for every trial input" in session.batching.reason
        assert "examples=" in session.batching.reason
    async with open_session(
        model, examples=[np.full((1, 4), 7.25, np.float32)], batching=TESTED
    ) as session:
        assert session.batching.evidence == "tested"
