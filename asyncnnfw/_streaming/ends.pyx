"""The two ends of a stream, which every item passes: reading the source, and giving results."""

from cpython.time cimport perf_counter

from asyncnnfw._streaming.buffers cimport Buffer, Failure
from asyncnnfw._streaming.meters cimport Meter

from anyio.lowlevel import checkpoint

from asyncnnfw._errors import ClosedError
from asyncnnfw._streaming.tasks import TIME_SLICE

cdef object END = object()
# After a live source has blocked the loop, the stages get so many turns to pass their items on.
cdef int TURNS_AFTER_BLOCKING = 32


async def feed(items, source, Buffer buffer, task, Meter meter, bint live):
    cdef bint asynchronous = hasattr(items, "__anext__")
    cdef Py_ssize_t position = 0
    cdef bint blocked
    task.check()
    task.due = perf_counter() + TIME_SLICE
    while True:
        while buffer.full():
            await task.pause(buffer.room)
        # Before it drops anything, a live source gives the first stage a chance at it.
        if live or perf_counter() > <double>task.due:
            blocked = live and not asynchronous and perf_counter() > <double>task.due
            for _ in range(TURNS_AFTER_BLOCKING if blocked else 1):
                await task.pause()
        place = source
        try:
            if meter is not None:
                meter.begin(task)
            try:
                item = await anext(items, END) if asynchronous else next(items, END)
            finally:
                if meter is not None:
                    meter.end(task)
            if item is END or (asynchronous and task.stopped):
                return
            place = buffer.place
            buffer.admit(position, item)
        except BaseException as error:
            if not task.is_failure(error):
                raise
            buffer.fail(position, Failure(error, place, position))
            if buffer.errors_end:
                return
        position += 1


cdef class Results:
    """The iterator that the reader gets. A cancelled wait for a result loses nothing."""

    cdef object flow
    cdef Buffer buffer
    cdef Meter meter  # In a pipeline, it times what the reader does between results.
    cdef bint ordered, finished
    cdef double due  # The time of the next checkpoint. A wait puts it off, but not past `latest`.
    cdef double latest

    def __init__(self, flow, buffer, ordered=True, meter=None):
        self.flow, self.buffer, self.ordered, self.meter = flow, buffer, ordered, meter

    def __aiter__(self):
        return self

    async def __anext__(self):
        cdef bint at_once = not self.finished and perf_counter() <= self.due
        if self.meter is not None and self.meter.jobs:
            self.meter.end(None)
        cdef tuple entry = self.buffer.take() if at_once else None
        if entry is None:
            entry = await self._wait()
        if self.meter is not None and not self.meter.jobs:
            self.meter.begin(None)
        return self.deliver(entry)

    async def _wait(self):
        while not self.finished:
            # A reader needs checkpoints as well as waits. On asyncio, anyio cannot cancel a task
            # whose every wait is already over when anyio tries.
            if perf_counter() > self.due:
                await checkpoint()
                self.due = perf_counter() + TIME_SLICE
                self.latest = self.due + 15 * TIME_SLICE
            elif self.flow.closed:
                raise ClosedError("the stream is closed; read it inside its `async with` block")
            elif entry := self.buffer.take():
                return entry
            elif self.buffer.ended():
                self.finished = True
                if self.meter is not None:
                    self.meter.stop()
            else:
                await self.buffer.ready.wait()
                self.due = min(perf_counter() + TIME_SLICE, self.latest)
        raise StopAsyncIteration

    cdef deliver(self, tuple entry):
        position, value = entry
        if type(value) is not Failure:
            return value if self.ordered else entry
        if not self.flow.return_exceptions:
            self.finished = True
            raise value.delivered(False)
        return value.delivered(True) if self.ordered else (position, value.delivered(True))


cdef class Steps(Results):
    """Runs a step only when its result is asked for, so the state never outruns the reader."""

    cdef object step

    def __init__(self, flow, buffer, ordered, step):
        super().__init__(flow, buffer, ordered)
        self.step = step

    async def __anext__(self):
        cdef tuple entry = None if self.finished else self.buffer.take()
        if entry is None:
            entry = await self._wait()
        position, value = entry
        if type(value) is not Failure:
            try:
                value = await self.step(value)
            except Exception as error:
                value = Failure(error, self.buffer.place, position)
            except BaseException:
                self.buffer.put_back(entry)
                raise
        return self.deliver((position, value))
