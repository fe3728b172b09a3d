"""A model with an attention mask is padded if its graph proves that safe, and otherwise is not."""

import numpy as np
import pytest
from support import engines
from support.onnx_models import build, node
from support.pools import gathering, outcomes
from support.proofs import as_ir, as_ort, assert_stock_results

from asyncnnfw import BatchPolicy, InferenceError, open_session

pytestmark = pytest.mark.asyncio
random = np.random.default_rng(0)


SHORT, LONG = 20, 21  # The pool pads so little whatever it has timed.
LOWEST = np.finfo(np.float32).min
TOKENS = dict.fromkeys(["input_ids", "attention_mask"], (np.int64, ["n", "t"]))
CONSTANTS = {"one": np.float32(1), "nought": np.float32(0), "axes": [1], "zero": [0]}
CONSTANTS |= {"table": np.linspace(-1, 1, 9, dtype="f"), "five": np.int64(5), "back": [-1]}


def model_of(*nodes, inputs=TOKENS, **constants):
    """The nodes are given the tokens' values `x`, the `mask`, and their product `kept`."""
    nodes = [
        node("Cast", "attention_mask", "mask", to=1),
        node("Gather", "table input_ids", "x"),
        node("Mul", "x mask", "kept"),
        *nodes,
    ]
    used = {name for each in nodes for name in each.input}
    constants |= {name: value for name, value in CONSTANTS.items() if name in used}
    return build(nodes, inputs, {"y": ["n", 1]}, constants)


def attention(hidden=LOWEST, scores="x", **more):
    """A mask of zeros gives the padding as much weight as the tokens."""
    return model_of(
        node("Sub", "one mask", "off"),
        node("Mul", "off hidden", "bias"),
        node("Add", f"{scores} bias", "scores"),
        node("Softmax", "scores", "weights"),
        node("Mul", "weights x", "weighted"),
        node("ReduceSum", "weighted axes", "y"),
        hidden=np.float32(hidden),
        **more,
    )


def sentence(length, mask=1):
    return [random.integers(1, 9, (1, length)), np.resize(mask, (1, length))]


@pytest.mark.parametrize(
    ("policy", "padding"),
    [
        ({}, "proved"),
        ({"verify": "proof"}, "proved"),
        ({"pad": 0}, "proved"),
        ({"pad": {}}, None),
        ({"verify": False}, None),
        ({"verify": False, "pad": 0}, "trusted"),
    ],
)
async def test_a_mask_brings_padding_unless_that_is_forbidden(policy, padding):
    async with open_session(attention(), **gathering(2, **policy)) as session:
        lengths = (SHORT, LONG) * (1 if padding else 2)
        await assert_stock_results(session, attention(), list(map(sentence, lengths)))
        assert (session.batching.padding, session.batching.reason) == (padding, None)
        assert session.stats().mean_batch_size == 2
        assert (session.stats().padding_share > 0) == bool(padding)


@engines.each(engines.ONNX)
@pytest.mark.parametrize("convert", [None, as_ir, as_ort])
async def test_it_is_proved_in_each_format(target, convert, tmp_path):
    if convert is (as_ort if "openvino" in str(target) else as_ir):
        convert = None
    model = convert(attention(), tmp_path) if convert else attention()
    async with target.open(model, **gathering(2)) as session:
        assert session.batching.padding == "proved"
        await assert_stock_results(session, attention(), [sentence(SHORT), sentence(LONG)])


@pytest.mark.parametrize("mask", [0, [0, 1, 1], [1, -1, 1], [1, 2, 1]], ids=str)
async def test_a_mask_that_breaks_the_premise_is_never_padded(mask):
    requests = [sentence(SHORT, mask), sentence(LONG)] * 2
    async with open_session(attention(), **gathering(2)) as session:
        await assert_stock_results(session, attention(), requests)
        assert session.stats().padding_share == 0


WITH_SCORES = TOKENS | {"given": ["n", "t"]}


