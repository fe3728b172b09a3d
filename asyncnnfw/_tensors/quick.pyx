"""The commonest conversions of inputs, without Python's cost.

Each function gives None for anything else, errors included, which inputs.py then deals with.
"""

cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.math cimport isfinite, isinf
from libc.stdint cimport int32_t, int64_t

cnp.import_array()

ctypedef fused Number:
    float
    double
    int32_t
    int64_t

cdef int FLOAT32 = cnp.NPY_FLOAT32, FLOAT64 = cnp.NPY_FLOAT64
cdef int INT32 = cnp.NPY_INT32, INT64 = cnp.NPY_INT64


cdef object scalar(Number value, int kind):
    cdef cnp.ndarray array = cnp.PyArray_SimpleNew(0, NULL, kind)
    (<Number*>cnp.PyArray_DATA(array))[0] = value
    return array


cdef bint is_known(cnp.ndarray array, cnp.dtype dtype):
    cdef int given = cnp.PyArray_TYPE(array), wanted = dtype.type_num
    return cnp.PyArray_ISNOTSWAPPED(array) and (
        (given == wanted and cnp.PyTypeNum_ISNUMBER(given))
        or (given in (FLOAT32, FLOAT64) and wanted in (FLOAT32, FLOAT64))
        or (given in (INT32, INT64) and wanted in (INT32, INT64))
    )


cdef object quick_view(object value, cnp.dtype dtype, int rank):
    cdef int overflow = 0
    cdef int64_t whole
    if type(value) is cnp.ndarray:
        known = cnp.PyArray_NDIM(<cnp.ndarray>value) == rank and is_known(value, dtype)
        return value if known else None
    if rank != 0:
        return None
    if type(value) is float:
        array = scalar[double](value, FLOAT64)
    elif type(value) is int:
        whole = PyLong_AsLongLongAndOverflow(value, &overflow)
        array = scalar[int64_t](whole, INT64)
    elif type(value) is bool or isinstance(value, cnp.generic):
        array = cnp.PyArray_FROM_O(value)
    else:
        return None
    return quick_convert(array, dtype) if not overflow else None


cdef object quick_convert(cnp.ndarray array, cnp.dtype dtype):
    if not is_known(array, dtype):
        return None
    if not cnp.PyArray_ISCARRAY_RO(array):
        array = cnp.PyArray_NewCopy(array, cnp.NPY_CORDER)
    cdef int given = cnp.PyArray_TYPE(array), wanted = dtype.type_num
    if given == wanted:
        return array
    if given in (FLOAT32, INT32):
        return cnp.PyArray_Cast(array, wanted)
    cdef cnp.ndarray result = cnp.PyArray_SimpleNew(array.ndim, array.shape, wanted)
    cdef Py_ssize_t i, size = cnp.PyArray_SIZE(array)
    cdef const double* reals = <const double*>cnp.PyArray_DATA(array)
    cdef const int64_t* wholes = <const int64_t*>cnp.PyArray_DATA(array)
    cdef float* floats = <float*>cnp.PyArray_DATA(result)
    cdef int32_t* integers = <int32_t*>cnp.PyArray_DATA(result)
    cdef bint lost = False
    if given == FLOAT64:
        for i in range(size):
            floats[i] = <float>reals[i]
            lost |= (isinf(floats[i]) != 0) & (isfinite(reals[i]) != 0)
    else:
        for i in range(size):
            integers[i] = <int32_t>wholes[i]
            lost |= integers[i] != wholes[i]
    return None if lost else result
