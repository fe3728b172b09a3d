"""A request as its event loop sees it: from submission until its caller has the result."""

cimport cython
cimport numpy as cnp
from cpython.contextvars cimport PyContext_Enter, PyContext_Exit
from cpython.dict cimport PyDict_GetItem
from cpython.exc cimport PyErr_CheckSignals
from cpython.ref cimport Py_INCREF, PyObject
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.math cimport INFINITY
from libcpp.atomic cimport atomic
from libcpp.memory cimport make_shared

from asyncnnfw cimport _native as native
from asyncnnfw._runtime cimport scheduler
from asyncnnfw._tensors.arrays cimport take_array, view_or_copy
from asyncnnfw._tensors.outputs cimport Outputs
from asyncnnfw._tensors.quick cimport quick_convert

import copy
import sys
import weakref
from time import monotonic

from asyncnnfw._errors import PROGRESS, DeadlineError, StateError, error_from, timed_out
from asyncnnfw._runtime import loops
from asyncnnfw._runtime.conversions import Conversion, Converter

cnp.import_array()

# By the id of the asyncio loop or trio token. Each loop owns its port, so that a loop which is
# dropped without being closed can still be collected.
cdef dict ports = {}
cdef dict modules = sys.modules
cdef object asyncio_loop = None
# Converting fewer elements takes less time than handing them to another thread.
cdef Py_ssize_t LARGE_CONVERSION = 1 << 17
cdef atomic[int] blocked_threads
# A signal that the system hands to another thread does not wake the one that must act on it.
cdef double SIGNAL_CHECK_SECONDS = 0.1


cpdef running_loop():
    """Returns the asyncio loop that the caller is a task of, or None under trio."""
    global asyncio_loop
    if asyncio_loop is None:
        asyncio_loop = loops.asyncio_loop_getter()
    return None if is_trio() else asyncio_loop()


cdef bint is_trio() except -1:
    """Trio may be running inside an asyncio loop, as in a notebook."""
    sniffio = modules.get("sniffio")
    if sniffio is None or (state := getattr(sniffio, "thread_local", None)) is None:
        return False
    name = state.name
    return name is not None and name == "trio"


cdef bint is_traced() except -1:
    """This is `tracing.enabled`, without the cost of a Python call."""
    trace = modules.get("opentelemetry.trace")
    return trace is not None and getattr(trace, "_TRACER_PROVIDER", None) is not None


cdef extern from *:
    """
    // The port whose drain is stepping tasks on this thread, and its loop's `loop_mark`.
    static thread_local struct { void* port; void* mark; } stepping;
    """
    void* stepping_port "stepping.port"
    void* stepping_mark "stepping.mark"
    PyObject* PyThreadState_GetDict()


cdef void* loop_mark() noexcept:
    """In Python 3.11, returns an object that stands for this thread's asyncio loop, or null.

    Asking that version's asyncio for the loop calls getpid, which is 8% of a small request.
    """
    return PyDict_GetItem(<object>PyThreadState_GetDict(), "__asyncio_running_event_loop__")


cdef CompletionPort current_port():
    if stepping_mark != NULL and stepping_mark == loop_mark() and not is_trio():
        if (<CompletionPort>stepping_port).generation == native.fork_generation():
            return <CompletionPort>stepping_port
    key = running_loop()
    if key is None:
        key = loops.trio_token()
    reference = ports.get(<size_t><void*>key)
    cdef CompletionPort port = None if reference is None else <CompletionPort>reference()
    if port is None:
        return CompletionPort(key)
    if port.generation != native.fork_generation():
        raise StateError("this event loop served requests before a fork; use a new one")
    return port


def run_blocking(pool, inputs, timeout, priority, bint spare_cpu):
    """Runs one request for a thread that has no loop, through a port of the request's own."""
    cdef CompletionPort port = CompletionPort.__new__(CompletionPort)
    port.port = make_shared[scheduler.CompletionPort](False)
    port.generation = native.fork_generation()
    port.pending, port.after_drain = set(), []
    cdef Call call = pool.submit(inputs, timeout, priority, False, port)
    cdef double due, left = INFINITY
    cdef bint watch, rung
    try:
        due = INFINITY if timeout is None else <double>monotonic() + <double>timeout
        while not call.done:
            if timeout is not None:
                left = due - <double>monotonic()
            with nogil:
                # Among other callers, watching would take a core from them or from a worker.
                watch = blocked_threads.fetch_add(1) == 0 and spare_cpu
                rung = port.port.get().wait(min(left, SIGNAL_CHECK_SECONDS), watch)
                blocked_threads.fetch_sub(1)
            if rung:
                port.drain()
            elif left <= 0:
                call.expire()
            spare_cpu = False
            PyErr_CheckSignals()
    finally:
        call.cancel()
    return call.outputs()


