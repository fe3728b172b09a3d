cdef class Names:
    cdef tuple names
    cdef dict positions


cdef class Outputs:
    cdef tuple arrays
    cdef Names names
