"""A model's bytes in native memory, and what the native readers find in them."""

from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_GET_BUFFER, PyMemoryView_GetContiguous
from libcpp.memory cimport shared_ptr
from libcpp.set cimport set as cpp_set
from libcpp.string cimport string

from asyncnnfw cimport _native as native
from asyncnnfw._native cimport raise_native_error

import os


cdef extern from "engines/direct.h" namespace "asyncnnfw" nogil:
    shared_ptr[const native.Blob] make_blob(const void*, size_t) except +raise_native_error
    shared_ptr[const native.Blob] make_blob(int) except +raise_native_error


cdef extern from "formats/onnx.h" namespace "asyncnnfw" nogil:
    cpp_set[string] onnx_weight_files "asyncnnfw::onnx::weight_files"(
        native.Bytes
    ) except +raise_native_error
    cpp_set[string] tflite_weight_files "asyncnnfw::tflite::weight_files"(
        native.Bytes
    ) except +raise_native_error

    cdef cppclass OnnxGraph "asyncnnfw::onnx::Graph":
        bint quantized, halved

    cdef cppclass TfliteGraph "asyncnnfw::tflite::Graph":
        bint quantized

    OnnxGraph describe_onnx "asyncnnfw::onnx::describe"(native.Bytes) except +raise_native_error
    TfliteGraph describe_tflite "asyncnnfw::tflite::describe"(
        native.Bytes, const string&
    ) except +raise_native_error


cdef class Blob:
    def __init__(self, data):
        view = PyMemoryView_GetContiguous(data, PyBUF_READ, b"C")
        self.size = view.nbytes
        cdef const void* start = PyMemoryView_GET_BUFFER(view).buf
        with nogil:
            self.blob = make_blob(start, self.size)

    @staticmethod
    def of_file(int fd):
        """Keeps the file itself, so nothing else may change it."""
        cdef Blob blob = Blob.__new__(Blob)
        blob.blob = make_blob(fd)
        blob.size = blob.blob.get().bytes().size()
        return blob

    def __dealloc__(self):
        with nogil:
            self.blob.reset()

    def fileno(self):
        return self.blob.get().file().fd()

    def release(self):
        """Leaves this one empty. The memory goes once no engine uses it."""
        cdef shared_ptr[const native.Blob] held = self.blob
        self.blob, self.size = EMPTY.blob, 0
        with nogil:
            held.reset()


cdef Blob EMPTY = Blob(b"")


def weight_files(Blob blob not None, str format):
    cdef cpp_set[string] names
    if format == "onnx":
        with nogil:
            names = onnx_weight_files(blob.blob.get().bytes())
    elif format == "tflite":
        with nogil:
            names = tflite_weight_files(blob.blob.get().bytes())
    return [os.fsdecode(name) for name in names]


def check_tflite(Blob blob not None, str signature):
    """Raises for a TFLite or circle file that is not safe to read in Python."""
    describe_tflite(blob.blob.get().bytes(), signature.encode())


def narrowest_type(Blob blob not None, str format):
    """Names the narrowest type that the model computes in: "int8", "float16" or "float32"."""
    cdef OnnxGraph graph
    if format != "onnx":
        return "int8" if describe_tflite(blob.blob.get().bytes(), b"").quantized else "float32"
    graph = describe_onnx(blob.blob.get().bytes())
    return "int8" if graph.quantized else "float16" if graph.halved else "float32"
