"""Wraps onert's blocking session calls one for one. asyncnnfw.nnfw keeps them in a safe order."""

cimport cython
cimport numpy as cnp
from cpython.pylifecycle cimport Py_IsInitialized
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uint32_t, uintptr_t
from libcpp.memory cimport unique_ptr
from libcpp.string cimport string

from asyncnnfw cimport _native as native
from asyncnnfw.nnfw cimport _onert as onert
from asyncnnfw._models.blob cimport Blob
from asyncnnfw._tensors.arrays cimport describe, to_dtype, to_shape

import os
import weakref

from asyncnnfw._tensors.dtypes import DTYPES
from asyncnnfw._errors import UnsupportedError

cnp.import_array()


cdef extern from "engines/direct.h" namespace "asyncnnfw" nogil:
    void dispose[T](T& owner, unsigned generation)


cdef extern from *:
    """
    #include <thread>
    #include <utility>
    #include "engines/onert/api.h"
    using asyncnnfw::onert::KernelOperands;
    constexpr int KERNEL_SLOTS = 256;
    static void (*call_kernel)(int, KernelOperands*, char*, size_t);

    // onert hands a kernel no context, so each Python kernel needs a function of its own.
    template <int slot>
    static void trampoline(KernelOperands* operands, char* options, size_t length) {
        // An exiting interpreter ends any thread that asks for the GIL by unwinding its stack.
        // That would abort inside onert, so the thread sleeps here until the process has gone.
        struct Park {
            bool armed = true;
            ~Park() { while (armed) std::this_thread::sleep_for(std::chrono::hours(1)); }
        } park;
        if (Py_IsInitialized()) call_kernel(slot, operands, options, length);
        park.armed = false;
    }
    static const auto trampolines = []<int... slots>(std::integer_sequence<int, slots...>) {
        return std::array{&trampoline<slots>...};
    }(std::make_integer_sequence<int, KERNEL_SLOTS>());
    """
    const int KERNEL_SLOTS
    const onert.Evaluate* trampolines
    void (*call_kernel)(int, onert.KernelOperands*, char*, size_t) noexcept nogil


cdef const onert.Api* api
# For each slot in use, a weak reference to the session and an index into its `functions`.
cdef dict kernels = {}
# The sessions that have a run in the background. This keeps them and their arrays alive.
cdef set running = set()


def open_library(path):
    """Returns the runtime's (major, minor) version."""
    global api
    cdef string encoded = os.fsencode(path)
    with nogil:
        api = &onert.Api.open(encoded)
    return api.version >> 24, api.version >> 8 & 0xFFFF


cdef onert.Info to_info(tensor) except *:
    return onert.Info(to_dtype(tensor.dtype), to_shape(tensor.shape))


cdef object to_spec(onert.Info& info):
    cdef native.TensorSpec spec
    spec.dtype = info.dtype()
    spec.shape = info.shape()
    return describe(spec)


cdef cnp.ndarray view_of(onert.Info& info, const void* data, owner):
    cdef native.Shape shape = info.shape()
    cdef cnp.ndarray array = cnp.PyArray_SimpleNewFromData(
        shape.rank, <cnp.npy_intp*>shape.begin(), DTYPES[<int>info.dtype()].num, <void*>data
    )
    if data:  # Otherwise NumPy has allocated the memory.
        cnp.set_array_base(array, owner)
    return array


cdef void evaluate(
    int slot, onert.KernelOperands* operands, char* options, size_t length
) noexcept with gil:
    reference, place = kernels[slot]
    cdef NativeSession session = reference()
    if session.kernel_error is not None:
        return
    # A view may outlive the call, as in a traceback, so it has to keep its memory alive.
    owner = session, session.bound.copy()
    try:
        inputs, outputs = [], []
        for i in range(operands.input_count):
            inputs.append(view_of(operands.inputs[i].info, operands.inputs[i].data, owner))
            inputs[i].flags.writeable = False
        for i in range(operands.output_count):
            outputs.append(view_of(operands.outputs[i].info, operands.outputs[i].data, owner))
        session.functions[place](inputs, outputs, options[:length] if options else b"")
    except BaseException as error:
        session.kernel_error = error


call_kernel = evaluate


