"""The bounded buffers between a stream's source, its stages and its reader. Nothing here waits.

An entry is (position, value). The position is that of the source's item which the value came from,
and the value may be a Failure. After a pipeline's stage, an Origin stands for the position.
"""

cimport cython

from asyncnnfw._runtime.calls cimport Call, current_port

import asyncio
from collections import deque

import anyio

from asyncnnfw._streaming.endpoint import served_model
from asyncnnfw._streaming.failures import labelled

# A stream reads so much ahead for each worker, unless it is given a number of items.
cdef size_t BYTES_AHEAD = 32 << 20
cdef Py_ssize_t STEPS_AHEAD = 16


class Wake(asyncio.Future):
    """A future whose task can be stepped at once, rather than on the loop's next turn."""

    def add_done_callback(self, callback, *, context):
        self.callback, self.context = callback, context
        asyncio.Future.add_done_callback(self, callback, context=context)

    def set(self):
        if not self.done():
            self.set_result(None)

    def resume(self):
        if not self.done():
            self.remove_done_callback(self.callback)
            self.set_result(None)
            self.context.run(self.callback, self)


@cython.final
cdef class Signal:
    """Wakes the tasks that wait for a change, and costs almost nothing while there are none.

    On asyncio, a change during the port's drain wakes them at its end. So the reader takes a batch
    of results, and the source refills the queue, in the same turn of the loop.
    """

    def __init__(self):
        self.port = current_port()
        self.waiters = []

    cpdef notify(self, _call=None):
        while self.waiters:
            waiter = self.waiters.pop(0)
            if self.port.draining and self.port.loop is not None:
                self.port.after_drain.append(waiter.resume)
            else:
                waiter.set()

    async def wait(self):
        waiter = anyio.Event() if self.port.loop is None else Wake(loop=self.port.loop)
        self.waiters.append(waiter)
        try:
            await (waiter.wait() if self.port.loop is None else waiter)
        finally:
            if waiter in self.waiters:
                self.waiters.remove(waiter)


@cython.final
cdef class Failure:
    def __init__(self, error, place, position):
        self.error = error
        if isinstance(error, (StopIteration, StopAsyncIteration)):  # It would pass for the end.
            self.error = RuntimeError(f"{place} raised {type(error).__name__}")
            self.error.__cause__ = error
        self.note = f"in {place}, on item {position} of the source"

    def delivered(self, bint returned):
        return labelled(self.error, self.note, self.carried, returned)


cdef class Buffer:
    """Holds entries in order. `place` names whoever fills it, for the notes on errors.

    Writers wait on `room` while it is full. After `take` gives None, readers wait on `ready`.
    With `errors_end`, its writers stop once it has `failed`.
    """

    def __init__(self, place, limit):
        self.place = place
        self.limit = limit
        self.entries = deque()
        self.ready, self.room = Signal(), Signal()

    cpdef bint full(self) except -1:
        return len(self.entries) >= self.limit

    cpdef admit(self, position, item):
        self.put(position, item)

    cpdef tuple take(self):
        if not self.entries:
            return None
        if len(self.entries) - 1 <= self.limit // 2:  # Refills in runs, to save task switches.
            self.room.notify()
        return self.entries.popleft()

    def ended(self):
        return not (self.writers or self.entries)

    def fail(self, position, failure):
        self.failed = True
        self.put(position, failure)

    def writer_left(self):
        self.writers -= 1
        self.ready.notify()

    def clear(self):
        self.entries.clear()
        self.ready.notify()
        self.room.notify()

    cdef put(self, position, value):
        self.entries.append((position, value))
        self.ready.notify()


cdef class Items(Buffer):
    cdef object copy

    def __init__(self, place, limit, copy):
        super().__init__(place, limit)
        self.copy = copy

    cpdef admit(self, position, item):
        Buffer.admit(self, position, self.copy(item))


cdef size_t size_of(request) except? 0:
    cdef size_t size = 0
    if type(request) is list:
        for array in <list>request:
            if array is not None:
                size += <size_t>array.nbytes
    return size