@pytest.mark.parametrize(("value", "padded"), [(-1e6, True), (LOWEST, False), (-np.inf, False)])
async def test_extreme_floats_are_never_padded(value, padded):
    model = attention(scores="given", inputs=WITH_SCORES)
    lengths = (SHORT, LONG) * (1 if padded else 2)
    requests = [[*sentence(n), np.full((1, n), value, np.float32)] for n in lengths]
    async with open_session(model, **gathering(2)) as session:
        await assert_stock_results(session, model, requests)
        assert (session.stats().padding_share > 0) == padded


async def test_minus_ten_thousand_is_enough_only_for_bounded_scores():
    async with open_session(attention(-10_000)) as session:
        assert session.batching.padding == "proved"
    unbounded = attention(-10_000, "given", inputs=WITH_SCORES)
    async with open_session(unbounded) as session:
        assert session.batching.padding is None and "Softmax" in session.batching.reason
    async with open_session(unbounded, batching=BatchPolicy(pad=0)) as session:
        assert (session.batching.padding, session.batching.reason) == ("tested", None)


LENGTH = node("Shape", "input_ids", "length", start=1)
TOTAL = node("ReduceSum", "kept axes", "total")
UNSAFE = {
    "Softmax ('weights') may give weight": attention(hidden=0),
    "ReduceSum ('y') sums along": model_of(node("ReduceSum", "x axes", "y")),
    "ReduceMean ('y') divides by the padded length": model_of(
        node("ReduceMean", "kept", "y", axes=[1])
    ),
    "ReduceMax ('y') picks along": model_of(node("ReduceMax", "kept", "y", axes=[1])),
    "Gather ('y') reads from the end": model_of(node("Gather", "x back", "y", axis=1)),
    "GatherElements ('y') reads from the end": model_of(
        node("ReduceSum", "attention_mask axes", "count"),
        node("Neg", "count", "place"),
        node("GatherElements", "x place", "y", axis=1),
    ),
    "Where ('y') uses the length as a number": model_of(
        LENGTH, TOTAL, node("Greater", "length five", "long"), node("Where", "long total one", "y")
    ),
    # The padding is 0 divided by 0, which no mask can remove.
    "ReduceSum ('y') sums along the padded": model_of(
        node("Div", "kept mask", "plain"),
        node("Mul", "plain mask", "again"),
        node("ReduceSum", "again axes", "y"),
    ),
}


@pytest.mark.parametrize(("reason", "model"), UNSAFE.items(), ids=UNSAFE)
async def test_the_operator_that_stops_the_proof_is_named(reason, model):
    async with open_session(model, **gathering(2)) as session:
        assert (session.batching.evidence, session.batching.padding) == ("proved", None)
        assert reason in session.batching.reason and "BatchPolicy(pad=0)" in session.batching.reason
        await assert_stock_results(session, model, [sentence(n) for n in (SHORT, LONG) * 2])


async def test_a_row_too_short_for_a_fixed_place_still_fails():
    model = model_of(node("Gather", "x third", "y", axis=1), third=[2])
    async with open_session(model, workers=1) as session:
        assert session.batching.padding == "proved"
        results = await outcomes(session, [sentence(n) for n in (3, 2, 4) * 20])
    assert [isinstance(each, InferenceError) for each in results] == [False, True, False] * 20


async def test_an_input_of_another_length_is_left_as_it_is():
    model = model_of(
        TOTAL,
        node("ReduceMean", "other", "mean", axes=[1]),
        node("Add", "total mean", "y"),
        inputs=TOKENS | {"other": ["n", "u"]},
    )
    async with open_session(model, **gathering(2)) as session:
        requests = [[*sentence(n), random.random((1, 2), np.float32)] for n in (SHORT, LONG)]
        await assert_stock_results(session, model, requests)
        assert session.batching.padding == "proved" and session.stats().padding_share > 0
