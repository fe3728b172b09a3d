from asyncnnfw._calls cimport Port


cdef class Signal:
    cdef Port port
    cdef list waiters

    cpdef notify(self, _call=*)


cdef class Failure:
    cdef readonly object error


cdef class Buffer:
    cdef readonly str place
    cdef readonly object entries
    cdef readonly Signal ready, room
    cdef public Py_ssize_t writers
    cdef public bint failed
    cdef Py_ssize_t limit

    cpdef bint full(self) except -1
    cpdef admit(self, position, item)
    cpdef tuple take(self)
    cdef put(self, position, value)
