"""Keeps account of where a stage's time goes."""

cimport cython
from cpython.time cimport perf_counter

from collections import deque


@cython.final
@cython.cdivision(True)
cdef class Meter:
    """Divides a stage's time into working, starved and blocked.

    A stage has `lanes`, each of which works on one job at a time, and a second counts for each lane
    in equal parts. With no `clock`, it reads the system's.

    Only a live pipeline needs to follow each job. There, those beyond the lanes are `queued`, as
    they are inside a model, and `changed` tells the pacer of each one's end.
    """

    def __init__(self, name, lanes, clock, changed):
        self.name, self.lanes, self.clock, self.changed = name, lanes, clock, changed
        self.running, self.queued = {}, {}  # The first has the time at which each job got a lane.
        self.groups = deque(maxlen=4)  # How many jobs went into each of the latest results.
        self.last = perf_counter() if clock is None else clock()

    cpdef double tick(self) except? -1:
        """Brings the totals up to now, and returns the time."""
        cdef double now = perf_counter() if self.clock is None else <double>self.clock()
        cdef double each = (now - self.last) / self.lanes
        cdef Py_ssize_t busy = min(max(self.jobs - self.stalled, 0), self.lanes)
        cdef Py_ssize_t idle = self.lanes - busy
        cdef Py_ssize_t stuck = idle if self.held else min(self.stalled, idle)
        if not self.stopped and (self.jobs or not self.retired):
            self.working += each * busy
            self.blocked += each * stuck
            self.starved += each * (idle - stuck)
        self.last = now
        return now

    cpdef begin(self, job):
        self.tick()
        self.jobs += 1
        if self.changed is not None:
            self.gathered += 1
            (self.running if self.jobs <= self.lanes else self.queued)[job] = self.last

    cpdef end(self, job, double late=0):
        """The job really ended `late` seconds ago, while the loop was busy with something else."""
        if self.changed is not None:
            self.hand_over(job, late)
        if self.jobs - self.stalled <= self.lanes:  # Otherwise every lane stays busy.
            self.tick()
            if not self.stopped:
                late = max(min(late / self.lanes, self.working), 0)
                self.working -= late
                self.blocked += late
        self.jobs -= 1
        self.ended += 1

    cdef hand_over(self, job, double late):
        cdef double now = self.tick(), took
        if self.queued.pop(job, None) is None:
            took = now - <double>self.running.pop(job)
            late = max(min(late, took), 0)
            self.served += took
            if self.queued:
                following = next(iter(self.queued))
                del self.queued[following]
                self.running[following] = now - late
                self.served -= late
        self.changed.notify()

    cpdef gave(self):
        self.given += 1
        if self.gathered:
            self.groups.append(self.gathered)
            self.gathered = 0

    cpdef hold(self, bint held):
        """Says whether the stage has no room for another result."""
        if held != self.held:
            self.tick()
            self.held = held

    def stall(self):
        """A job waits for its results to be taken. Returns the time, for `resume`."""
        now = self.tick()
        self.stalled += 1
        return now

    def resume(self, job, since):
        now = self.tick()
        self.stalled -= 1
        if job in self.running:
            self.running[job] = min(self.running[job] + now - since, now)

    def retire(self):
        """No more jobs will begin, so the account ends with the last of them."""
        self.tick()
        self.retired = True

    def stop(self):
        self.tick()
        self.stopped = True
