"""Small requests and replies that hold only numbers, without Python's cost.

Each function gives None for anything else, errors included, which requests.py or replies.py then
deals with. A test holds the two ways to the same results.
"""

cimport numpy as cnp
from libc.math cimport isfinite
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memchr, memcpy

import orjson
import simdjson

from asyncnnfw import InputError
from asyncnnfw.serve._limits import SMALL_BYTES
from asyncnnfw.serve._wire.outline import MARKS
from asyncnnfw.serve._wire.replies import closing, declaration, opening
from asyncnnfw.serve._wire.requests import parse_outline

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
    """The inputs and the terms. `json_size` is the value of the binary extension's header."""
    cdef Py_ssize_t end = len(body), offset = end, size
    if end > SMALL:
        return None
    if json_size is not None:
        if not (len(json_size) < 8 and json_size.isdigit() and 0 < int(json_size) <= end):
            return None
        offset = int(json_size)
    cdef const char* text = body
    cdef list arrays = []
    cdef dict inputs = {}
    cdef cnp.ndarray array
    if (outline := outline_of(text, offset, arrays)) is None:
        return None
    try:
        declared, terms = parse_outline(outline)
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
    return (inputs, terms) if offset == end else None


cdef bint is_number(int kind) noexcept:
    return cnp.PyTypeNum_ISINTEGER(kind) or cnp.PyTypeNum_ISFLOAT(kind)


cdef cnp.ndarray new_array(tuple shape, int kind):
    cdef cnp.npy_intp[32] sizes  # The most that a request may declare.
    for i in range(len(shape)):
        sizes[i] = shape[i]
    return cnp.PyArray_SimpleNew(len(shape), sizes, kind)


cdef bytes outline_of(const char* text, Py_ssize_t size, list arrays):
    """As outline.split, where every `data` is a flat array that holds no string."""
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
        parts += text[:start - text], MARKS[len(arrays)]
        text = stop + 1
        arrays.append(start[:text - start])


cdef cnp.ndarray numbers(bytes text, cnp.dtype dtype, tuple shape):
    cdef int kind = dtype.type_num
    if kind not in (FLOAT32, FLOAT64, INT32, INT64):
        return None
    cdef const unsigned char[::1] parsed
    try:
        parsed = parse_json(text).as_buffer(of_type="d" if kind in (FLOAT32, FLOAT64) else "i")
    except (ValueError, TypeError, RuntimeError, OverflowError):
        return None
    cdef Py_ssize_t i, count = len(parsed) // 8
    declared = 1
    for size in shape:
        declared *= size
    if count == 0 or count != declared:
        return None
    cdef cnp.ndarray array = new_array(shape, kind)
    cdef const double* reals = <const double*>&parsed[0]
    cdef const int64_t* wholes = <const int64_t*>&parsed[0]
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


def write(model, terms, outputs, limit):
    """The body, and the size of its JSON if binary data follows."""
    cdef list text = [opening(model)], binary = []
    cdef Py_ssize_t total = 0, size, json_size
    cdef cnp.ndarray array
    wanted = terms.outputs
    for name in wanted or outputs.keys():
        array = outputs[name]
        size = cnp.PyArray_NBYTES(array)
        if not (is_number(cnp.PyArray_TYPE(array)) and cnp.PyArray_ISCARRAY_RO(array)):
            return None
        if total + size > SMALL:
            return None
        if len(text) > 1:
            text.append(b",")
        text.append(declaration(name, array.descr, (<object>array).shape))
        if wanted[name] if wanted else terms.binary:
            text.append(b',"parameters":{"binary_data_size":%d}}' % size)
            binary.append((<const char*>cnp.PyArray_DATA(array))[:size])
        elif (data := as_json(array)) is None:
            return None
        else:
            text += b',"data":', data, b"}"
            size = len(data)
        total += size
    if total > limit:
        return None
    text.append(closing(terms.id))
    if not binary:
        return b"".join(text), None
    json_size = 0
    for part in text:
        json_size += len(<bytes>part)
    return b"".join(text + binary), json_size


cdef bytes as_json(cnp.ndarray array):
    cdef cnp.npy_intp i, count = cnp.PyArray_SIZE(array)
    if cnp.PyArray_ISINTEGER(array):
        return dumps(array.ravel(), option=AS_NUMPY)
    if cnp.PyArray_TYPE(array) != FLOAT32:
        return None
    cdef cnp.ndarray wide = cnp.PyArray_SimpleNew(1, &count, FLOAT64)
    cdef const float* floats = <const float*>cnp.PyArray_DATA(array)
    cdef double* reals = <double*>cnp.PyArray_DATA(wide)
    cdef bint finite = True
    for i in range(count):
        reals[i] = floats[i]
        finite &= isfinite(floats[i]) != 0
    return dumps(wide, option=AS_NUMPY) if finite else None
