cimport numpy as cnp
from libcpp.string cimport string

from asyncnnfw cimport _native as native


cdef native.DType to_dtype(dtype) except *
cdef native.Shape to_shape(sizes) except *
cdef native.TensorView to_view(cnp.ndarray array) except *
cdef object describe(native.TensorSpec& spec)
cdef object take_array(native.Tensor& tensor)
cdef str text(const string& value)
