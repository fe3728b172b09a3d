"""Blocking access to the engines, for the thread that opens a session."""

from cpython.pylifecycle cimport Py_AtExit
from libcpp.memory cimport shared_ptr, unique_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector

from asyncnnfw cimport _native as native
from asyncnnfw._models.blob cimport Blob
from asyncnnfw._native cimport raise_native_error
from asyncnnfw._tensors.arrays cimport copy_array, describe, take_array, text

import os

import numpy as np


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
    unique_ptr[native.Runner] make_runner(native.Model&) except +raise_native_error
    double timed_run(
        native.Runner&, vector[native.TensorView]&, vector[native.Tensor]&
    ) except +raise_native_error
    void dispose[T](T& owner, unsigned generation)


Py_AtExit(native.prepare_for_exit)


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


def release_free_memory():
    with nogil:
        native.release_free_memory()


cdef str name_of(native.Reshaping reshaping):
    if reshaping == native.Reshaping.cheap:
        return "cheap"
    return "cached" if reshaping == native.Reshaping.cached else "costly"


cdef native.ModelSpec make_spec(source, settings, str signature, int threads, int runners) except *:
    cdef native.ModelSpec spec
    spec.blob = (<Blob?>source.blob).blob
    spec.format = source.format.encode()
    spec.folder = os.fsencode(source.path)
    if source.weights is not None:
        spec.weights = (<Blob?>source.weights).blob
    spec.signature = signature.encode()
    spec.threads = threads
    spec.runners = runners
    spec.settings = encode(settings)
    return spec


cdef class Model:
    """A model that an engine has loaded. See ModelSpec in csrc/engines/engine.h."""

    def __init__(
        self, str engine, source, settings, *,
        str signature="", int threads=1, int runners=1, bint float_io=False,
    ):
        cdef string name = engine.encode()
        cdef native.ModelSpec spec = make_spec(source, settings, signature, threads, runners)
        self.generation = native.fork_generation()
        self.folder = source.folder
        with nogil:
            self.model = load_model(name, spec)
        cdef native.Model* stored = self.model.get()
        if float_io:
            self.model = with_float_io(self.model)
        self.fill_in(stored.inputs, stored.outputs)

    cdef fill_in(self, vector[native.TensorSpec]& inputs, vector[native.TensorSpec]& outputs):
        """Fills in the attributes, given the stored inputs and outputs."""
        cdef native.Model* model = self.model.get()
        self.stored_inputs = tuple([describe(tensor) for tensor in inputs])
        self.stored_outputs = tuple([describe(tensor) for tensor in outputs])
        self.inputs = tuple([describe(tensor) for tensor in model.inputs])
        self.outputs = tuple([describe(tensor) for tensor in model.outputs])
        self.optional_inputs = tuple([describe(tensor) for tensor in model.optional_inputs])
        self.signatures = tuple([text(key) for key in model.signatures])
        self.notes = tuple([text(note) for note in model.notes])
        self.reshaping = name_of(model.reshaping)

    def __dealloc__(self):
        with nogil:
            dispose(self.model, self.generation)

    def close(self):
        """Leaves the loaded model to its runners, even if a traceback still refers to this."""
        with nogil:
            dispose(self.model, self.generation)


cdef class Runner:
    """Runs a model on the calling thread, until a pool takes it over for a worker."""

    def __init__(self, Model model not None):
        self.generation = native.fork_generation()
        self.folder = model.folder
        if not model.model:
            raise ValueError("the model is closed")
        with nogil:
            self.runner = make_runner(model.model.get()[0])
        self.inputs.resize(len(model.inputs))
        self.outputs.resize(len(model.outputs))

    def __dealloc__(self):
        with nogil:
            dispose(self.runner, self.generation)

    def close(self):
        """Releases the engine now, even if a traceback still refers to this object."""
        with nogil:
            dispose(self.runner, self.generation)

    cdef double run_on(self, vector[native.TensorView]& inputs) except -1 nogil:
        return timed_run(self.runner.get()[0], inputs, self.outputs)

    def run(self, arrays):
        """Takes arrays of the model's dtypes and ranks. Leaves the engine's time in `seconds`."""
        cdef vector[native.TensorView] views
        cdef size_t i
        if not self.runner or <size_t>len(arrays) != self.inputs.size():
            raise ValueError("the runner is closed or in a pool, or the number of inputs is wrong")
        for i in range(self.inputs.size()):
            copy_array(np.asarray(arrays[i], order="C"), self.inputs[i])
            views.push_back(self.inputs[i].view())
        with nogil:
            self.seconds = self.run_on(views)
        return [take_array(self.outputs[i]) for i in range(self.outputs.size())]