cdef class StepInputs(Items):
    """Holds a sequence's requests, each a list of arrays and None. Large ones fill it early."""

    cdef size_t bytes, most_bytes

    def __init__(self, place, limit, copy, endpoint):
        super().__init__(place, limit or STEPS_AHEAD, copy)
        most = served_model(endpoint).pool.max_queue_bytes
        self.most_bytes = most if limit else min(most, BYTES_AHEAD)

    cpdef bint full(self) except -1:
        return Buffer.full(self) or self.bytes >= self.most_bytes

    cdef put(self, position, value):
        self.bytes += size_of(value)
        Buffer.put(self, position, value)

    def put_back(self, entry):
        self.bytes += size_of(entry[1])
        self.entries.appendleft(entry)

    cpdef tuple take(self):
        cdef tuple entry = Buffer.take(self)
        if entry is not None:
            self.bytes -= size_of(entry[1])
        return entry


@cython.final
cdef class Window:
    """Submits a stream's requests, and says when enough are in flight."""

    def __init__(self, endpoint, limit):
        """With no `limit`, it takes what keeps the workers busy."""
        served = served_model(endpoint)
        self.endpoint, self.port = endpoint, current_port()
        self.limit = limit or served.capacity
        self.workers = served.workers
        self.most_bytes = served.pool.max_queue_bytes
        self.usual_bytes = self.most_bytes if limit else self.workers * BYTES_AHEAD

    cdef bint full(self, Py_ssize_t count) noexcept:
        if count >= self.limit or self.bytes >= self.most_bytes:
            return True
        return self.bytes >= self.usual_bytes and count > self.workers

    cdef Call submit(self, item, timeout, priority):
        pool = served_model(self.endpoint).pool
        cdef Call call = pool.submit(item, timeout, priority, True, self.port)
        self.bytes += call.request.get().bytes
        return call


cdef class Requests(Buffer):
    cdef Window window

    def __init__(self, place, limit, endpoint):
        self.window = Window(endpoint, limit)
        super().__init__(place, self.window.limit)

    cpdef bint full(self) except -1:
        return self.window.full(len(self.entries))

    cpdef admit(self, position, item):
        cdef Call call = self.window.submit(item, None, 0)
        if not self.entries:
            call.on_done = self.ready.notify
        self.entries.append((position, call))

    def clear(self):
        for _, call in reversed(self.entries):  # From the back, or workers would move on to them.
            if type(call) is Call:
                call.cancel()
        Buffer.clear(self)

    cpdef tuple take(self):
        if not self.entries:
            return None
        position, value = <tuple>self.entries[0]
        if type(value) is Call:
            if not (<Call>value).done:
                (<Call>value).on_done = self.ready.notify
                return None
            self.window.bytes -= (<Call>value).request.get().bytes
            try:
                value = value.outputs()
            except Exception as error:
                value = Failure(error, self.place, position)
        self.entries.popleft()
        self.room.notify()
        return position, value


cdef class UnorderedRequests(Requests):
    """A session's requests in flight, which become entries as they finish."""

    cdef dict running
    cdef tuple error

    def __init__(self, place, limit, endpoint):
        super().__init__(place, limit, endpoint)
        self.running = {}

    cpdef bint full(self) except -1:
        return self.window.full(len(self.entries) + len(self.running)) or self.error is not None

    def ended(self):
        return Buffer.ended(self) and not self.running

    cpdef admit(self, position, item):
        cdef Call call = self.window.submit(item, None, 0)
        call.on_done = self.finished
        self.running[call] = position

    def finished(self, call):
        self.put(self.running.pop(call), call)

    cpdef tuple take(self):
        """An error that ends the stream waits for the results of all earlier items."""
        while (entry := Requests.take(self)) is not None:
            if type(entry[1]) is not Failure or not self.errors_end:
                return entry
            if self.error is None or entry[0] < self.error[0]:
                self.error = entry
        if self.error and not (self.running and min(self.running.values()) < self.error[0]):
            return self.error
        return None

    def clear(self):
        while self.running:
            self.running.popitem()[0].cancel()
        self.error = None
        Requests.clear(self)
