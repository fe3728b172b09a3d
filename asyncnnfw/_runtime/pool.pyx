"""The native pool: setting it up, and the way in for each request."""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY, isnan
from libc.stdint cimport int64_t
from libc.string cimport memcpy
from libcpp.memory cimport make_shared, shared_ptr
from libcpp.utility cimport move
from libcpp.vector cimport vector

from asyncnnfw cimport _native as native
from asyncnnfw._runtime cimport scheduler
from asyncnnfw._runtime.calls cimport (
    Call, CompletionPort, PoolHandle, current_port, is_traced, lend
)
from asyncnnfw._engines.model cimport Runner
from asyncnnfw._runtime.batches cimport bounds_of, set_layout, set_rule
from asyncnnfw._runtime.counters cimport Counters
from asyncnnfw._tensors.arrays cimport text_size, to_dtype
from asyncnnfw._tensors.outputs cimport Names, Outputs
from asyncnnfw._tensors.quick cimport quick_view
from asyncnnfw._runtime.scheduler cimport SubmitResult

import functools
import operator

from asyncnnfw._errors import ClosedError, InputError, QueueFullError, StateError
from asyncnnfw._runtime import tracing
from asyncnnfw._tensors.interface import present

cnp.import_array()


cdef set_guard(shared_ptr[scheduler.DeviceGuard]& out, guard):
    cdef scheduler.GuardConfig config
    if guard is None:
        return
    config.device, config.precision = guard.device.encode(), guard.precision.encode()
    config.input_names = [name.encode() for name in guard.input_names]
    config.rules.resize(len(guard.rules))
    for i, rule in enumerate(guard.rules):
        set_rule(config.rules[i], rule)
    config.rows_to_trust, config.rows_after_fault = guard.rows_to_trust, guard.rows_after_fault
    config.in_half, config.compiles_shapes = guard.in_half, guard.compiles_shapes
    config.cpu_threads, config.input_limits = guard.cpu_threads, guard.input_limits
    config.scored_outputs = guard.scored_outputs
    set_guard(config.inner, guard.inner)
    if guard.cpu is not None:
        config.cpu = move((<Runner?>guard.cpu).runner)
    (&out)[0] = make_shared[scheduler.DeviceGuard](config)


cdef set_device(scheduler.DeviceWorkers& out, policy, runners, guard):
    cdef Runner runner
    set_guard(out.guard, guard)
    out.policy.merge = policy.merge
    out.policy.first_limit = policy.first_limit
    out.policy.sizes = policy.sizes
    out.policy.pad = policy.pad
    out.policy.free_elements = policy.free_elements
    out.policy.lengths = policy.lengths
    out.policy.max_delay = policy.max_delay
    out.policy.threads = policy.threads
    # A model that does not batch has made a few cold runs at most, which say little.
    out.policy.seconds = policy.seconds if policy.merge else 0
    if policy.max_rows is not None:
        out.policy.max_rows = policy.max_rows
    if policy.max_seconds is not None:
        out.policy.max_seconds = policy.max_seconds
        out.policy.element_seconds = policy.element_seconds
    for runner in runners:
        out.runners.push_back(move(runner.runner))


cdef object copy_of(cnp.ndarray array):
    """Copies a C-contiguous array. NumPy's own copy costs several times more on a small one."""
    cdef cnp.ndarray copy = cnp.PyArray_SimpleNew(array.ndim, array.shape, cnp.PyArray_TYPE(array))
    memcpy(cnp.PyArray_DATA(copy), cnp.PyArray_DATA(array), cnp.PyArray_NBYTES(array))
    return copy


