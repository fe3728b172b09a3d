"""The buffer after each stage of a pipeline, with a slot for each item that the stage has begun."""

cimport cython

from asyncnnfw._runtime.calls cimport Call, is_traced
from asyncnnfw._streaming.buffers cimport Buffer, Failure, Window
from asyncnnfw._streaming.meters cimport Meter
from asyncnnfw._tensors.outputs cimport Outputs

from asyncnnfw._errors import InputError
from asyncnnfw._runtime import tracing
from asyncnnfw._streaming.copies import snapshot


@cython.final
@cython.freelist(256)
cdef class Origin:
    """Where a value came from.

    `position` is that of the source's item, and `carried` the latest value that was carried with
    it. In a branch, `fork` gathers the item's results, and `path` says where among them this goes.
    """

    cdef readonly object position, carried, fork
    cdef readonly tuple path

    def __init__(self, position, carried=None, fork=None, path=()):
        self.position, self.carried, self.fork, self.path = position, carried, fork, path


@cython.final
@cython.freelist(256)
cdef class Slot:
    """One item's passage through a stage, and those of its results that have yet to be taken."""

    cdef readonly Origin origin
    cdef readonly list entries
    cdef Slots owner
    cdef Py_ssize_t given
    cdef bint done
    cdef Call call  # This and the rest are for a session's slots.
    cdef object span
    cdef size_t bytes
    cdef double submitted

    cpdef unpack(self, item):
        """Returns the stage's own input, and keeps any value that is to be carried."""
        if not self.owner.carry:
            return item
        if not isinstance(item, tuple) or len(item) != 2:
            got = f"a tuple of {len(item)}" if isinstance(item, tuple) else type(item).__name__
            raise InputError(f"a stage with carry=True needs a tuple, (value, input), got {got}")
        value = snapshot(item[0]) if self.owner.reads_source else item[0]
        self.origin = Origin(self.origin.position, value, self.origin.fork, self.origin.path)
        return item[1]

    cpdef give(self, value):
        self.owner.meter.gave()
        self.add((self.origin.carried, value) if self.owner.carry else value)

    cpdef fail(self, error):
        """Takes an exception, or the Failure of a stage within this one."""
        cdef Failure failure
        if type(error) is Failure:
            failure = error
        else:
            failure = Failure(error, self.owner.place, self.origin.position)
        if self.owner.carry or failure is not error:
            failure.carried = self.origin.carried
        self.owner.failed = True
        self.owner.meter.errors += 1
        self.add(failure)

    cpdef finish(self, double late=0):
        self.done = True
        self.owner.meter.items += 1
        self.owner.meter.end(self, late)
        if not self.entries:
            self.owner.release(self)
        if self.origin.fork is not None:
            self.origin.fork.count(-1)

    cdef add(self, value):
        cdef Origin origin = self.origin
        if origin.fork is not None:
            origin.fork.count(1)
            path = *origin.path, self.given
            origin = Origin(origin.position, origin.carried, origin.fork, path)
        self.given += 1
        self.owner.offer(self, origin, value)

    def __call__(self, Call call):
        """Takes the end of a session's request."""
        cdef Outputs outputs
        cdef Meter meter = self.owner.meter
        cdef double late = 0
        self.call, error = None, None
        if not self.owner.ordered:
            del (<SessionSlots>self.owner).submitted[self]
        try:
            outputs = call.outputs()
            if meter.jobs <= meter.lanes or meter.changed is not None:  # Only then is it needed.
                late = meter.tick() - self.submitted - outputs.queued - outputs.computed
            self.give(outputs)
        except Exception as raised:
            self.fail(error := raised)
        if self.span is not None:
            self.span.end(error)
        self.finish(late)


