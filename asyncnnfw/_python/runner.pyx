"""The bridge from a native runner to a Python callable. See adapter.h and interpreter.h."""

from cpython.ref cimport PyObject
from libcpp.memory cimport shared_ptr, unique_ptr
from libcpp.vector cimport vector

from asyncnnfw cimport _native as native
from asyncnnfw._engines.model cimport Model
from asyncnnfw._native cimport raise_native_error
from asyncnnfw._tensors.arrays cimport copy_array, take_array, to_dtype, to_shape

import atexit

from asyncnnfw._python.results import WrongResult, summary


cdef extern from "asyncnnfw/_python/adapter.h" namespace "asyncnnfw::python":
    cdef cppclass Invocation:
        vector[native.Tensor] inputs
        native.Tensor* outputs
        void fail(const char*, PyObject*)

    ctypedef void (*Invoke)(PyObject*, Invocation&) noexcept

    cdef cppclass NativeModel "asyncnnfw::python::FunctionModel"(native.Model):
        NativeModel(PyObject*, Invoke) except +

    void begin_exit "asyncnnfw::python::Exit::begin"() nogil
    void park_this_thread_if_ended "asyncnnfw::python::Exit::park_this_thread_if_ended"()

    cdef cppclass EngineUse "asyncnnfw::EngineUse":
        EngineUse() except +raise_native_error


@atexit.register
def _begin_exit():
    with nogil:
        begin_exit()


cdef class RunningCode:
    """A block in which a daemon thread of ours runs a user's code, and exit may overtake it."""

    cdef unique_ptr[EngineUse] use

    def __enter__(self):
        park_this_thread_if_ended()
        self.use.reset(new EngineUse())

    def __exit__(self, *_error):
        self.use.reset()


cdef call(function, Invocation& invocation):
    arrays = [take_array(invocation.inputs[i]) for i in range(invocation.inputs.size())]
    cdef size_t position
    # These copies are made at once, so a function may return the same buffer every time.
    for position, array in enumerate(function(arrays)):
        copy_array(array, invocation.outputs[position])


cdef void invoke(PyObject* function, Invocation& invocation) noexcept:
    cdef bytes message
    cdef PyObject* cause = NULL
    try:
        call(<object>function, invocation)
    except BaseException as error:  # Even SystemExit fails only its request.
        invocation.fail("the model raised an exception", NULL)  # In case what follows raises too.
        message = summary(error).encode(errors="replace")
        if not isinstance(error, WrongResult):
            cause = <PyObject*>error
        invocation.fail(message, cause)


cdef void describe_all(vector[native.TensorSpec]& out, specs) except *:
    out.resize(len(specs))
    for i, spec in enumerate(specs):
        out[i].name = spec.name.encode()
        out[i].dtype = to_dtype(spec.dtype)
        out[i].shape = to_shape(spec.shape)


cdef class FunctionModel(Model):
    """`function` takes a list of arrays, and returns a contiguous one for each of `outputs`."""

    def __init__(self, function, inputs, outputs):
        self.model = shared_ptr[native.Model](new NativeModel(<PyObject*>function, invoke))
        cdef native.Model* model = self.model.get()
        describe_all(model.inputs, inputs)
        describe_all(model.outputs, outputs)
        self.fill_in(model.inputs, model.outputs)
