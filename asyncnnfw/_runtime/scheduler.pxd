# Declarations of csrc/scheduler.
from libc.stdint cimport int64_t, uint64_t
from libcpp cimport bool
from libcpp.atomic cimport atomic
from libcpp.memory cimport shared_ptr, unique_ptr
from libcpp.optional cimport optional
from libcpp.string cimport string
from libcpp.vector cimport vector

from asyncnnfw._native cimport (
    DType, Error, Runner, Shape, Tensor, TensorView, byte, raise_native_error
)


cdef extern from "scheduler/pool.h" namespace "asyncnnfw" nogil:
    cdef enum class Progress:
        pass

    cdef cppclass Timing:
        double queued, computed
        int64_t batch_size
        size_t device

    cdef cppclass Request:
        vector[TensorView] inputs
        vector[Tensor] texts
        size_t text_bytes
        int64_t priority
        bool deferred, alone
        shared_ptr[CompletionPort] port
        void* owner
        int64_t rows
        size_t bytes
        vector[Tensor] outputs
        optional[Error] error
        Progress progress
        Timing timing
        atomic[bool] ended
        void wait_for_readers()

    cdef cppclass Slice:
        shared_ptr[Request] request
        int64_t rows
        optional[Error] error

    cdef cppclass CompletionPort:
        int fd()
        void ring()
        bool wait(double, bool)
        void collect(vector[shared_ptr[Request]]&)
        void close()

    cdef cppclass InputAxis:
        int input
        int axis

    cdef cppclass PadValue:
        byte* data()

    cdef cppclass InputLayout:
        DType dtype
        Shape shape
        int axis
        int same_rows
        bool per_row
        bool any_rank
        bool padded
        PadValue pad_value

    cdef cppclass Trim:
        int axis
        InputAxis source

    cdef cppclass OutputLayout:
        string name
        int axis
        vector[Trim] trims, rows, lengths
        Shape shape

    cdef cppclass Tie:
        InputAxis first
        InputAxis second

    cdef cppclass Bound:
        InputAxis at
        int64_t least, most

    cdef cppclass BatchLayout:
        vector[InputLayout] inputs
        vector[OutputLayout] outputs
        vector[Tie] ties, same_rows, same_lengths
        vector[Bound] bounds, paddable_lengths
        bool splittable, nan_runs_alone, moderate_floats, needs_same_lengths
        optional[int] mask
        bool measure(Request&)
        bool compatible(const Request&, const Request&, bool) except +raise_native_error

    cdef cppclass DevicePolicy:
        bool merge
        int64_t max_rows, first_limit
        vector[int64_t] sizes
        double max_seconds
        vector[double] element_seconds
        bool pad
        int64_t free_elements
        vector[int64_t] lengths
        double max_delay
        vector[int] threads
        double seconds

    cdef cppclass OutputRule:
        double worst, typical, floor, noise, labels, scale
        int steps, signs
        bool is_strict
        int64_t zero_point
        vector[double] usual

    optional[string] difference(
        const OutputRule&, const TensorView&, const TensorView&
    ) except +raise_native_error

    cdef cppclass DeviceGuard:
        pass

    cdef cppclass GuardConfig:
        string device, precision
        vector[string] input_names
        vector[OutputRule] rules
        int rows_to_trust, rows_after_fault, cpu_threads
        bool in_half, compiles_shapes
        vector[double] input_limits
        vector[int] scored_outputs
        unique_ptr[Runner] cpu
        shared_ptr[DeviceGuard] inner

    cdef cppclass DeviceWorkers:
        DevicePolicy policy
        vector[unique_ptr[Runner]] runners
        shared_ptr[DeviceGuard] guard

    cdef cppclass Limits:
        size_t requests
        size_t bytes
        bool reject

    cdef cppclass PoolConfig:
        BatchLayout layout
        vector[DeviceWorkers] devices
        Limits limits
        int cpus

    cdef cppclass Bucket "asyncnnfw::Histogram::Bucket":
        uint64_t count
        double least, most

    cdef cppclass Histogram:
        vector[Bucket] buckets
        double unit, total

    cdef cppclass DeviceStats:
        uint64_t completed, elements, padding, wide_batches
        Histogram batch_size, queue_time, compute_time
        void add(const DeviceStats&)

    cdef cppclass Stats:
        uint64_t failed, expired, cancelled, rejected, queued, crashes
        vector[DeviceStats] devices
        void add(const Stats&)

    cdef enum class SubmitResult "asyncnnfw::Pool::SubmitResult":
        queued, queued_quietly, waiting, invited, wrong_shape, too_large, full, closed

    cdef enum class Ending "asyncnnfw::Pool::Ending":
        cancelled, expired, refused

    cdef cppclass Pool:
        @staticmethod
        shared_ptr[Pool] start(PoolConfig&) except +raise_native_error
        SubmitResult submit(const shared_ptr[Request]&, double, bool) except +
        void nudge() except +
        void supply(Request&) except +
        bool withdraw(Request&, Ending) except +
        void close(bool) except +
        void join() except +
        Stats stats() except +


cdef extern from "scheduler/rows.h" namespace "asyncnnfw" nogil:
    bool merge(
        const BatchLayout&, vector[Slice]&, int64_t, vector[Tensor]&, vector[int64_t]&
    ) except +raise_native_error
    void split(
        const BatchLayout&, vector[Slice]&, int64_t, vector[Tensor]&, vector[TensorView]&
    ) except +raise_native_error
