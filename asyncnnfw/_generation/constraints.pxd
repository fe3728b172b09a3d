from libcpp.memory cimport unique_ptr

from asyncnnfw._generation cimport native


cdef class Constraint:
    cdef unique_ptr[native.Constraint] constraint
