import pickle

import numpy as np
import pytest

from asyncnnfw import InputError, TensorInfo

INT8 = TensorInfo(name="x", shape=(1, 4), dtype="int8", scale=0.5, zero_point=3)


def test_sizes_follow_the_shape():
    large = TensorInfo(shape=np.array([2**20, 2**20], np.int32), dtype="FP32")
    assert (large.rank, large.num_elements, large.num_bytes) == (2, 2**40, 2**42)
    assert TensorInfo(shape=(), dtype=np.int64).num_bytes == 8
    dynamic = TensorInfo(shape=[None, -1, 3], dtype=bool)
    assert (dynamic.shape, dynamic.num_elements, dynamic.num_bytes) == ((None, None, 3), None, None)


def test_it_is_an_immutable_value():
    assert {INT8: 1}[pickle.loads(pickle.dumps(INT8))] == 1
    assert repr(INT8) == "TensorInfo(name='x', shape=(1, 4), dtype='int8', scale=0.5, zero_point=3)"
    with pytest.raises(AttributeError):
        INT8.shape = (2,)


def test_types_match_whatever_the_name_and_shape():
    assert INT8.matches_type(TensorInfo(shape=(), dtype="int8", scale=0.5, zero_point=3))
    assert not INT8.matches_type(TensorInfo(shape=(1, 4), dtype="int8", scale=0.5))
    assert not INT8.matches_type(TensorInfo(shape=(1, 4), dtype="uint8", scale=0.5, zero_point=3))


def test_a_scale_of_zero_means_not_quantized():
    info = TensorInfo(shape=(1,), dtype="uint8", scale=0.0, zero_point=0)
    assert (info.is_quantized, info.scale, info.zero_point) == (False, None, None)
    with pytest.raises(InputError, match="not a quantized"):
        info.quantize([1.0])


def test_quantize_rounds_halves_to_even_and_saturates():
    steps = INT8.quantize([0.25, 0.75, -0.25, 1.0, 1e308, -np.inf])
    np.testing.assert_array_equal(steps, np.int8([3, 5, 3, 5, 127, -128]), strict=True)
    wide = TensorInfo(shape=(), dtype="int64", scale=1.0)
    assert wide.quantize(np.inf) > 2**62


def test_dequantize_undoes_quantize_without_overflow():
    steps = np.arange(-128, 128, dtype=np.int8)
    values = INT8.dequantize(steps)
    assert (values.dtype, values[0], values[-1]) == (np.float32, -65.5, 62)
    np.testing.assert_array_equal(INT8.quantize(values), steps)


def test_values_that_have_no_step_are_refused():
    with pytest.raises(InputError, match="NaN"):
        INT8.quantize([np.nan])
    with pytest.raises(InputError, match="needs real numbers"):
        INT8.quantize(["1"])
    with pytest.raises(InputError, match="needs integers"):
        INT8.dequantize([0.5])


@pytest.mark.parametrize(
    "bad",
    [
        {"shape": 3},
        {"shape": (-2,)},
        {"shape": (1.5,)},
        {"dtype": None},
        {"dtype": str},
        {"dtype": "float33"},
        {"name": 1},
        {"scale": -1.0},
        {"scale": np.nan},
        {"scale": np.array([1.0, 2.0])},
        {"zero_point": 3},
    ],
)
def test_a_bad_field_is_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        TensorInfo(**{"shape": (1,), "dtype": "int8", **bad})