@cython.final
cdef class Pool(PoolHandle):
    """A queue and its workers. They stop when the last reference to this goes."""

    cdef tuple input_names
    cdef bint has_text
    cdef vector[native.TensorView] blank_inputs
    cdef scheduler.Limits limits
    cdef object folder, may_share
    cdef public Pool successor  # Set before closing, to send latecomers on to another model.
    cdef public object model_name  # For spans.

    def __init__(
        self, reader, outputs, layout, devices, *,
        max_queue, max_queue_bytes, reject, cpus, folder,
    ):
        """`devices` has each one's policy, runners and guard, by name. `join` removes `folder`."""
        cdef scheduler.PoolConfig config
        self.reader = reader
        self.folder = folder
        self.names = Names([info.name for info in outputs.infos], outputs.positions)
        self.input_names = tuple([info.name for info in reader.infos])
        self.dtypes = tuple([info.dtype for info in layout.inputs])
        self.has_text = any([dtype.hasobject for dtype in self.dtypes])
        self.is_plain = not (self.has_text or reader.interface.state)
        if reader.interface.state or reader.interface.map_keys:
            self.present = functools.partial(present, reader.interface)
        set_layout(config.layout, layout)
        for i, info in enumerate(reader.infos):
            config.layout.inputs[i].any_rank = info.shape is None
        config.layout.bounds = bounds_of(reader.interface.bounds)
        self.may_share = layout.may_share
        self.blank_inputs.resize(len(self.dtypes))
        for i in range(self.blank_inputs.size()):
            self.blank_inputs[i].dtype = config.layout.inputs[i].dtype
            self.blank_inputs[i].shape = config.layout.inputs[i].shape
        config.devices.resize(len(devices))
        self.device_names = tuple(devices)
        for i, (policy, runners, guard) in enumerate(devices.values()):
            set_device(config.devices[i], policy, runners, guard)
        self.limits.requests = max_queue
        self.limits.bytes = max_queue_bytes
        self.limits.reject = reject
        config.limits = self.limits
        config.cpus = cpus
        self.generation = native.fork_generation()
        with nogil:
            self.pool = scheduler.Pool.start(config)

    def __dealloc__(self):
        if self.inherited():
            new shared_ptr[scheduler.Pool](self.pool)
        elif self.pool:
            self.pool.get().close(False)

    cpdef bint inherited(self) noexcept:
        """Whether this is a forked child's copy, which has no workers."""
        return self.generation != native.fork_generation()

    cpdef check_process(self):
        if self.inherited():
            raise StateError(
                "this session was opened before a fork, and its workers stayed with the parent; "
                "open a session in each process, after forking"
            )

    cdef bint usable(self, arrays) except -1:
        """Whether workers can copy from these objects as they are."""
        if len(<tuple>arrays) != len(self.dtypes):
            return False
        for i in range(self.blank_inputs.size()):
            array = (<tuple>arrays)[i]
            if not (
                type(array) is cnp.ndarray
                and cnp.PyArray_NDIM(<cnp.ndarray>array) == self.blank_inputs[i].shape.rank
                and cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>array)
                and cnp.PyArray_EquivTypes((<cnp.ndarray>array).descr, <cnp.dtype>self.dtypes[i])
            ):
                return False
        return True

    cdef tuple quick_views(self, tuple values):
        """Returns None unless each is a number, or an array that needs a common conversion."""
        if not self.is_plain or len(values) != len(self.dtypes):
            return None
        views = []
        for i in range(self.blank_inputs.size()):
            view = quick_view(values[i], self.dtypes[i], self.blank_inputs[i].shape.rank)
            if view is None:
                return None
            views.append(view)
        return tuple(views)

    cdef tuple in_order(self, inputs):
        """Orders the usual forms of request, without the reader's help."""
        if type(inputs) is list or type(inputs) is tuple:
            return tuple(inputs)
        if type(inputs) is dict and len(<dict>inputs) == len(self.input_names):
            return tuple([(<dict>inputs).get(name) for name in self.input_names])
        if type(inputs) is Outputs:
            return (<Outputs>inputs).arrays
        return (inputs,)

    cpdef Call submit(self, inputs, timeout, priority, bint copy, CompletionPort port=None):
        """Checks a request and queues it. Its inputs are borrowed until it ends, unless `copy`."""
        if not is_traced():
            return self.submit_untraced(inputs, timeout, priority, copy, port)
        cdef Call call
        span = tracing.span("run", model=self.model_name)
        try:
            call = self.submit_untraced(inputs, timeout, priority, copy, port)
        except BaseException as error:
            span.end(error)
            raise
        call.span = span
        return call

    cpdef Call submit_untraced(
        self, inputs, timeout, priority, bint copy, CompletionPort port=None
    ):
        self.check_process()
        if port is None:  # A stream knows its own, which saves asyncio's getpid call.
            port = current_port()
        cdef double seconds = INFINITY
        cdef int64_t level
        try:
            level = priority if type(priority) is int else operator.index(priority)
            if timeout is not None:
                seconds = timeout
                if isnan(seconds):
                    raise TypeError
        except (TypeError, OverflowError):
            raise InputError(
                "timeout must be seconds or None, and priority a 64-bit integer; "
                f"got timeout={timeout!r} and priority={priority!r}"
            ) from None

        cdef tuple arrays = self.in_order(inputs)
        cdef bint usable = self.is_plain and self.usable(arrays)
        if not usable:
            arrays = self.quick_views(arrays) or self.reader.arrays(inputs)
            usable = not self.has_text and self.usable(arrays)

        cdef Call call = Call.__new__(Call)
        call.request = make_shared[scheduler.Request]()
        cdef scheduler.Request* request = call.request.get()
        cdef cnp.ndarray array
        cdef double size = 0
        request.inputs = self.blank_inputs
        if <size_t>len(arrays) > request.inputs.size():
            for dtype in self.reader.optional_dtypes(arrays):
                request.inputs.resize(request.inputs.size() + 1)
                request.inputs.back().dtype = to_dtype(dtype)
        for i in range(request.inputs.size()):
            array = <cnp.ndarray>arrays[i]
            request.inputs[i].shape.rank = array.ndim
            for axis in range(array.ndim):
                request.inputs[i].shape[axis] = array.shape[axis]
            if request.inputs[i].dtype == native.DType.text:
                request.text_bytes += text_size(array, self.limits.bytes)
            if copy:
                size += <double>cnp.PyArray_SIZE(array) * native.item_size(request.inputs[i].dtype)
        if copy and size + request.text_bytes <= self.limits.bytes:
            if usable:
                arrays = tuple([copy_of(array) for array in arrays])
            else:
                arrays = self.reader.convert(arrays, copy=True)
                usable = True
        if usable:
            lend(request, arrays)
        request.deferred = not usable
        if self.may_share is not None:
            request.alone = not self.may_share(tuple([each.shape for each in arrays]))
        request.priority = level
        request.port = port.port
        call.arrays = arrays
        call.port = port
        call.handle = self

        # Only streams copy, and they submit one request after another.
        cdef bint in_burst = port.draining or (copy and len(port.pending) > 0)
        cdef SubmitResult result = self.pool.get().submit(call.request, seconds, in_burst)
        if result == SubmitResult.closed and self.successor is not None:
            return self.successor.submit_untraced(inputs, timeout, priority, copy, port)
        if result in (
            SubmitResult.wrong_shape, SubmitResult.too_large, SubmitResult.full, SubmitResult.closed
        ):
            raise self.refusal(result, arrays, request.bytes)
        if result == SubmitResult.invited:
            call.supply()
        # From here on, losing the call withdraws the request.
        call.begin(max(seconds, 0) if seconds < 1e9 else None)
        if result == SubmitResult.queued_quietly:
            port.nudge_later(self)
        return call

    cdef refusal(self, SubmitResult result, arrays, size_t size):
        if result == SubmitResult.wrong_shape:
            return self.reader.shape_error(arrays)
        if result == SubmitResult.too_large:
            empty = [array.shape for array in arrays if not array.size]
            note = f", counting each 0 in the shape {empty[0]} as 1" if empty else ""
            return InputError(
                f"the request has {size} bytes{note}, more than "
                f"max_queue_bytes={self.limits.bytes}; "
                "send less at once, or open the session with a higher limit"
            )
        if result == SubmitResult.full:
            return QueueFullError(
                f"the queue is full (max_queue={self.limits.requests}, max_queue_bytes="
                f"{self.limits.bytes}); try again later, or open with overflow='wait'"
            )
        return ClosedError("the session is closed")

    def close(self, bint drain):
        if not self.inherited():
            self.pool.get().close(drain)

    def join(self):
        """Blocks until the pool is closed and its workers are gone."""
        if not self.inherited():
            with nogil:
                self.pool.get().join()
        if self.folder is not None:
            self.folder.remove()

    @property
    def max_queue_bytes(self):
        return self.limits.bytes

    def counters(self):
        self.check_process()
        cdef Counters counters = Counters.__new__(Counters)
        counters.stats = self.pool.get().stats()
        return counters
