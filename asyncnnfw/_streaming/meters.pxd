cimport cython

from asyncnnfw._streaming.buffers cimport Signal


@cython.final
cdef class Meter:
    cdef readonly str name
    cdef readonly Py_ssize_t lanes, jobs, ended, given
    cdef public Py_ssize_t items, errors
    cdef readonly double working, starved, blocked, served
    cdef readonly dict running, queued
    cdef readonly object groups
    cdef object clock
    cdef Signal changed
    cdef double last
    cdef Py_ssize_t stalled, gathered
    cdef bint held, retired, stopped

    cpdef double tick(self) except? -1
    cpdef begin(self, job)
    cpdef end(self, job, double late=*)
    cdef hand_over(self, job, double late)
    cpdef gave(self)
    cpdef hold(self, bint held)
