from libcpp.memory cimport shared_ptr

from asyncnnfw cimport _native as native


cdef class Blob:
    cdef shared_ptr[const native.Blob] blob
    cdef readonly size_t size
