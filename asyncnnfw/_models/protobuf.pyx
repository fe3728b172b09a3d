"""Reads a protocol buffer in place, with the native reader.

The `onnx` package's parser would copy all the weights, and hold the GIL while it does.
"""

cimport cython
from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_GET_BUFFER, PyMemoryView_GetContiguous
from libc.stdint cimport int64_t, uint64_t
from libcpp.string cimport string
from libcpp.vector cimport vector

from asyncnnfw._native cimport raise_native_error


cdef extern from "formats/protobuf.h" namespace "asyncnnfw::protobuf" nogil:
    cdef cppclass Bytes "std::string_view":
        Bytes()
        Bytes(const char*, size_t)
        const char* data()
        size_t size()

    cdef cppclass Field:
        uint64_t number
        Bytes bytes, whole

    cdef cppclass NativeMessage "asyncnnfw::protobuf::Message":
        NativeMessage()
        NativeMessage(Bytes)
        Bytes text()
        NativeMessage child(int) except +raise_native_error
        vector[NativeMessage] children(int) except +raise_native_error
        vector[int64_t] numbers(int) except +raise_native_error
        int64_t number(int, int64_t) except +raise_native_error
        string fixed(int) except +raise_native_error
        vector[Field] fields() except +raise_native_error


cdef str decode(Bytes text):
    # Names that are not UTF-8 must stay distinct, and survive being written back.
    return text.data()[:text.size()].decode("utf-8", "surrogateescape") if text.size() else ""


@cython.final
cdef class Message:
    """One message. Fields go by number, and an absent one is empty. Damage is a ModelError."""

    cdef NativeMessage message
    cdef object file
    cdef const char* start

    def __init__(self, file):
        self.file = PyMemoryView_GetContiguous(file, PyBUF_READ, b"C")
        self.start = <const char*>PyMemoryView_GET_BUFFER(self.file).buf
        self.message = NativeMessage(Bytes(self.start, self.file.nbytes))

    cdef Message wrap(self, NativeMessage inner):
        cdef Message message = Message.__new__(Message)
        message.message, message.file, message.start = inner, self.file, self.start
        return message

    cdef view(self, Bytes part):
        cdef Py_ssize_t first = part.data() - self.start if part.size() else 0
        return self.file[first:first + part.size()]

    @property
    def data(self):
        return self.view(self.message.text())

    def child(self, int field):
        return self.wrap(self.message.child(field))

    def children(self, int field):
        cdef vector[NativeMessage] found = self.message.children(field)
        return [self.wrap(found[i]) for i in range(found.size())]

    def text(self, int field):
        return decode(self.message.child(field).text())

    def texts(self, int field):
        cdef vector[NativeMessage] found = self.message.children(field)
        return tuple([decode(found[i].text()) for i in range(found.size())])

    def number(self, int field, int64_t absent=0):
        return self.message.number(field, absent)

    def numbers(self, int field):
        return self.message.numbers(field)

    def fixed(self, int field):
        return self.message.fixed(field)

    def fields(self):
        """Lists each field's number, its contents as a message, and its whole encoding."""
        cdef vector[Field] found = self.message.fields()
        return [
            (found[i].number, self.wrap(NativeMessage(found[i].bytes)), self.view(found[i].whole))
            for i in range(found.size())
        ]
