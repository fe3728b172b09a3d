cdef class Names:
    cdef tuple names
    cdef dict positions


cdef class Outputs:
    cdef tuple arrays
    cdef Names names
    # The parts of `timing`, which is made only for a caller who asks.
    cdef double queued, computed
    cdef Py_ssize_t batch_size
    cdef str device
