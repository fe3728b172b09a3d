"""Reads and writes small requests and replies that hold only numbers, without Python's cost.

Each function gives None for anything else, errors included, which requests.py or replies.py then
deals with. A test checks that both ways give the same results.
"""

cimport numpy as cnp
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.math cimport isfinite
from libc.stdint cimport int32_t, int64_t
from libc.stdlib cimport atoi
from libc.string cimport memchr, memcpy, strspn

import orjson
import simdjson

from asyncnnfw import InputError
from asyncnnfw.serve._codec.outline import PLACEHOLDERS
from asyncnnfw.serve._codec.replies import closing, declaration, opening
from asyncnnfw.serve._codec.requests import parse_outline
from asyncnnfw.serve._limits import SMALL_BYTES

cdef extern from "<string.h>":
    void* memmem(const void* text, size_t size, const void* wanted, size_t wanted_size)

cnp.import_array()

cdef Py_ssize_t SMALL = SMALL_BYTES
cdef Py_ssize_t MAX_ARRAYS = 16
cdef int FLOAT32 = cnp.NPY_FLOAT32, FLOAT64 = cnp.NPY_FLOAT64
cdef int INT32 = cnp.NPY_INT32, INT64 = cnp.NPY_INT64
cdef object parse_json = simdjson.Parser().parse, dumps = orjson.dumps
cdef object AS_NUMPY = orjson.OPT_SERIALIZE_NUMPY


def read(body, bytes json_size):
    """Returns the inputs and the options. `json_size` is the binary extension's header."""
    cdef Py_ssize_t end = len(body), offset = end, size
    if end > SMALL:
        return None
    if json_size is not None:
        if not 0 < len(json_size) == <Py_ssize_t>strspn(json_size, b"0123456789") < 8:
            return None
        offset = atoi(json_size)
        if not 0 < offset <= end:
            return None
    cdef const char* text = body
    cdef list arrays = []
    cdef dict inputs = {}
    cdef cnp.ndarray array
    if (outline := outline_of(text, offset, arrays)) is None:
        return None
    try:
        declared, options = parse_outline(outline)
    except InputError:
        return None
    for name, dtype, shape, binary_size, data in <list>declared:
        if binary_size is None:
            array = numbers(arrays[data], dtype, shape) if type(data) is int else None
            if array is None:
                return None
        elif binary_size > end - offset or not is_number((<cnp.dtype>dtype).type_num):
            return None
        else:
            array, size = new_array(shape, (<cnp.dtype>dtype).type_num), binary_size
            memcpy(cnp.PyArray_DATA(array), text + offset, size)
            offset += size
        inputs[name] = array
    return (inputs, options) if offset == end else None


cdef bint is_number(int kind) noexcept:
    return cnp.PyTypeNum_ISINTEGER(kind) or cnp.PyTypeNum_ISFLOAT(kind)


cdef cnp.ndarray new_array(tuple shape, int kind):
    cdef cnp.npy_intp[32] sizes  # A request may declare no more axes than this.
    for i in range(len(shape)):
        sizes[i] = shape[i]
    return cnp.PyArray_SimpleNew(len(shape), sizes, kind)


cdef bytes outline_of(const char* text, Py_ssize_t size, list arrays):
    """Does as `outline.split` does, if every `data` is a flat array that holds no string."""
    cdef const char* end = text + size
    cdef const char* start
    cdef const char* stop
    cdef list parts = []
    while True:
        start = <const char*>memmem(text, end - text, b'"data":', 7)
        if start == NULL:
            parts.append(text[:end - text])
            return b"".join(parts)
        start += 7
        start += start < end and start[0] == c" "
        stop = <const char*>memchr(start, c"]", end - start)
        if stop == NULL or start[0] != c"[" or len(arrays) == MAX_ARRAYS:
            return None
        if memchr(start + 1, c"[", stop - start) or memchr(start, c'"', stop - start):
            return None
        parts += text[:start - text], PLACEHOLDERS[len(arrays)]
        text = stop + 1
        arrays.append(start[:text - start])


