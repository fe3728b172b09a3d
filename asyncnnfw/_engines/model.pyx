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
from collections import namedtuple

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
    void dispose[T](T& owner, unsigned generation)


cdef extern from "worker/isolated.h" namespace "asyncnnfw::worker" nogil:
    cdef cppclass NativeLaunch "asyncnnfw::worker::Launch":
        string program
        vector[string] environment
        string label
        bint float_io
        double step_limit, run_limit, grace

    cdef cppclass IsolatedModel(native.Model):
        vector[native.TensorSpec] stored_inputs
        vector[native.TensorSpec] stored_outputs

    shared_ptr[native.Model] load_isolated(
        const string&, const native.ModelSpec&, const NativeLaunch&
    ) except +raise_native_error


Py_AtExit(native.prepare_for_exit)

Launch = namedtuple("Launch", "program step_seconds run_seconds grace_seconds")


cdef native.Settings encode(settings) except *:
    return {key.encode(): os.fsencode(value) for key, value in settings.items()}


def backends(str engine, settings):
    """Lists the name and description of each device that the engine's runtime finds."""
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


cdef NativeLaunch make_launch(launch, source, bint float_io) except *:
    cdef NativeLaunch made
    made.program, made.step_limit, made.run_limit, made.grace = launch
    made.environment = [b"=".join(entry) for entry in os.environb.copy().items()]
    made.label = source.label.encode(errors="replace")
    made.float_io = float_io
    return made


cdef class Model:
    """A model that an engine has loaded. See ModelSpec in csrc/engines/engine.h.

    With a `launch` it is in a worker process, which lives for as long as this or any of its
    runners. Loading it or running it then raises Crash if that process dies or overruns.
    """

    def __cinit__(self):
        self.generation = native.fork_generation()
        self.isolation = "thread"
        self.runners = []

    def __init__(
        self, str engine, source, settings, launch=None,
        str signature="", int threads=1, int runners=1, bint float_io=False,
    ):
        cdef string name = engine.encode()
        cdef native.ModelSpec spec = make_spec(source, settings, signature, threads, runners)
        cdef NativeLaunch how
        cdef IsolatedModel* isolated
        self.folder = source.folder
        if launch is not None:
            self.isolation, how = "process", make_launch(launch, source, float_io)
            with nogil:
                self.model = load_isolated(name, spec, how)
            isolated = <IsolatedModel*>self.model.get()
            self.fill_in(isolated.stored_inputs, isolated.stored_outputs)
            return
        with nogil:
            self.model = load_model(name, spec)
        cdef native.Model* stored = self.model.get()
        if float_io:
            self.model = with_float_io(self.model)
        self.fill_in(stored.inputs, stored.outputs)

    def runner(self):
        self.runners.append(Runner(self))
        return self.runners[-1]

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
        """Leaves the engine to the runners that a scheduler has taken, and closes the others."""
        while self.runners:
            self.runners.pop().close()
        with nogil:
            dispose(self.model, self.generation)


cdef class Runner:
    """Runs a model on the calling thread, until a pool takes it over for a worker."""

    def __init__(self, Model model not None):
        self.generation = native.fork_generation()
        self.folder, self.isolation = model.folder, model.isolation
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
            self.seconds = self.runner.get().run_trial(views, self.outputs)
        return [take_array(self.outputs[i]) for i in range(self.outputs.size())]
