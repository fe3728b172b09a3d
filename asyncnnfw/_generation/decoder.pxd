from libcpp.memory cimport unique_ptr

from asyncnnfw._generation cimport native


cdef class Decoder:
    cdef unique_ptr[native.Decoder] decoder
    cdef unsigned generation
    cdef readonly int slots