cdef int lend(scheduler.Request* request, tuple arrays) except -1:
    for i in range(request.inputs.size()):
        if request.inputs[i].dtype == native.DType.text:
            request.inputs[i].data = view_or_copy(<cnp.ndarray>arrays[i], request.texts).data
        else:
            request.inputs[i].data = <native.byte*>cnp.PyArray_DATA(<cnp.ndarray>arrays[i])
    return 0


cdef extern from *:
    """
    #include <utility>
    static PyObject* take_cause(const asyncnnfw::Error& error) {
        void* cause = error.cause ? std::exchange(*error.cause, nullptr) : nullptr;
        return cause ? static_cast<PyObject*>(cause) : Py_NewRef(Py_None);
    }
    """
    object take_cause(native.Error& error)


cdef exception_for(native.Error& error):
    return with_cause(error_from(native.exception_name(error.kind()), error.what()), error)


cdef with_cause(exception, native.Error& error):
    if (cause := take_cause(error)) is not None:
        exception.__cause__ = cause
    return exception


cdef class PoolHandle:
    """What a call needs of the pool that it went to."""

    cdef tuple convert(self, tuple arrays):
        if not self.is_plain or len(arrays) != len(self.dtypes):
            return self.reader.convert(arrays)
        converted = []
        for array, dtype in zip(arrays, self.dtypes):
            if (array := quick_convert(array, dtype)) is None:
                return self.reader.convert(arrays)
            converted.append(array)
        return tuple(converted)


@cython.final
cdef class CompletionPort:
    """Hands ended requests to their callers. Only the thread that runs its loop may use it."""

    def __init__(self, key):
        self.port = make_shared[scheduler.CompletionPort]()
        self.generation = native.fork_generation()
        self.pending = set()
        self.after_drain = []
        self.driver = loops.drive(key, self)
        self.loop = self.driver.loop
        cdef size_t address = <size_t><void*>key
        ports[address] = weakref.ref(self, lambda _: ports.pop(address, None))

    def fileno(self):
        return self.port.get().fd()

    def drain(self, _keep_alive=None):
        """The loop calls this when the descriptor is readable."""
        global stepping_port, stepping_mark
        cdef void* owner
        if self.generation != native.fork_generation():
            return  # Reading the descriptor in a forked child would take the parent's wake-up.
        if self.next_arrived == self.arrived.size():
            self.port.get().collect(self.arrived)
            self.next_arrived = 0
        self.draining = True
        # Under nest_asyncio a task may run the loop, which cannot then call this a second time.
        self.direct = self.loop is not None and not hasattr(self.loop, "_nest_patched")
        stepping_port, stepping_mark = <void*>self, loop_mark() if self.direct else NULL
        # A loop that a task runs by hand must not get a mark at the same address.
        _mark = <object>stepping_mark if stepping_mark != NULL else None
        try:
            while self.next_arrived < self.arrived.size():
                owner = self.arrived[self.next_arrived].get().owner
                self.arrived[self.next_arrived].reset()
                self.next_arrived += 1
                if owner == NULL:
                    continue
                call = <object>owner
                if type(call) is Call:
                    (<Call>call).arrive()
                else:
                    call.arrive()  # A generator's stream.
            # Two rounds let a stream's reader run, and then its source. There are no more, because
            # stages could go on waking each other for ever.
            for _round in range(2):
                for _ in range(len(self.after_drain)):
                    self.after_drain.pop(0)()
            if self.after_drain:
                self.port.get().ring()
        except BaseException:
            self.port.get().ring()  # A task raised KeyboardInterrupt or SystemExit.
            raise
        finally:
            self.draining = False
            stepping_mark = NULL
            self.nudge_later(None)

    cdef nudge_later(self, PoolHandle handle):
        """Has the pool told of its quietly queued requests once the burst is over."""
        if handle is not None and self.to_nudge is None and not self.draining:
            self.port.get().ring()  # For a drain on the loop's next turn, which ends the burst.
        if self.to_nudge is not None and self.to_nudge is not handle:
            self.to_nudge.pool.get().nudge()
        self.to_nudge = handle

    def close(self):
        """The loop is gone, so nobody is left to resume."""
        for owner in list(self.pending):
            owner.abandon()
        if self.generation == native.fork_generation():
            self.port.get().close()


