import array
import ctypes
import gc
import io
import mmap
import pickle
import weakref

import numpy as np
import pytest

from asyncnnfw import InputError, Tensor
from asyncnnfw._tensors.dtypes import DATATYPES

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize(("datatype", "dtype"), DATATYPES.items())
def test_every_datatype_is_found_in_an_array_and_read_from_bytes(datatype, dtype):
    values = (MATRIX % 2).astype(dtype)
    for tensor in Tensor("x", values), Tensor("x", values.tobytes(), (2, 3), datatype):
        assert (tensor.name, tensor.shape, tensor.datatype) == ("x", (2, 3), datatype)
        np.testing.assert_array_equal(np.asarray(tensor), values, strict=True)


@pytest.mark.parametrize(
    ("buffer", "datatype", "values"),
    [
        (b"ab", "UINT8", [97, 98]),
        (b"", "UINT8", []),
        (array.array("q", [1, -2]), "INT64", [1, -2]),
        ((ctypes.c_float * 2)(1, 2), "FP32", [1, 2]),
        (ctypes.create_string_buffer(b"a"), "UINT8", [97, 0]),
        (np.float32(3), "FP32", 3),
        (MATRIX.T, "FP32", [[0, 3], [1, 4], [2, 5]]),
        (MATRIX[:, ::-2], "FP32", [[2, 0], [5, 3]]),
        (MATRIX[0].astype(">f4"), "FP32", [0, 1, 2]),
        (Tensor("other", MATRIX[0]), "FP32", [0, 1, 2]),
    ],
)
def test_any_buffer_keeps_its_values(buffer, datatype, values):
    tensor = Tensor("x", buffer)
    assert (tensor.datatype, tensor.shape) == (datatype, np.shape(values))
    assert np.asarray(tensor).tolist() == values


def test_it_is_a_view_unless_asked_to_copy():
    owner = bytearray(8)
    view, copy = Tensor("x", owner, datatype="INT32"), Tensor("x", owner, copy=True)
    np.asarray(view)[1] = -1
    assert view.shape == (2,)
    assert owner == bytes(4) + b"\xff" * 4
    assert bytes(copy) == bytes(8)


def test_it_is_read_only_if_the_buffer_is():
    tensor = Tensor("x", bytes(4))
    assert memoryview(tensor).readonly
    assert not np.asarray(tensor).flags.writeable
    with pytest.raises(TypeError):
        io.BytesIO(b"1234").readinto(tensor)
    assert not memoryview(Tensor("x", bytes(4), copy=True)).readonly


@pytest.mark.parametrize("export", [memoryview, np.asarray, np.from_dlpack])
def test_the_owner_lives_as_long_as_any_view(export):
    owner = MATRIX.copy()
    alive = weakref.ref(owner)
    view = export(Tensor("x", owner))
    del owner
    gc.collect()
    assert np.shares_memory(view, alive())
    del view
    assert alive() is None


def test_the_owner_cannot_be_resized_under_it():
    owner = bytearray(4)
    tensor = Tensor("x", owner)
    with pytest.raises(BufferError):
        owner.clear()
    del tensor
    owner.clear()


def test_it_views_an_object_that_has_only_dlpack():
    class Foreign:
        __dlpack__ = staticmethod(MATRIX.__dlpack__)
        __dlpack_device__ = staticmethod(MATRIX.__dlpack_device__)

    assert np.shares_memory(Tensor("x", Foreign()), MATRIX)


def test_with_no_buffer_it_allocates_zeros():
    values = np.asarray(Tensor("x", shape=(2, 3), datatype="INT16"))
    np.testing.assert_array_equal(values, np.zeros((2, 3), np.int16), strict=True)
    assert values.flags.writeable


def test_an_unknown_datatype_is_raw_bytes_with_the_users_shape():
    tensor = Tensor("x", MATRIX, shape=(7, 9), datatype="my codec")
    assert (tensor.shape, tensor.datatype) == ((7, 9), "my codec")
    assert (memoryview(tensor).format, memoryview(tensor).shape) == ("B", (24,))
    assert bytes(tensor) == MATRIX.tobytes()


def test_sizes_are_right_past_2_gib():
    pages = mmap.mmap(-1, 2**32 + 8, mmap.MAP_PRIVATE, mmap.PROT_READ)  # Never touched.
    tensor = Tensor("x", pages, (2, 2**31 + 4), "INT8")
    assert memoryview(tensor).nbytes == 2**32 + 8
    assert np.asarray(tensor).shape == (2, 2**31 + 4)


@pytest.mark.parametrize("tensor", [Tensor("x", MATRIX.T), Tensor("y", b"abc", (9,), "BYTES")])
def test_it_pickles(tensor):
    copy = pickle.loads(pickle.dumps(tensor))
    assert (repr(copy), bytes(copy)) == (repr(tensor), bytes(tensor))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((MATRIX, "x"), "name and datatype must be str"),
        (("x", MATRIX, None, np.float32), "name and datatype must be str"),
        (("x", [1, 2]), "needs a buffer"),
        (("x", np.array([None])), "Python objects"),
        (("x", MATRIX, (4, 2)), r"needs 32 bytes for shape \(4, 2\) of FP32, got 24"),
        (("x", bytes(7), None, "FP32"), "got 7"),
        (("x", b"", (2**32, 2**32)), "needs 18446744073709551616 bytes"),
        (("x", MATRIX, (-2, -3)), "none negative"),
        (("x", MATRIX, (2.0, 3)), "sequence of sizes"),
        (("x", MATRIX, None, "INT32"), "holds FP32"),
        (("x", MATRIX.T, (6,)), "copy=True"),
        (("x", None, (2,)), "needs a shape and one of"),
        (("x", None, (2**62, 8), "FP32"), "cannot have shape"),
    ],
)
def test_a_bad_argument_says_what_is_wrong(arguments, message):
    with pytest.raises(InputError, match=message):
        Tensor(*arguments)
