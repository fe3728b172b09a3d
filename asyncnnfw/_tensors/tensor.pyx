from cpython.buffer cimport PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyTypeObject

import math
import operator

import numpy as np

from asyncnnfw._tensors.dtypes import DATATYPES
from asyncnnfw._errors import InputError

cdef dict datatype_names = {dtype: name for name, dtype in DATATYPES.items()}


cdef class Tensor:
    """A named view of a buffer, which it keeps alive. It is read-only if the buffer is.

    Args:
        name: The name of the input that it is for.
        buffer: Anything with the buffer or DLPack protocol. With None, it holds zeros.
        shape, datatype: How to read plain bytes, such as (1, 4) and "FP32". They default to the
            buffer's own. An unknown datatype leaves the bytes raw, and only passes `shape` along.
        copy: Whether the tensor takes a copy, and so owns its memory.
    """

    cdef readonly str name
    cdef readonly tuple shape
    cdef readonly str datatype
    cdef object array

    def __cinit__(self, name, buffer=None, shape=None, datatype=None, bint copy=False):
        if not isinstance(name, str) or not isinstance(datatype, (str, type(None))):
            raise InputError(
                "a tensor's name and datatype must be str, as in Tensor('x', data, "
                f"datatype='FP32'); got {type(name).__name__} and {type(datatype).__name__}"
            )
        self.name = str(name)
        self.datatype = None if datatype is None else str(datatype)
        self.shape = None if shape is None else self.sizes(shape)
        if buffer is None:
            self.array = self.allocate()
        else:
            array = self.view_of(buffer)
            self.array = self.interpret(array.copy() if copy else array)

    cdef object problem(self, str text):
        return InputError(f"tensor {self.name!r} {text}")

    cdef tuple sizes(self, shape):
        try:
            sizes = tuple([operator.index(size) for size in shape])
            if min(sizes, default=0) >= 0:
                return sizes
        except TypeError:
            pass
        raise self.problem(f"needs a sequence of sizes, none negative, as shape; got {shape!r}")

    cdef object allocate(self):
        if self.shape is None or self.datatype not in DATATYPES:
            raise self.problem(
                f"has no buffer, so it needs a shape and one of {', '.join(DATATYPES)} as "
                f"datatype; got {self.shape} and {self.datatype!r}"
            )
        try:
            return np.zeros(self.shape, DATATYPES[self.datatype])
        except ValueError as error:
            raise self.problem(f"cannot have shape {self.shape}: {error}") from None

    cdef object view_of(self, buffer):
        try:
            if hasattr(buffer, "__dlpack__") and not isinstance(buffer, (np.ndarray, Tensor)):
                return np.from_dlpack(buffer)
            # The memoryview stops the owner from resizing or closing while we look at it.
            array = np.asarray(memoryview(buffer))
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise self.problem(
                f"needs a buffer in main memory, such as bytes or an array of numbers: {error}"
            ) from None
        if array.dtype.hasobject:
            raise self.problem("needs a buffer of numbers or bytes, got one of Python objects")
        return array.view(np.uint8) if array.dtype == "S1" else array

    cdef object interpret(self, array):
        own = datatype_names.get(array.dtype.newbyteorder("="), array.dtype.name)
        if self.datatype is None:
            self.datatype = own
        dtype = DATATYPES.get(self.datatype)
        if self.shape is None:
            as_is = dtype is None or self.datatype == own or dtype.itemsize == 1
            self.shape = array.shape if as_is else (array.nbytes // dtype.itemsize,)
        if dtype is None:
            return self.flat(array).view(np.uint8)
        if self.datatype == own:
            dtype = array.dtype  # With its byte order.
        elif own != "UINT8":
            raise self.problem(
                f"is to be {self.datatype}, but its buffer holds {own}; convert the values with "
                "astype, or give their bytes if you mean to reinterpret them"
            )
        needed = math.prod(self.shape) * dtype.itemsize
        if needed != array.nbytes:
            raise self.problem(
                f"needs {needed} bytes for shape {self.shape} of {self.datatype}, "
                f"got {array.nbytes}"
            )
        if self.shape == array.shape and dtype.itemsize == array.itemsize:
            return array.view(dtype)
        return self.flat(array).view(dtype).reshape(self.shape)

    cdef object flat(self, array):
        if not array.flags.c_contiguous:
            raise self.problem(
                "needs a C-contiguous buffer to view it in another shape or type; pass copy=True"
            )
        return array.reshape(-1)

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef Py_buffer* inner = <Py_buffer*>PyMem_Malloc(sizeof(Py_buffer))
        if inner == NULL:
            raise MemoryError
        try:
            PyObject_GetBuffer(memoryview(self.array), inner, flags)
        except BaseException:
            PyMem_Free(inner)
            raise
        view.buf, view.len, view.readonly = inner.buf, inner.len, inner.readonly
        view.format, view.itemsize, view.ndim = inner.format, inner.itemsize, inner.ndim
        view.shape, view.strides, view.suboffsets = inner.shape, inner.strides, inner.suboffsets
        view.internal = inner
        view.obj = self

    def __releasebuffer__(self, Py_buffer* view):
        PyBuffer_Release(<Py_buffer*>view.internal)
        PyMem_Free(view.internal)

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __reduce__(self):
        return Tensor, (self.name, self.array, self.shape, self.datatype)

    def __repr__(self):
        return f"Tensor({self.name!r}, shape={self.shape}, datatype={self.datatype!r})"


(<PyTypeObject*>Tensor).tp_name = "asyncnnfw.Tensor"  # The path that pickles name.
