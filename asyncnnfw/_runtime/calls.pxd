from libcpp.memory cimport shared_ptr
from libcpp.vector cimport vector

from asyncnnfw cimport _native as native
from asyncnnfw._runtime cimport scheduler
from asyncnnfw._tensors.outputs cimport Names


cdef class PoolHandle:
    cdef shared_ptr[scheduler.Pool] pool
    cdef unsigned generation
    cdef object reader
    cdef object present  # Makes the outputs and the hidden state, or None if that takes nothing.
    cdef Names names
    cdef tuple dtypes, device_names
    cdef bint is_plain  # Whether its inputs are all numbers that a request gives.

    cdef tuple convert(self, tuple arrays)


cdef class CompletionPort:
    cdef shared_ptr[scheduler.CompletionPort] port
    cdef unsigned generation
    cdef object driver, loop, converter
    cdef set pending
    cdef vector[shared_ptr[scheduler.Request]] arrived
    cdef size_t next_arrived
    cdef bint draining, direct
    cdef list after_drain  # Callbacks that a drain ends with.
    cdef PoolHandle to_nudge
    cdef object __weakref__

    cdef nudge_later(self, PoolHandle handle)


cdef class Call:
    cdef shared_ptr[scheduler.Request] request
    cdef PoolHandle handle
    cdef CompletionPort port
    cdef tuple arrays
    cdef object timer, waiter, error, result, conversion, span
    cdef readonly bint done
    cdef readonly tuple state  # The hidden state after the request, once `outputs` has returned.
    cdef bint cancelled, expired
    cdef public object on_done
    cdef public double waited  # The seconds that it had queued before it was submitted.

    cdef begin(self, timeout)
    cdef supply(self)
    cdef supply_now(self)
    cdef bint convert_elsewhere(self) except -1
    cdef refuse(self, error)
    cdef arrive(self)
    cdef bint withdraw(self, scheduler.Ending ending) except -1
    cdef finish(self)
    cdef end_span(self)
    cpdef cancel(self)
    cdef failure(self)


cpdef running_loop()
cdef bint is_traced() except -1
cdef CompletionPort current_port()
cdef exception_for(native.Error& error)
cdef int lend(scheduler.Request* request, tuple arrays) except -1
