from asyncnnfw._runtime.calls cimport CompletionPort


cdef class Signal:
    cdef CompletionPort port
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