cdef class Slots(Buffer):
    """A slot takes up room until its item is done with and its results have been taken.

    If it is ordered, `entries` has the slots as they began. Otherwise it has a slot once for each
    result, as those came, and `take` passes over those whose source's item is `in_hand`.
    """

    cdef readonly Meter meter
    cdef readonly Py_ssize_t waiting  # How many results have yet to be taken.
    cdef readonly set in_hand
    cdef public bint reads_source
    cdef Py_ssize_t count
    cdef bint ordered, carry

    def __init__(self, place, limit, meter, ordered, carry):
        super().__init__(place, limit)
        self.meter, self.ordered, self.carry, self.in_hand = meter, ordered, carry, set()

    cpdef bint full(self) except -1:
        return self.count >= self.limit

    def ended(self):
        return not (self.writers or self.count)

    cpdef Slot begin(self, origin):
        cdef Slot slot = self.reserve(origin)
        self.meter.begin(slot)
        return slot

    cdef put(self, origin, value):
        """Adds a value that has needed no work here, such as an earlier stage's error."""
        cdef Slot slot = self.reserve(origin)
        slot.done = True
        self.offer(slot, slot.origin, value)

    cpdef tuple take(self):
        cdef Slot slot
        if not self.waiting or not self.entries:
            return None
        if self.ordered:
            slot = self.entries[0]
            if not slot.entries:
                return None
        elif not self.in_hand:
            slot = self.entries.popleft()
        else:
            for slot in self.entries:
                if slot.origin.position not in self.in_hand:
                    break
            else:
                return None
            self.entries.remove(slot)
        cdef tuple entry = slot.entries.pop(0)
        self.waiting -= 1
        if slot.done and not slot.entries:
            self.release(slot)
        else:
            self.room.notify()
        return entry

    def writer_left(self):
        Buffer.writer_left(self)
        if not self.writers:
            self.meter.retire()

    def clear(self):
        self.meter.stop()
        Buffer.clear(self)

    cdef Slot reserve(self, origin):
        cdef Slot slot = Slot.__new__(Slot)
        if type(origin) is Origin:
            slot.origin = origin
        else:
            slot.origin = Origin.__new__(Origin)
            slot.origin.position, slot.origin.path = origin, ()
        slot.owner, slot.entries = self, []
        self.count += 1
        if self.ordered:
            self.entries.append(slot)
        self.meter.hold(self.full())
        return slot

    cdef offer(self, Slot slot, Origin origin, value):
        slot.entries.append((origin, value))
        self.waiting += 1
        if not self.ordered:
            self.entries.append(slot)
        self.ready.notify()

    cdef release(self, Slot slot):
        self.count -= 1
        if self.ordered and self.entries:  # It is empty once the flow has ended.
            if self.entries[0] is slot:
                self.entries.popleft()
            else:
                self.entries.remove(slot)
        self.meter.hold(self.full())
        self.room.notify()
        self.ready.notify()  # For the results behind it, or for the end.


@cython.final
cdef class SessionSlots(Slots):
    """A session's stage, which needs no task for each request."""

    cdef Window window
    cdef object timeout, priority
    cdef dict submitted  # The slots in flight, unless `entries` has them.

    def __init__(self, place, meter, ordered, stage):
        self.window = Window(stage.function, stage.concurrency)
        super().__init__(place, self.window.limit, meter, ordered, stage.carry)
        self.timeout, self.priority, self.submitted = stage.timeout, stage.priority, {}

    cpdef bint full(self) except -1:
        return self.window.full(self.count)

    cpdef admit(self, origin, item):
        cdef Slot slot = self.begin(origin)
        slot.submitted = self.meter.last
        try:
            if is_traced():
                slot.span = tracing.span("stage", stage=self.meter.name, item=slot.origin.position)
                with slot.span.current():
                    self.submit(slot, item)
            else:
                self.submit(slot, item)
        except Exception as error:
            if slot.span is not None:
                slot.span.end(error)
            slot.fail(error)
            slot.finish()

    def clear(self):
        cdef Slot slot
        # From the back, or workers would move on to them.
        for slot in reversed(self.entries if self.ordered else [*self.submitted]):
            if slot.call is not None:
                slot.call.cancel()
                slot.call = None
            if slot.span is not None:
                slot.span.end(GeneratorExit())
        Slots.clear(self)

    cdef submit(self, Slot slot, item):
        slot.call = self.window.submit(slot.unpack(item), self.timeout, self.priority)
        slot.call.on_done = slot
        if not self.ordered:
            self.submitted[slot] = None
        slot.bytes = slot.call.request.get().bytes
        self.meter.hold(self.full())

    cdef release(self, Slot slot):
        self.window.bytes -= slot.bytes
        Slots.release(self, slot)
