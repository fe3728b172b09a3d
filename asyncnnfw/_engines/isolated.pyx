"""A model and its runners in a worker process. The native half is in csrc/worker."""

from libcpp.memory cimport shared_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector

from asyncnnfw cimport _native as native
from asyncnnfw._engines.model cimport Model, Runner, make_spec
from asyncnnfw._native cimport raise_native_error

import importlib.resources
import os


cdef extern from "worker/isolated.h" namespace "asyncnnfw::worker" nogil:
    cdef cppclass Launch:
        string program
        vector[string] environment
        string label
        bint float_io
        double load_limit, trial_limit, grace

    cdef cppclass NativeModel "asyncnnfw::worker::IsolatedModel"(native.Model):
        vector[native.TensorSpec] stored_inputs
        vector[native.TensorSpec] stored_outputs

    cdef cppclass NativeRunner "asyncnnfw::worker::IsolatedRunner"(native.Runner):
        double run_trial(
            vector[native.TensorView]&, vector[native.Tensor]&
        ) except +raise_native_error

    shared_ptr[native.Model] load_isolated(
        const string&, const native.ModelSpec&, const Launch&
    ) except +raise_native_error


cdef extern from "worker/empty_axes.h" namespace "asyncnnfw::worker" nogil:
    shared_ptr[native.Model] with_empty_axes_tried(
        shared_ptr[native.Model], const string&, const native.ModelSpec&, Launch
    ) except +raise_native_error


cdef Launch make_launch(source, bint float_io, limits) except *:
    cdef Launch launch
    launch.program = os.fsencode(importlib.resources.files("asyncnnfw") / "asyncnnfw-worker")
    launch.environment = [b"=".join(entry) for entry in os.environb.copy().items()]
    launch.label = source.label.encode(errors="replace")
    launch.float_io = float_io
    launch.load_limit, launch.trial_limit, launch.grace = limits
    return launch


def guard_empty_axes(
    Model model not None, str engine, source, settings, limits, *,
    str signature="", int threads=1, bint float_io=False,
):
    """Has the model's later runners try each new pattern of empty axes in a worker process."""
    model.model = with_empty_axes_tried(
        model.model,
        engine.encode(),
        make_spec(source, settings, signature, threads, 1),
        make_launch(source, float_io, limits),
    )


cdef class IsolatedModel(Model):
    """Raises Crash if loading kills the process, or overruns.

    The process lives for as long as this object, or any of its runners.
    """

    def __init__(
        self, str engine, source, settings, limits, *,
        str signature="", int threads=1, int runners=1, bint float_io=False,
    ):
        cdef string name = engine.encode()
        cdef native.ModelSpec spec = make_spec(source, settings, signature, threads, runners)
        cdef Launch launch = make_launch(source, float_io, limits)
        self.generation = native.fork_generation()
        self.folder = source.folder
        with nogil:
            self.model = load_isolated(name, spec, launch)
        cdef NativeModel* model = <NativeModel*>self.model.get()
        self.fill_in(model.stored_inputs, model.stored_outputs)


cdef class IsolatedRunner(Runner):
    """Its `run` raises Crash if the process dies or overruns. The next run starts another."""

    def __init__(self, IsolatedModel model not None):
        super().__init__(model)

    cdef double run_on(self, vector[native.TensorView]& inputs) except -1 nogil:
        return (<NativeRunner*>self.runner.get()).run_trial(inputs, self.outputs)
