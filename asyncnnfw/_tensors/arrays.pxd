cimport numpy as cnp
from libcpp.string cimport string
from libcpp.vector cimport vector

from asyncnnfw cimport _native as native


cdef native.DType to_dtype(dtype) except *
cdef native.Shape to_shape(sizes) except *
cdef native.TensorView to_view(cnp.ndarray array) except *
cdef native.TensorView view_or_copy(cnp.ndarray array, vector[native.Tensor]& copies) except *
cdef copy_array(cnp.ndarray array, native.Tensor& tensor)
cdef size_t text_size(cnp.ndarray array, size_t enough) except? 0
cdef object describe(native.TensorSpec& spec)
cdef object take_array(native.Tensor& tensor)
cdef str text(const string& value)
