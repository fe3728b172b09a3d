cimport numpy as cnp


cdef object quick_view(object value, cnp.dtype dtype, int rank)
cdef object quick_convert(cnp.ndarray array, cnp.dtype dtype)