cdef stop_conversion(Call call):
    if (conversion := call.conversion) is not None:
        call.conversion = None
        if call.handle.generation == native.fork_generation():
            conversion.stop()


# The inputs must outlive __dealloc__, which takes them back from the workers.
@cython.final
@cython.no_gc_clear
@cython.freelist(256)
cdef class Call:
    """One request. Awaiting it waits for its end, and cancelling that wait withdraws it."""

    def __dealloc__(self):
        if self.request and self.request.get().owner != NULL:
            self.request.get().owner = NULL
            self.withdraw(scheduler.Ending.cancelled)

    cdef begin(self, timeout):
        self.request.get().owner = <void*>self
        self.port.pending.add(self)
        if timeout is not None and self.port.driver is not None:
            self.timer = self.port.driver.call_later(timeout, self.expire)

    cdef supply(self):
        """Converts the inputs, now that there is room for them."""
        try:
            if self.convert_elsewhere():
                return
        except BaseException:  # Ctrl-C, which may be raised in any Python code.
            self.withdraw(scheduler.Ending.refused)
            stop_conversion(self)
            raise
        self.supply_now()

    cdef supply_now(self):
        try:
            if (conversion := self.conversion) is not None:
                self.conversion = None
                if conversion.error is not None:
                    raise copy.copy(conversion.error)
                self.arrays = tuple(conversion.arrays)
            self.arrays = self.handle.convert(self.arrays)
            lend(self.request.get(), self.arrays)
        except BaseException:
            self.withdraw(scheduler.Ending.refused)
            raise
        self.request.get().deferred = False
        self.handle.pool.get().supply(self.request.get()[0])

    cdef bint convert_elsewhere(self) except -1:
        """Hands a large conversion to a thread, which has the loop call `converted`."""
        cdef Py_ssize_t size = 0
        cdef cnp.ndarray array
        for array, dtype in zip(self.arrays, self.handle.dtypes):
            same_type = cnp.PyArray_EquivTypes(array.descr, dtype)
            if not (same_type and cnp.PyArray_IS_C_CONTIGUOUS(array)):
                size += cnp.PyArray_SIZE(array)
        if size < LARGE_CONVERSION or self.port.driver is None:
            return False
        if self.port.converter is None:
            self.port.converter = Converter(loops.call_soon_from_any_thread(self.port.loop))
        self.conversion = Conversion(self.arrays, self.handle.reader.infos, self.converted)
        try:
            self.port.converter.add(self.conversion)
        except RuntimeError:
            self.conversion = None
        return self.conversion is not None

    def converted(self):
        if self.handle.generation != native.fork_generation():
            return
        try:
            return self.supply_now()
        except BaseException as error:
            self.refuse(error)
        self.finish()

    cdef refuse(self, error):
        self.error = copy.copy(error)
        if not isinstance(error, Exception):
            self.cancel()
            raise error

    cdef arrive(self):
        cdef scheduler.Request* request = self.request.get()
        if request.ended.load():
            request.wait_for_readers()
        else:
            try:
                return self.supply()
            except BaseException as error:
                self.refuse(error)
        self.finish()

    cdef bint withdraw(self, scheduler.Ending ending) except -1:
        """Takes the inputs back. Returns false if the request had ended by itself."""
        if self.handle.generation != native.fork_generation():
            return True
        cdef bint withdrawn = self.handle.pool.get().withdraw(self.request.get()[0], ending)
        self.request.get().wait_for_readers()
        return withdrawn

    cdef finish(self):
        waiter, on_done, timer = self.waiter, self.on_done, self.timer
        self.waiter = self.on_done = self.timer = self.arrays = None
        self.done = True
        self.request.get().owner = NULL
        self.port.pending.discard(self)
        cdef bint direct = self.port.direct and not self.cancelled
        try:
            if self.conversion is not None:
                stop_conversion(self)
            try:
                if self.span is not None:
                    self.end_span()
            finally:  # The application's span processor may have raised.
                if on_done is not None and not self.cancelled:
                    on_done(self)
            if timer is not None:
                timer.cancel()
        except BaseException:  # Ctrl-C, which may be raised in any Python code.
            direct = False
            raise
        finally:
            if type(waiter) is Waiter:
                (<Waiter>waiter).resume(direct)
            elif waiter is not None:
                waiter()

    cdef end_span(self):
        cdef scheduler.Request* request = self.request.get()
        span, self.span = self.span, None
        span.set(queued=self.waited + request.timing.queued, computed=request.timing.computed)
        if request.timing.batch_size:
            device = self.handle.device_names[request.timing.device]
            span.set(batch_size=request.timing.batch_size, device=device)
        span.end(GeneratorExit() if self.cancelled else self.failure())

    def expire(self):
        if not self.done and self.withdraw(scheduler.Ending.expired):
            self.expired = True
            self.finish()

    def abandon(self):
        """The port calls this when its loop is gone."""
        self.waiter = self.timer = None
        self.cancel()

    cpdef cancel(self):
        if self.done:
            return
        self.withdraw(scheduler.Ending.cancelled)
        self.cancelled = True
        self.finish()

    cdef failure(self):
        """Makes the exception of a request that has ended, or returns None if it has a result.

        An exception that the call kept would keep the caller's frame, and so its inputs.
        """
        cdef scheduler.Request* request = self.request.get()
        if self.error is not None:
            return copy.copy(self.error)
        if not self.expired:
            if not request.error.has_value():
                return None
            name = native.exception_name(request.error.value().kind())
            error = error_from(name, request.error.value().what())
            if type(error) is not DeadlineError:
                return error
        return timed_out(PROGRESS[<int>request.progress])

    def outputs(self):
        """Returns the Outputs, or raises the request's error."""
        if self.result is not None:
            return self.result
        if self.cancelled or not self.done:
            raise StateError("the request has no result: it was cancelled, or has not ended")
        cdef scheduler.Request* request = self.request.get()
        if request.error.has_value():
            raise with_cause(self.failure(), request.error.value())
        if self.expired or self.error is not None:
            raise self.failure()
        arrays = PyTuple_New(request.outputs.size())
        for i in range(request.outputs.size()):
            array = take_array(request.outputs[i])
            Py_INCREF(array)
            PyTuple_SET_ITEM(arrays, i, array)
        if self.handle.present is not None:
            arrays, self.state = self.handle.present(arrays)
        cdef Outputs outputs = Outputs.__new__(Outputs)
        outputs.arrays = arrays
        outputs.names = self.handle.names
        outputs.queued = self.waited + request.timing.queued
        outputs.computed = request.timing.computed
        outputs.batch_size = request.timing.batch_size
        outputs.device = <str>self.handle.device_names[request.timing.device]
        self.result = outputs
        return outputs

    def set_waiter(self, waiter):
        """Has `waiter()` called at the end, however that comes."""
        self.waiter = waiter

    def __await__(self):
        if self.port.loop is None:
            return self.port.driver.wait(self).__await__()
        cdef Waiter waiter = Waiter.__new__(Waiter)
        waiter.call = self
        return waiter


