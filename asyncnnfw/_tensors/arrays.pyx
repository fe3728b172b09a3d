"""Converts types, shapes and tensors between NumPy's form and that of csrc."""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from cpython.ref cimport Py_INCREF
from libc.stdlib cimport free
from libc.string cimport memcpy
from libcpp.string cimport string

from asyncnnfw cimport _native as native

from collections import namedtuple

import numpy as np

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        type, cnp.dtype, int, cnp.npy_intp*, cnp.npy_intp*, void*, int, void*
    )


TensorSpec = namedtuple("TensorSpec", "name alias dtype shape scale zero_point")

cdef tuple dtypes = tuple([
    np.dtype(native.facts(<native.DType><int>i).name.decode())
    for i in range(<int>native.DType.count)
])
DTYPES = dtypes

# Up to this size, a copy into NumPy's own memory is cheaper than handing ours over.
cdef size_t COPY_LIMIT = 1024


cdef native.DType to_dtype(dtype) except *:
    return <native.DType><int>dtypes.index(dtype)


cdef native.Shape to_shape(sizes) except *:
    """None stands for a dynamic size."""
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
    if not cnp.PyArray_IS_C_CONTIGUOUS(array):
        raise ValueError("the array is not contiguous")
    view.dtype = to_dtype(array.dtype)
    view.shape = to_shape((<object>array).shape)
    view.data = <native.byte*>cnp.PyArray_DATA(array)
    return view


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
        text(spec.name), text(spec.alias), dtypes[<int>spec.dtype], shape, spec.scale,
        spec.zero_point,
    )


cdef void free_block(object capsule) noexcept:
    free(PyCapsule_GetPointer(capsule, NULL))


cdef object take_array(native.Tensor& tensor):
    """The tensor as an array that belongs to the caller. The tensor may lose its memory."""
    cdef cnp.dtype dtype = <cnp.dtype>dtypes[<int>tensor.dtype]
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