cdef cnp.ndarray numbers(bytes text, cnp.dtype dtype, tuple shape):
    cdef int kind = dtype.type_num
    if kind not in (FLOAT32, FLOAT64, INT32, INT64):
        return None
    cdef Py_buffer view
    try:
        parsed = parse_json(text).as_buffer(of_type="d" if kind in (FLOAT32, FLOAT64) else "i")
        PyObject_GetBuffer(parsed, &view, PyBUF_SIMPLE)
    except (ValueError, TypeError, RuntimeError, OverflowError):
        return None
    try:
        return narrowed(view.buf, view.len // 8, kind, shape)
    finally:
        PyBuffer_Release(&view)


cdef cnp.ndarray narrowed(const void* values, Py_ssize_t count, int kind, tuple shape):
    """Makes an array from doubles or 64-bit integers, or returns None if they do not fit."""
    declared = 1
    for size in shape:
        declared *= size
    if count == 0 or count != declared:
        return None
    cdef Py_ssize_t i
    cdef cnp.ndarray array = new_array(shape, kind)
    cdef const double* reals = <const double*>values
    cdef const int64_t* wholes = <const int64_t*>values
    cdef float* floats = <float*>cnp.PyArray_DATA(array)
    cdef int32_t* integers = <int32_t*>cnp.PyArray_DATA(array)
    cdef bint lost = False
    if kind == FLOAT32:
        for i in range(count):
            floats[i] = <float>reals[i]
            lost |= not isfinite(floats[i])
    elif kind == INT32:
        for i in range(count):
            integers[i] = <int32_t>wholes[i]
            lost |= integers[i] != wholes[i]
    else:
        memcpy(cnp.PyArray_DATA(array), wholes, count * 8)
    return None if lost else array


def write(model, options, outputs, limit):
    """Returns the fields of a `Reply`."""
    cdef list text = [opening(model)], binary = []
    cdef Py_ssize_t total = 0, size, json_size = 0
    cdef cnp.ndarray array
    wanted = options.outputs
    for name in wanted or outputs.keys():
        array = outputs[name]
        size = cnp.PyArray_NBYTES(array)
        if not (is_number(cnp.PyArray_TYPE(array)) and cnp.PyArray_ISCARRAY_RO(array)):
            return None
        if total + size > SMALL:
            return None
        if len(text) > 1:
            text.append(b",")
        as_binary = wanted[name] if wanted else options.binary
        shape = (<object>array).shape
        text.append(declaration(name, array.descr, shape, size if as_binary else None))
        if as_binary:
            binary.append((<const char*>cnp.PyArray_DATA(array))[:size])
        elif (data := as_json(array)) is None:
            return None
        else:
            text += data, b"}"
            size = len(data)
        total += size
    if total > limit:
        return None
    text.append(closing(options.id))
    for part in text:
        json_size += len(<bytes>part)
    size = json_size
    for part in binary:
        size += len(<bytes>part)
    return text + binary, size, json_size if binary else None


cdef bytes as_json(cnp.ndarray array):
    cdef cnp.npy_intp i, count = cnp.PyArray_SIZE(array)
    if cnp.PyArray_ISINTEGER(array):
        return dumps(array.ravel(), option=AS_NUMPY)
    if cnp.PyArray_TYPE(array) != FLOAT32:
        return None
    cdef cnp.ndarray wide = cnp.PyArray_SimpleNew(1, &count, FLOAT64)
    cdef const float* floats = <const float*>cnp.PyArray_DATA(array)
    cdef double* reals = <double*>cnp.PyArray_DATA(wide)
    cdef int faults = 0
    for i in range(count):
        reals[i] = floats[i]
        faults |= not isfinite(floats[i])
    return None if faults else dumps(wide, option=AS_NUMPY)
