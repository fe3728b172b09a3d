"""A model with an attention mask is padded unless the user, or the trial, says otherwise."""

import numpy as np
import pytest
from support.onnx_models import build, node
from support.pools import gathering
from support.proofs import assert_stock_results

from asyncnnfw import open_session

pytestmark = pytest.mark.asyncio
random = np.random.default_rng(0)


def pooling(masked=True):
    """Attention over the tokens, in which a mask of zeros gives padding as much weight as them."""
    nodes = [
        node("Cast", "attention_mask", "mask", to=1),
        node("Sub", "mask one", "off"),
        node("Mul", "off large", "bias"),
        node("Gather", "table input_ids", "x"),
        node("Add", "x bias", "scores"),
        node("Softmax", "scores" if masked else "x", "weights"),
        node("Mul", "weights x", "weighted"),
        node("ReduceSum", "weighted axes", "y"),
    ]
    inputs = dict.fromkeys(["input_ids", "attention_mask"], (np.int64, ["n", "t"]))
    constants = {"one": np.float32(1), "large": np.float32(1000), "axes": [1]}
    return build(
        nodes, inputs, {"y": ["n", 1]}, constants | {"table": np.linspace(-1, 1, 9, dtype="f")}
    )


def sentence(length, mask=1):
    return [random.integers(1, 9, (1, length)), np.full((1, length), mask)]


@pytest.mark.parametrize(
    ("policy", "padded"),
    [
        ({}, True),
        ({"pad": {}}, False),
        ({"verify": "proof"}, False),
        ({"verify": "proof", "pad": 0}, True),
        ({"verify": False}, False),
    ],
)
async def test_a_mask_brings_padding_unless_that_is_forbidden(policy, padded):
    async with open_session(pooling(), **gathering(2, **policy)) as session:
        lengths = (3, 5) if padded else (3, 5, 3, 5)
        await assert_stock_results(session, pooling(), list(map(sentence, lengths)))
        assert session.batching.reason is None and session.stats().mean_batch_size == 2
        assert (session.stats().padding_share > 0) == padded


async def test_a_mask_of_zeros_is_never_padded():
    requests = [sentence(3, 0), sentence(5), sentence(3, 0), sentence(5)]
    async with open_session(pooling(), **gathering(2)) as session:
        await assert_stock_results(session, pooling(), requests)
        assert session.stats().padding_share == 0


async def test_a_model_that_ignores_its_mask_is_not_padded():
    async with open_session(model := pooling(masked=False), **gathering(2)) as session:
        assert session.batching.enabled and "padding is off" in session.batching.reason
        await assert_stock_results(session, model, [sentence(n) for n in (3, 5, 3, 5)])
