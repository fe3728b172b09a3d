from libcpp.memory cimport shared_ptr, unique_ptr
from libcpp.vector cimport vector

from asyncnnfw cimport _native as native


cdef class Model:
    cdef shared_ptr[native.Model] model
    cdef unsigned generation
    cdef readonly tuple inputs, outputs, optional_inputs, signatures, notes
    cdef readonly tuple stored_inputs, stored_outputs  # As they are behind float_io.
    cdef readonly str reshaping, isolation
    cdef list runners
    cdef object folder  # Only kept alive.

    cdef fill_in(self, vector[native.TensorSpec]& inputs, vector[native.TensorSpec]& outputs)


cdef class Runner:
    cdef unique_ptr[native.Runner] runner
    cdef unsigned generation
    cdef vector[native.Tensor] inputs, outputs
    cdef readonly double seconds
    cdef readonly str isolation
    cdef object folder  # Only kept alive.
