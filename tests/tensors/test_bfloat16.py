import asyncio

import numpy as np
import pytest
from ml_dtypes import bfloat16
from onnx import TensorProto
from support import engines, onnx_models, tflite_models
from support.onnx_models import node

from asyncnnfw import InputError, ModelError, TensorInfo, UnsupportedError, open_session

pytestmark = pytest.mark.asyncio


def thirds():
    nodes = [
        node("Cast", "x", "wide", to=TensorProto.FLOAT),
        node("Div", "wide three", "third"),
        node("Cast", "third", "y", to=TensorProto.BFLOAT16),
    ]
    spec = (bfloat16, ["n", 4])
    return onnx_models.build(nodes, {"x": spec}, {"y": spec}, {"three": np.float32(3)})


@engines.each(engines.ONNX)
@pytest.mark.parametrize("isolation", ["thread", "process"])
async def test_bfloat16_goes_in_and_out_in_batches(target, isolation):
    requests = np.random.default_rng(0).normal(size=(40, 1, 4)).astype(bfloat16)
    async with target.open(thirds(), isolation=isolation) as session:
        assert session.outputs == (TensorInfo(name="y", shape=(None, 4), dtype="BF16"),)
        assert session.batching.enabled
        results = await asyncio.gather(*map(session.run, requests))
    for x, (y,) in zip(requests, results, strict=True):
        assert y.dtype == bfloat16
        np.testing.assert_allclose(y.astype(float), x.astype(float) / 3, rtol=2**-7)


@engines.each(engines.TFLITE)
async def test_a_tflite_model_takes_it_on_litert_and_is_refused_elsewhere(target):
    x = np.array([[1.5, -2, 3e38, 0]], bfloat16)
    for types in (bfloat16, np.float32), (np.float32, bfloat16):
        opener = target.open(tflite_models.cast(*types))
        if target.engine != "litert":
            with pytest.raises((ModelError, UnsupportedError)):
                await opener
            continue
        async with opener as session:
            np.testing.assert_array_equal(
                (await session.run(x))[0], x.astype(types[1]), strict=True
            )


async def test_values_are_rounded_to_bfloat16_only_as_to_any_float():
    async with open_session(onnx_models.identity(bfloat16, ["n"])) as session:
        for value, rounded in [([1.001, 3e38], [1, 3.0040553e38]), ([256, -3], [256, -3])]:
            (y,) = await session.run(np.array(value))
            np.testing.assert_array_equal(y.astype(np.float32), np.float32(rounded))
        for value in np.float64([1e39]), np.int32([257]), np.int16([257]):
            with pytest.raises(InputError, match="cannot hold"):
                await session.run(value)
    async with open_session(onnx_models.identity(np.float16, ["n"])) as session:
        assert (await session.run(np.array([1.5], bfloat16)))[0].tolist() == [1.5]
        with pytest.raises(InputError, match="cannot hold"):
            await session.run(np.array([1e9], bfloat16))
    async with open_session(onnx_models.identity(np.int32, ["n"])) as session:
        with pytest.raises(InputError, match="needs int32, got bfloat16"):
            await session.run(np.array([1], bfloat16))
