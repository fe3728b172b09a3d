"""Blocking access to the engines, for the thread that opens a session."""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from cpython.pylifecycle cimport Py_AtExit
from cpython.ref cimport Py_INCREF
from libc.stdlib cimport free
from libc.string cimport memcpy
from libcpp.memory cimport shared_ptr, unique_ptr
from libcpp.optional cimport optional
from libcpp.string cimport string
from libcpp.vector cimport vector

from asyncnnfw cimport _native as native
from asyncnnfw._native cimport raise_native_error

import os
from collections import namedtuple

from asyncnnfw._dtypes import DTYPES

cnp.import_array()


cdef extern from "engines/registry.h" namespace "asyncnnfw" nogil:
    shared_ptr[native.Model] load_model(
        const string&, const native.ModelSpec&
    ) except +raise_native_error
    vector[native.Backend] list_backends(
        const string&, const native.Settings&
    ) except +raise_native_error


cdef extern from "engines/float_io.h" namespace "asyncnnfw" nogil:
    shared_ptr[native.Model] with_float_io(shared_ptr[native.Model]) except +raise_native_error


cdef extern from "engines/direct.h" namespace "asyncnnfw" nogil:
    shared_ptr[const native.Blob] make_blob(const void*, size_t) except +raise_native_error
    unique_ptr[native.Runner] make_runner(native.Model&) except +raise_native_error
    double timed_run(
        native.Runner&, vector[native.Tensor]&, vector[native.Tensor]&
    ) except +raise_native_error
    void dispose[T](T& owner, unsigned generation)


cdef extern from "formats/onnx.h" namespace "asyncnnfw::onnx" nogil:
    cdef cppclass OnnxValue "asyncnnfw::onnx::Value":
        string name
        optional[native.Shape] shape
        vector[string] symbols

    cdef cppclass OnnxGraph "asyncnnfw::onnx::Graph":
        vector[OnnxValue] inputs
        bint quantizes_dynamically

    OnnxGraph describe_onnx "asyncnnfw::onnx::describe"(native.Bytes) except +raise_native_error


cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        type, cnp.dtype, int, cnp.npy_intp*, cnp.npy_intp*, void*, int, void*
    )


TensorSpec = namedtuple("TensorSpec", "name alias dtype shape scale zero_point")

cdef tuple dtypes = DTYPES
# Up to this size, a copy into NumPy's own memory is cheaper than handing ours over.
cdef size_t COPY_LIMIT = 1024

Py_AtExit(native.prepare_for_exit)


cdef str text(const string& value):
    return value.decode("utf-8", "replace")


cdef object describe(native.TensorSpec& spec):
    shape = tuple([
        spec.shape[axis] if spec.shape[axis] >= 0 else None for axis in range(spec.shape.rank)
    ])
    return TensorSpec(
        text(spec.name), text(spec.alias), dtypes[<int>spec.dtype], shape, spec.scale,
        spec.zero_point,
    )


cdef void free_block(object capsule) noexcept:
    free(PyCapsule_GetPointer(capsule, NULL))


cdef object take_array(native.Tensor& tensor):
    """The tensor as an array that belongs to the caller. The tensor may lose its memory."""
    cdef cnp.dtype dtype = <cnp.dtype>dtypes[<int>tensor.dtype]
    cdef size_t size = tensor.bytes()
    cdef void* data = tensor.buffer.data()
    cdef bint copy = size <= COPY_LIMIT
    Py_INCREF(dtype)  # Stolen by the array.
    cdef cnp.ndarray array = <cnp.ndarray>PyArray_NewFromDescr(
        cnp.ndarray, dtype, tensor.shape.rank, <cnp.npy_intp*>tensor.shape.begin(), NULL,
        NULL if copy else data, 0 if copy else cnp.NPY_ARRAY_CARRAY, NULL,
    )
    if copy:
        memcpy(cnp.PyArray_DATA(array), data, size)
    else:
        cnp.set_array_base(array, PyCapsule_New(tensor.buffer.release(), NULL, free_block))
    return array


cdef native.Settings encode(settings) except *:
    return {key.encode(): os.fsencode(value) for key, value in settings.items()}