@cython.final
@cython.freelist(256)
cdef class Waiter:
    """What an asyncio task waits on: as much of the Future protocol as tasks use.

    A real Future would queue each task's wake-up on the loop, which costs more than all the rest
    of a small request. The port is itself a loop callback, so it can step the tasks directly.
    """

    cdef Call call
    cdef object callback, context, message
    cdef public bint _asyncio_future_blocking

    def __iter__(self):
        return self

    def __next__(self):
        if self.call.done:
            raise StopIteration
        self._asyncio_future_blocking = True
        return self

    def close(self):
        self.call.waiter = None
        self.call.cancel()

    def throw(self, error, value=None, _traceback=None):
        self.close()
        raise error if value is None else value

    def get_loop(self):
        return self.call.port.loop

    def add_done_callback(self, callback, *, context):
        self.callback = callback
        self.context = context
        self.call.waiter = self

    def done(self):
        return self.call.done

    def cancelled(self):
        return self.call.cancelled

    def result(self):
        if self.call.cancelled:
            raise loops.cancelled_error(self.message)

    def cancel(self, msg=None):
        if self.call.done:
            return False
        self.message = msg
        self.call.cancel()
        return True

    cdef resume(self, bint direct):
        callback, context = self.callback, self.context
        self.callback = self.context = None
        if not direct:
            self.call.port.loop.call_soon(callback, self, context=context)
            return
        PyContext_Enter(context)
        try:
            callback(self)
        finally:
            PyContext_Exit(context)
