"""Converts types, shapes and tensors between NumPy's form and that of csrc."""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from cpython.ref cimport Py_INCREF
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdlib cimport free
from libc.string cimport memcpy
from libcpp.string cimport string
from libcpp.vector cimport vector

from asyncnnfw cimport _native as native

import importlib
from collections import namedtuple

import numpy as np

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        type, cnp.dtype, int, cnp.npy_intp*, cnp.npy_intp*, void*, int, void*
    )


TensorSpec = namedtuple(
    "TensorSpec", "name alias dtype shape scale zero_point has_rank", defaults=[True]
)

cdef list names = [
    native.facts(<native.DType><int>i).name.decode() for i in range(<int>native.DType.count)
]
# The last is bfloat16, whose package is imported only for a model that has it.
cdef list dtypes = [np.dtype(name) for name in names[:<int>native.DType.bf16]]
DTYPES = tuple(dtypes[:<int>native.DType.text])

# Up to this size, a copy into NumPy's own memory is cheaper than handing ours over.
cdef size_t COPY_LIMIT = 1024


def dtype_named(str name):
    """Unlike `np.dtype`, this knows bfloat16 before ml_dtypes has been imported."""
    return np.dtype(importlib.import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)


cdef object from_dtype(native.DType dtype):
    return dtype_named("bfloat16") if dtype == native.DType.bf16 else dtypes[<int>dtype]


cdef native.DType to_dtype(dtype) except *:
    if dtype.kind == "V" and dtype.name == "bfloat16":
        return native.DType.bf16
    return <native.DType><int>dtypes.index(dtype)


cdef native.Shape to_shape(sizes) except *:
    cdef native.Shape shape
    if len(sizes) > native.kMaxRank:
        raise ValueError(f"a tensor can have {native.kMaxRank} axes, got {len(sizes)}")
    shape.rank = len(sizes)
    for axis, size in enumerate(sizes):
        shape[axis] = native.kDynamic if size is None else size
    return shape


cdef native.TensorView to_view(cnp.ndarray array) except *:
    """The view borrows the array's memory."""
    cdef native.TensorView view
    if not cnp.PyArray_IS_C_CONTIGUOUS(array) or cnp.PyArray_ISOBJECT(array):
        raise ValueError("the array is not contiguous, or does not hold numbers")
    view.dtype = to_dtype(array.dtype)
    view.shape = to_shape((<object>array).shape)
    view.data = <native.byte*>cnp.PyArray_DATA(array)
    return view


cdef copy_array(cnp.ndarray array, native.Tensor& tensor):
    if not cnp.PyArray_ISOBJECT(array):
        tensor.assign(to_view(array))
        return
    cdef native.Shape shape = to_shape((<object>array).shape)
    cdef native.Text* texts = <native.Text*>tensor.allocate(native.DType.text, shape)
    cdef bytes encoded
    cdef Py_ssize_t i
    for i, item in enumerate(array.flat):
        encoded = item.encode("utf-8", "surrogateescape") if isinstance(item, str) else bytes(item)
        texts[i] = tensor.keep(native.Text(encoded, len(encoded)))


cdef native.TensorView view_or_copy(cnp.ndarray array, vector[native.Tensor]& copies) except *:
    """Text cannot be borrowed, so its view is of a new tensor among `copies`."""
    if not cnp.PyArray_ISOBJECT(array):
        return to_view(array)
    copies.resize(copies.size() + 1)
    copy_array(array, copies.back())
    return copies.back().view()


cdef size_t text_size(cnp.ndarray array, size_t enough) except? 0:
    """Estimates the bytes that a copy of the text would take, and stops counting past `enough`."""
    cdef size_t size = 0
    for item in array.flat:
        size += sizeof(string) + (len(item) if isinstance(item, (str, bytes)) else 0)
        if size > enough:
            break
    return size


def admits(declared, shape, free_axis=None):
    """Whether a tensor that is declared so may have this shape, by the pool's own check."""
    cdef int axis = native.kNoAxis if free_axis is None else free_axis
    return len(shape) <= native.kMaxRank and to_shape(declared).admits(to_shape(shape), axis)


cdef str text(const string& value):
    return value.decode("utf-8", "replace")


cdef object describe(native.TensorSpec& spec):
    shape = tuple([
        spec.shape[axis] if spec.shape[axis] >= 0 else None for axis in range(spec.shape.rank)
    ])
    return TensorSpec(
        text(spec.name), text(spec.alias), from_dtype(spec.dtype), shape, spec.scale,
        spec.zero_point, spec.has_rank,
    )


cdef void free_block(object capsule) noexcept:
    free(PyCapsule_GetPointer(capsule, NULL))


cdef object take_text(native.Tensor& tensor):
    cdef native.Text* texts = <native.Text*>tensor.buffer.data()
    cdef size_t i, count = tensor.bytes() // sizeof(native.Text)
    array = np.empty(count, object)
    for i in range(count):
        array[i] = PyUnicode_DecodeUTF8(texts[i].data(), texts[i].size(), "surrogateescape")
    return array.reshape([tensor.shape[axis] for axis in range(tensor.shape.rank)])


cdef object take_array(native.Tensor& tensor):
    """Returns an array that belongs to the caller. The tensor may lose its memory."""
    if tensor.dtype == native.DType.text:
        return take_text(tensor)
    cdef cnp.dtype dtype = <cnp.dtype>from_dtype(tensor.dtype)
    cdef size_t size = tensor.bytes()
    cdef void* data = tensor.buffer.data()
    cdef bint copy = size <= COPY_LIMIT
    Py_INCREF(dtype)  # Stolen by the array.
    cdef cnp.ndarray array = <cnp.ndarray>PyArray_NewFromDescr(
        cnp.ndarray, dtype, tensor.shape.rank, <cnp.npy_intp*>tensor.shape.begin(), NULL,
        NULL if copy else data, 0 if copy else cnp.NPY_ARRAY_CARRAY, NULL,
    )
    if copy:
        memcpy(cnp.PyArray_DATA(array), data, size)
    else:
        cnp.set_array_base(array, PyCapsule_New(tensor.buffer.release(), NULL, free_block))
    return array
