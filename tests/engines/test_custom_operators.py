"""ONNX Runtime's custom operator libraries, with the one in onnxruntime-extensions."""

import asyncio

import numpy as np
import pytest
from support import ml_models
from support.needs import missing
from support.onnx_models import node

from asyncnnfw import BatchPolicy, InputError, ModelError, UnsupportedError, open_session

pytestmark = pytest.mark.asyncio
DOMAIN = "ai.onnx.contrib"
TESTED = BatchPolicy(verify="test")
TEXT = (str, ["n"])
UPPER = ml_models.build(
    [node("StringUpper", "x", "y", domain=DOMAIN)], {"x": TEXT}, {"y": TEXT}, domains=[DOMAIN]
)


@pytest.fixture
def options():
    try:
        from onnxruntime_extensions import get_library_path
    except ImportError:
        missing("onnxruntime-extensions is not installed")
    return {"custom_op_libraries": [get_library_path()]}


@pytest.mark.parametrize("isolation", ["thread", "process"])
async def test_a_custom_operator_runs_and_is_tested_for_batching(options, isolation):
    words = [f"word {i}" for i in range(50)]
    async with open_session(
        UPPER, engine_options=options, isolation=isolation, batching=TESTED
    ) as session:
        assert session.batching.evidence == "tested"
        results = await asyncio.gather(*(session.run([[word]]) for word in words))
    assert [y.item() for (y,) in results] == [word.upper() for word in words]


async def test_a_tokenizer_that_pads_to_the_longest_row_does_not_batch(options, tmp_path):
    vocabulary = '{"a": 0, "b": 1, "Ġ": 2, "ab": 3, "<|endoftext|>": 4}'
    tokenize = node("GPT2Tokenizer", "x", "ids", domain=DOMAIN, vocab=vocabulary, merges="a b\n")
    outputs = {"ids": (np.int64, ["n", "length"])}
    model = ml_models.build([tokenize], {"x": TEXT}, outputs, domains=[DOMAIN])
    async with open_session(
        model, engine_options=options, examples=[[["a"]], [["b"]]], batching=TESTED
    ) as session:
        assert "changes output 'ids'" in session.batching.reason
        assert (await session.run([["ab b"]]))[0].tolist() == [[3, 2, 1]]


async def test_a_missing_library_says_what_to_do(tmp_path):
    with pytest.raises(ModelError, match="custom_op_libraries"):
        await open_session(UPPER, engine="onnxruntime")
    path = tmp_path / "ops.so"
    with pytest.raises(InputError, match=r"ops\.so.* is not a file"):
        await open_session(UPPER, engine_options={"custom_op_libraries": [path]})
    path.write_text("no library")
    with pytest.raises(UnsupportedError, match="cannot load the custom operators"):
        await open_session(UPPER, engine_options={"custom_op_libraries": [path]})
