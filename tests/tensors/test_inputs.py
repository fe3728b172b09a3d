"""Every form of input gives the plain array's result, or an error that says what to do."""

import array
import asyncio
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import onnx_models, tflite_models

from asyncnnfw import InputError, Tensor, TensorInfo, open_session
from asyncnnfw._tensors.dtypes import DTYPES
from asyncnnfw._tensors.inputs import convert

X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(scope="module")
def sessions():
    models = {
        "float": onnx_models.identity(),
        "int": onnx_models.identity(np.int8),
        "pair": tflite_models.fan_out(),
        "image": tflite_models.identity(shape=(1, 8, 8, 3)),
        "quantized": tflite_models.quantized(),
    }
    opened = {name: asyncio.run(open_session(model)) for name, model in models.items()}
    yield opened
    for session in opened.values():
        asyncio.run(session.aclose())


class OnlyDLPack:
    """As a PyTorch tensor is seen."""

    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


FORMS = {
    "transposed": np.asfortranarray(X),
    "strided": np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": X[::-1].copy()[::-1],
    "read-only": np.frombuffer(X.tobytes(), np.float32).reshape(3, 4),
    "unaligned": np.frombuffer(b"." + X.tobytes(), np.float32, offset=1).reshape(3, 4),
    "big-endian": X.astype(">f4"),
    "float64": X.astype(np.float64),
    "float16": X.astype(np.float16),
    "integers": X.astype(np.int64),
    "nested lists": [X.tolist()],
    "mapping": types.MappingProxyType({"x": X.tolist()}),
    "tuple": (X,),
    "memoryview": memoryview(array.array("f", X.flat)).cast("B").cast("f", (3, 4)),
    "dlpack": OnlyDLPack(np.asfortranarray(X)),
    "tensor": Tensor("x", X),
}


@pytest.mark.asyncio
@pytest.mark.parametrize("form", FORMS)
async def test_any_form_gives_the_plain_result(sessions, form):
    (y,) = await sessions["float"].run(FORMS[form])
    np.testing.assert_array_equal(y, X, strict=True)


@pytest.mark.asyncio
async def test_names_decide_the_order_and_outputs_are_positional(sessions):
    b, a = X[1:2], X[:1]
    for request in ({"a": a, "b": b}, [Tensor("a", a), Tensor("b", b)]):
        np.testing.assert_array_equal((await sessions["pair"].run(request))["difference"], b - a)
    first = await sessions["float"].run(X)
    np.testing.assert_array_equal((await sessions["float"].run(first))[0], X)


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("model", "request_", "message"),
    [
        ("pair", [X], r"needs 2 inputs \('b', 'a'\), got 1"),
        ("pair", {"a": X}, "lacks 'b'"),
        ("pair", {"a": X, "bb": X}, "did you mean 'b'"),
        ("pair", [Tensor("a", X), Tensor("a", X)], "given twice"),
        ("pair", [X, X[:2]], "same number of rows"),
        ("pair", [X, X[:1]], "same number of rows"),
        ("pair", [X[:0], X[:0]], "at least one"),
        ("float", X.tolist(), "nested lists go inside"),
        ("float", X[:1].tolist(), "nested lists go inside"),
        ("float", X[0], r"needs shape \(n, 4\), got \(4,\); add a batch axis with x\[None\]"),
        ("float", X.T, r"needs shape \(n, 4\), got \(4, 3\)"),
        ("float", [[[1, 2], [3]]], "cannot be read"),
        ("float", None, "got None"),
        ("float", X.tobytes(), "np.frombuffer"),
        ("float", "text", "numbers"),
        ("float", X + 1j, "complex"),
        ("float", np.ma.masked_less(X, 3), "masked"),
        ("float", np.full((1, 4), 1e300), "cannot hold 1e"),
        ("float", np.full((1, 4), 2**24 + 1), "cannot hold 16777217"),
        ("float", np.broadcast_to(0.0, (2**40, 4)), "max_queue_bytes"),
        ("image", np.zeros((1, 3, 8, 8), np.float32), r"transpose\(0, 2, 3, 1\)"),
        ("int", X, "needs int8, got float32"),
        ("int", [[[1, 2, 3, 128]]], "cannot hold 128"),
        ("quantized", X, "float_io=True"),
    ],
)
async def test_a_wrong_request_is_refused_before_queueing(sessions, model, request_, message):
    before = sessions[model].stats()
    with pytest.raises(InputError, match=message):
        await sessions[model].run(request_)
    assert sessions[model].stats() == before


@pytest.mark.asyncio
@pytest.mark.parametrize("options", [{"timeout": "1"}, {"timeout": np.nan}, {"priority": 0.5}])
async def test_a_wrong_timeout_or_priority_is_refused(sessions, options):
    with pytest.raises(InputError, match="timeout must be"):
        await sessions["float"].run(X, **options)


@pytest.mark.asyncio
async def test_floats_are_rounded_and_special_values_pass(sessions):
    values = np.array([[0.1, np.inf, np.nan, 1e-60]])
    np.testing.assert_array_equal((await sessions["float"].run(values))[0], values.astype("f4"))


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(DTYPES[1:9]), st.sampled_from(DTYPES), st.integers(0, 64), st.data())
def test_an_integer_converts_exactly_or_not_at_all(source, target, bits, data):
    near = data.draw(st.sampled_from([1, -1])) * 2**bits + data.draw(st.integers(-1, 1))
    value = min(max(near, np.iinfo(source).min), np.iinfo(source).max)
    values, info = np.array(value, source), TensorInfo(shape=(), dtype=target)
    with np.errstate(all="ignore"):
        fits = values.astype(target).item() == value
    if fits:
        assert convert(values, info, False).item() == value
    else:
        with pytest.raises(InputError):
            convert(values, info, False)
