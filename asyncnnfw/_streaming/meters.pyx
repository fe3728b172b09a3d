"""Keeps account of where a stage's time goes."""

cimport cython
from cpython.time cimport perf_counter

from collections import deque


@cython.final
cdef class Meter:
    """Divides a stage's time into working, starved and blocked.

    A stage has `lanes`, each of which works on one job at a time, and a second counts for each lane
    in equal parts. Jobs beyond the lanes are `queued`, as they are inside a model. In a live
    pipeline, `changed` tells the pacer of each job's end. With no `clock`, it reads the system's.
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
        cdef Py_ssize_t jobs = len(self.running) + len(self.queued)
        cdef Py_ssize_t busy = min(max(jobs - self.stalled, 0), self.lanes)
        cdef Py_ssize_t idle = self.lanes - busy
        cdef Py_ssize_t stuck = idle if self.held else min(self.stalled, idle)
        if not self.stopped and (jobs or not self.retired):
            self.working += each * busy
            self.blocked += each * stuck
            self.starved += each * (idle - stuck)
        self.last = now
        return now

    cpdef begin(self, job):
        now = self.tick()
        self.gathered += 1
        (self.running if len(self.running) < self.lanes else self.queued)[job] = now

    cpdef end(self, job, double late=0):
        """The job really ended `late` seconds ago, while the loop was busy with something else."""
        cdef double now = self.tick(), took
        if job in self.running:
            took = now - <double>self.running.pop(job)
            late = max(min(late, took), 0)
            self.served += took
            if self.queued:
                following = next(iter(self.queued))
                del self.queued[following]
                self.running[following] = now - late
                self.served -= late
            elif not self.stopped:
                self.working -= late / self.lanes
                self.blocked += late / self.lanes
        elif self.queued.pop(job, None) is None:
            return
        self.ended += 1
        if self.changed is not None:
            self.changed.notify()

    cpdef gave(self):
        self.given += 1
        if self.gathered and self.changed is not None:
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
