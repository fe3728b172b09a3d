# Declarations of csrc/support and csrc/engines, for every extension module.
from libc.stdint cimport int64_t
from libcpp.map cimport map
from libcpp.memory cimport shared_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector


cdef extern from "<cstddef>" namespace "std" nogil:
    cdef cppclass byte:
        pass


cdef extern from "support/error.h" namespace "asyncnnfw" nogil:
    cdef enum class ErrorKind:
        deadline

    const char* exception_name(ErrorKind)

    cdef cppclass Error:
        ErrorKind kind()
        const char* what()


cdef extern from *:
    """
    #include "support/error.h"
    static inline void raise_native_error() {
        asyncnnfw::Error native = asyncnnfw::current_error(asyncnnfw::ErrorKind::inference);
        PyObject* errors = PyImport_ImportModule("asyncnnfw._errors");
        if (!errors) return;
        PyObject* error = PyObject_CallMethod(
            errors, "error_from", "yy", asyncnnfw::exception_name(native.kind()), native.what());
        Py_DECREF(errors);
        if (!error) return;
        PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error)), error);
        Py_DECREF(error);
    }
    """
    # For `except +raise_native_error`: raises the C++ exception in flight as one of ours.
    void raise_native_error()


cdef extern from "support/tensor.h" namespace "asyncnnfw" nogil:
    cdef enum class DType:
        text, bf16, count

    cdef cppclass Text:
        Text()
        Text(const char*, size_t)
        const char* data()
        size_t size()

    cdef cppclass DTypeFacts:
        const char* name

    DTypeFacts facts(DType)
    size_t item_size(DType)

    enum: kMaxRank
    const int kNoAxis
    const int64_t kDynamic

    cdef cppclass Shape:
        int rank
        int64_t& operator[](int)
        const int64_t* begin()
        bint admits(const Shape&, int)

    cdef cppclass TensorSpec:
        string name
        string alias
        DType dtype
        Shape shape
        double scale
        int64_t zero_point
        bint has_rank

    cdef cppclass TensorView:
        DType dtype
        Shape shape
        byte* data


cdef extern from "support/buffer.h" namespace "asyncnnfw" nogil:
    cdef cppclass Buffer:
        byte* data()
        void* release()

    cdef cppclass Tensor:
        DType dtype
        Shape shape
        Buffer buffer
        byte* allocate(DType, const Shape&) except +raise_native_error
        void assign(const TensorView&) except +raise_native_error
        Text keep(Text) except +raise_native_error
        size_t bytes() except +raise_native_error
        TensorView view()


cdef extern from "support/platform.h" namespace "asyncnnfw" nogil:
    cdef cppclass MemoryFile:
        int fd()

    cdef cppclass Bytes "std::span<std::byte>":
        size_t size()

    cdef cppclass Blob:
        Bytes bytes()
        const MemoryFile& file()

    void release_free_memory()


cdef extern from "support/process.h" namespace "asyncnnfw" nogil:
    unsigned fork_generation()
    void prepare_for_exit()


cdef extern from "engines/engine.h" namespace "asyncnnfw" nogil:
    ctypedef map[string, string] Settings

    cdef cppclass ModelSpec:
        shared_ptr[const Blob] blob
        string format
        string folder
        shared_ptr[const Blob] weights
        string signature
        int threads
        int runners
        Settings settings

    cdef cppclass Runner:
        double run_trial(vector[TensorView]&, vector[Tensor]&) except +raise_native_error

    cdef enum class Reshaping:
        cheap, cached, costly

    cdef cppclass Model:
        vector[TensorSpec] inputs
        vector[TensorSpec] outputs
        vector[TensorSpec] optional_inputs
        vector[string] signatures
        vector[string] notes
        Reshaping reshaping

    cdef cppclass Backend:
        string name
        string description