@cython.final
@cython.no_gc_clear
cdef class NativeSession:
    """An nnfw_session, which is closed with the last reference. Call `open_library` first."""

    cdef unique_ptr[onert.DirectSession] owner
    cdef onert.DirectSession* session
    cdef unsigned generation
    cdef dict bound  # The arrays that onert holds pointers into.
    cdef list functions, slots
    cdef object kernel_error
    cdef object __weakref__

    def __init__(self, Blob blob not None):
        self.generation = native.fork_generation()
        self.bound, self.functions, self.slots = {}, [], []
        with nogil:
            self.session = new onert.DirectSession(api[0], blob.blob)
        self.owner.reset(self.session)

    def __dealloc__(self):
        # At exit the session and its arrays are leaked: a run may still be using them, and exit
        # must not wait for it.
        if not Py_IsInitialized():
            self.owner.release()
            Py_INCREF(self.bound)
            return
        with nogil:
            dispose(self.owner, self.generation)
        for slot in self.slots or ():
            del kernels[slot]

    def set_workspace(self, const char* path):
        self.session.call(api.set_workspace, path)

    def register_custom_operation(self, const char* name, function):
        """Takes a callable, or the address of a C function."""
        cdef onert.Kernel kernel
        if callable(function):
            entry = weakref.ref(self), len(self.functions)
            self.functions.append(function)
            for slot in range(KERNEL_SLOTS):
                if kernels.setdefault(slot, entry) is entry:
                    break
            else:
                raise UnsupportedError(
                    f"at most {KERNEL_SLOTS} Python kernels can be in use; close some sessions"
                )
            self.slots.append(slot)
            kernel.evaluate = trampolines[<int>slot]
        else:
            kernel.evaluate = <onert.Evaluate><uintptr_t>function
        self.session.call(api.register_custom_op_info, name, &kernel)

    def load_model_from_file(self, const char* path):
        with nogil:
            self.session.set_up(api.load_model_from_file, path)

    def load_circle_from_buffer(self):
        with nogil:
            self.session.load_from_buffer()

    def set_available_backends(self, const char* names):
        self.session.call(api.set_available_backends, names)

    def set_backends_per_operation(self, const char* mapping):
        self.session.call(api.set_backends_per_operation, mapping)

    def set_config(self, bytes key, bytes value):
        if key == b"NUM_THREADS":  # 1.30 refuses it, and 1.31 would set it for every session.
            self.session.session().config[key] = value
        else:
            self.session.call(api.set_config, <const char*>key, <const char*>value)

    def get_config(self, const char* key):
        cdef bytearray value = bytearray(1024)  # onert writes no NUL after EXECUTOR's value.
        self.session.call(api.get_config, key, <char*>value, 1023)
        return value.rstrip(b"\0").decode()

    def set_prepare_config(self, int key):
        self.session.call(api.set_prepare_config, key, b"1")

    def set_execute_config(self, int key):
        self.session.call(api.set_execute_config, key, b"1")

    def reset_execute_config(self):
        self.session.call(api.reset_execute_config)

    def set_signature_run(self, const char* name):
        with nogil:
            self.session.set_up(api.set_signature_run, name)

    def prepare(self):
        with nogil:
            self.session.set_up(api.prepare)

    def specs(self, bint of_inputs):
        cdef uint32_t i, count = 0
        cdef onert.InfoOut info
        if of_inputs:
            self.session.call(api.input_size, &count)
        else:
            self.session.call(api.output_size, &count)
        specs = []
        for i in range(count):
            if of_inputs:
                self.session.call(api.input_tensorinfo, i, &info)
            else:
                self.session.call(api.output_tensorinfo, i, &info)
            specs.append(to_spec(info))
        return specs

    def set_input_tensorinfo(self, uint32_t index, tensor):
        cdef onert.Info info = to_info(tensor)
        self.session.call(api.set_input_tensorinfo, index, &info)

    def set_layout(self, bint of_input, uint32_t index, int layout):
        if of_input:
            self.session.call(api.set_input_layout, index, layout)
        else:
            self.session.call(api.set_output_layout, index, layout)

    def set_float_type(self, bint of_input, uint32_t index):
        if of_input:
            self.session.call(api.set_input_type, index, 0)
        else:
            self.session.call(api.set_output_type, index, 0)

    cdef void* hold(self, key, cnp.ndarray array) except NULL:
        self.bound[key] = array
        return cnp.PyArray_DATA(array)

    def set_input(self, uint32_t index, array):
        cdef int kind = to_info(array).type
        cdef size_t size = array.nbytes
        self.session.call(api.set_input, index, kind, self.hold(("input", index), array), size)

    def set_output(self, uint32_t index, array):
        cdef int kind = to_info(array.reshape(-1)).type
        cdef size_t size = array.nbytes
        self.session.call(api.set_output, index, kind, self.hold(("output", index), array), size)

    def leave_output_inside(self, uint32_t index):
        cdef onert.InfoOut info
        self.session.call(api.output_tensorinfo, index, &info)
        self.session.session().leave_output_inside(index, info)

    def get_output(self, uint32_t index):
        """Returns a copy, because onert reuses the memory."""
        cdef onert.InfoOut info
        cdef const void* data = NULL
        self.session.call(api.get_output, index, &info, &data)
        return view_of(info, data, self).copy()

    cdef raise_kernel_error(self):
        error, self.kernel_error = self.kernel_error, None
        if error is not None:
            raise error

    def run(self):
        try:
            with nogil:
                self.session.call(api.run)
        finally:
            self.raise_kernel_error()

    def run_async(self, bint may_fail):
        self.session.start(may_fail)
        running.add(self)

    def wait(self):
        try:
            with nogil:
                self.session.finish()
        finally:
            running.remove(self)
            self.raise_kernel_error()

    def train_get_traininfo(self):
        cdef onert.TrainInfo info
        self.session.call(api.train_get_traininfo, &info)
        return info

    def train_set_traininfo(self, onert.TrainInfo info):
        self.session.call(api.train_set_traininfo, &info)

    def train_prepare(self):
        with nogil:
            self.session.set_up(api.train_prepare)

    def train_set_input(self, uint32_t index, array):
        cdef onert.Info info = to_info(array)
        self.session.call(api.train_set_input, index, self.hold(("input", index), array), &info)

    def train_set_expected(self, uint32_t index, array):
        cdef onert.Info info = to_info(array)
        cdef void* data = self.hold(("expected", index), array)
        self.session.call(api.train_set_expected, index, data, &info)

    def train_set_output(self, uint32_t index, array):
        cdef size_t size = array.nbytes
        self.session.call(api.train_set_output, index, 0, self.hold(("output", index), array), size)

    def train(self, bint update_weights):
        with nogil:
            self.session.call(api.train, update_weights)

    def train_get_loss(self, uint32_t index):
        cdef float loss = 0
        self.session.call(api.train_get_loss, index, &loss)
        return loss

    def train_import_checkpoint(self, const char* path):
        with nogil:
            self.session.call(api.train_import_checkpoint, path)

    def train_export_checkpoint(self, const char* path):
        with nogil:
            self.session.call(api.train_export_checkpoint, path)

    def train_export_circle(self, const char* path):
        with nogil:
            self.session.call(api.train_export_circle, path)

    def train_export_circleplus(self, const char* path):
        with nogil:
            self.session.call(api.train_export_circleplus, path)

    def set_quantization_type(self, int kind):
        self.session.call(api.set_quantization_type, kind)

    def set_quantized_model_path(self, const char* path):
        self.session.call(api.set_quantized_model_path, path)

    def set_codegen_model_path(self, const char* path):
        self.session.call(api.set_codegen_model_path, path)

    def set_odc_param_minmax_records_count(self, int count):
        self.session.call(api.set_odc_param_minmax_records_count, count)

    def odc_delete_minmax_file(self):
        self.session.call(api.odc_delete_minmax_file)

    def quantize(self):
        with nogil:
            self.session.set_up(api.quantize)

    def codegen(self, const char* target, int preference):
        with nogil:
            self.session.set_up(api.codegen, target, preference)

    def run_with_auto_compilation(self, const char* target, int preference):
        try:
            with nogil:
                self.session.set_up(api.run_with_auto_compilation, target, preference)
        finally:
            self.raise_kernel_error()