def backends(str engine, settings):
    """The (name, description) of each device that the engine's runtime finds."""
    cdef string name = engine.encode()
    cdef native.Settings encoded = encode(settings)
    cdef vector[native.Backend] found
    with nogil:
        found = list_backends(name, encoded)
    return [(text(backend.name), text(backend.description)) for backend in found]


def survey_onnx(Blob blob not None):
    """Whether the graph quantizes dynamically, and each input's dimension names or None."""
    cdef OnnxGraph graph
    with nogil:
        graph = describe_onnx(blob.blob.get().bytes())
    symbols = {}
    for value in graph.inputs:
        names = [text(symbol) for symbol in value.symbols]
        symbols[text(value.name)] = names if value.shape.has_value() else None
    return graph.quantizes_dynamically, symbols


cdef class Blob:
    """A private copy of a model's bytes."""

    def __init__(self, const unsigned char[::1] data):
        self.size = data.shape[0]
        cdef const void* start = &data[0] if self.size else NULL
        with nogil:
            self.blob = make_blob(start, self.size)

    def __dealloc__(self):
        with nogil:
            self.blob.reset()

    def fileno(self):
        return self.blob.get().file().fd()


cdef class Model:
    """A model that an engine has loaded. See ModelSpec in csrc/engines/engine.h."""

    def __init__(
        self, str engine, Blob blob not None, str format, settings, *,
        path="", str signature="", int threads=1, int runners=1, bint float_io=False,
    ):
        cdef string name = engine.encode()
        cdef native.ModelSpec spec
        spec.blob = blob.blob
        spec.format = format.encode()
        spec.path = os.fsencode(path)
        spec.signature = signature.encode()
        spec.threads = threads
        spec.runners = runners
        spec.settings = encode(settings)
        self.generation = native.fork_generation()
        with nogil:
            self.model = load_model(name, spec)
        cdef native.Model* model = self.model.get()
        self.stored_inputs = tuple([describe(tensor) for tensor in model.inputs])
        self.stored_outputs = tuple([describe(tensor) for tensor in model.outputs])
        if float_io:
            self.model = with_float_io(self.model)
            model = self.model.get()
        self.inputs = tuple([describe(tensor) for tensor in model.inputs])
        self.outputs = tuple([describe(tensor) for tensor in model.outputs])
        self.signatures = tuple([text(key) for key in model.signatures])
        self.notes = tuple([text(note) for note in model.notes])
        self.reshaping = ("cheap", "cached", "costly")[<int>model.reshaping]

    def __dealloc__(self):
        with nogil:
            dispose(self.model, self.generation)


cdef class Runner:
    """Runs a model on the calling thread, until a pool takes it over for a worker."""

    def __init__(self, Model model not None):
        self.generation = native.fork_generation()
        with nogil:
            self.runner = make_runner(model.model.get()[0])
        self.inputs.resize(len(model.inputs))
        self.outputs.resize(len(model.outputs))

    def __dealloc__(self):
        with nogil:
            dispose(self.runner, self.generation)

    def run(self, arrays):
        """Takes arrays of the model's dtypes and ranks. Leaves the engine's time in `seconds`."""
        cdef cnp.ndarray array
        cdef native.Shape shape
        cdef void* data
        cdef size_t i, size
        if not self.runner or <size_t>len(arrays) != self.inputs.size():
            raise ValueError("the runner belongs to a pool, or the number of inputs is wrong")
        for i in range(self.inputs.size()):
            array = cnp.PyArray_GETCONTIGUOUS(arrays[i])
            shape.rank = min(array.ndim, native.kMaxRank)
            for axis in range(shape.rank):
                shape[axis] = array.shape[axis]
            data = self.inputs[i].allocate(<native.DType><int>dtypes.index(array.dtype), shape)
            size = self.inputs[i].bytes()
            memcpy(data, cnp.PyArray_DATA(array), size)
        with nogil:
            self.seconds = timed_run(self.runner.get()[0], self.inputs, self.outputs)
        return [take_array(self.outputs[i]) for i in range(self.outputs.size())]
