# Declarations of csrc/engines/onert, for _binding.pyx and _signature.pyx.
from libc.stdint cimport int32_t, uint32_t
from libcpp.memory cimport shared_ptr
from libcpp.string cimport string
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from asyncnnfw._native cimport Blob, DType, Shape, TensorSpec, TensorView, raise_native_error


cdef extern from "formats/tflite.h" namespace "asyncnnfw::tflite" nogil:
    cdef cppclass Graph:
        int subgraph
        string signature
        vector[string] signatures, custom_operators
        vector[TensorSpec] inputs, outputs
        bint has_dense_layer, has_convolution, shapes_may_follow_data


cdef extern from "engines/indices.h" namespace "asyncnnfw" nogil:
    void check_indices(const Graph&, const vector[TensorView]&) except +raise_native_error


cdef extern from "engines/onert/direct.h" namespace "asyncnnfw::onert" nogil:
    cdef cppclass Contents:
        Graph graph
        bint is_chained, is_opaque

    Contents inspect(const Blob&, const string&, const string&) except +raise_native_error
    shared_ptr[const Blob] with_graph_first(
        shared_ptr[const Blob], const Graph&
    ) except +raise_native_error

    cdef cppclass Info:
        int32_t type
        Info()
        Info(DType, const Shape&) except +raise_native_error
        DType dtype() except +raise_native_error
        Shape shape() except +raise_native_error

    cdef cppclass InfoOut(Info):
        pass

    cdef struct TrainInfo:
        float learning_rate
        uint32_t batch_size
        int32_t loss, reduction, optimizer, trainable_ops

    cdef cppclass Operand:
        Info info
        void* data

    cdef cppclass KernelOperands:
        size_t input_count, output_count
        Operand* inputs
        Operand* outputs

    ctypedef void (*Evaluate "decltype(asyncnnfw::onert::Kernel::evaluate)")(
        KernelOperands*, char*, size_t
    ) noexcept

    cdef cppclass Kernel:
        Evaluate evaluate

    # The C++ compiler checks each call's arguments against api.h.
    cdef cppclass Function:
        pass

    cdef cppclass Api:
        uint32_t version
        Function set_workspace, load_model_from_file, register_custom_op_info
        Function set_available_backends, set_backends_per_operation, set_config, get_config
        Function set_prepare_config, set_execute_config, reset_execute_config
        Function set_signature_run, prepare, train_prepare
        Function input_size, output_size, input_tensorinfo, output_tensorinfo, set_input_tensorinfo
        Function set_input_layout, set_output_layout, set_input_type, set_output_type
        Function set_input, set_output, run, get_output
        Function train_get_traininfo, train_set_traininfo, train_set_input, train_set_expected
        Function train_set_output, train, train_get_loss
        Function train_import_checkpoint, train_export_checkpoint
        Function train_export_circle, train_export_circleplus
        Function set_quantization_type, set_quantized_model_path, quantize
        Function set_codegen_model_path, codegen, run_with_auto_compilation
        Function set_odc_param_minmax_records_count, odc_delete_minmax_file

        @staticmethod
        const Api& open(const string&) except +raise_native_error

    cdef cppclass Session:
        unordered_map[string, string] config
        void leave_output_inside(uint32_t, const Info&) except +raise_native_error

    cdef cppclass DirectSession:
        DirectSession(const Api&, shared_ptr[const Blob]) except +raise_native_error
        Session& session()
        void call(...) except +raise_native_error
        void set_up(...) except +raise_native_error
        void load_from_buffer() except +raise_native_error
        void start(bint) except +raise_native_error
        void finish() except +raise_native_error
