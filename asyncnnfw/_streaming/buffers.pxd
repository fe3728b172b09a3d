from asyncnnfw._runtime.calls cimport Call, CompletionPort


cdef class Signal:
    cdef CompletionPort port
    cdef list waiters

    cpdef notify(self, _call=*)


cdef class Failure:
    cdef object error, carried
    cdef str note


cdef class Buffer:
    cdef readonly str place
    cdef readonly object entries
    cdef public Signal ready, room
    cdef public Py_ssize_t writers
    cdef public bint failed, errors_end
    cdef readonly Py_ssize_t limit

    cpdef bint full(self) except -1
    cpdef admit(self, position, item)
    cpdef tuple take(self)
    cdef put(self, position, value)


cdef class Window:
    cdef object endpoint
    cdef CompletionPort port
    cdef Py_ssize_t limit, workers
    cdef size_t bytes, usual_bytes, most_bytes  # They count inputs with results still to take.

    cdef bint full(self, Py_ssize_t count) noexcept
    cdef Call submit(self, item, timeout, priority)
