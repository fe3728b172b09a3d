"""The native scheduler of a generator, and each stream as its event loop sees it."""

cimport cython
from libc.math cimport INFINITY
from libcpp.memory cimport make_shared, shared_ptr
from libcpp.utility cimport move

from asyncnnfw._generation cimport native
from asyncnnfw._generation.constraints cimport Constraint
from asyncnnfw._generation.decoder cimport Decoder
from asyncnnfw._native cimport ErrorKind, fork_generation
from asyncnnfw._runtime.calls cimport CompletionPort, current_port, exception_for
from asyncnnfw._runtime.counters cimport work

from asyncnnfw._errors import PROGRESS, ClosedError, QueueFullError, StateError, timed_out
from asyncnnfw._runtime import loops


@cython.final
cdef class Scheduler:
    """A queue of streams and its worker, which stops when the last reference to this goes."""

    cdef shared_ptr[native.Scheduler] scheduler
    cdef unsigned generation
    cdef bint share_cache
    cdef object folder, max_queue

    def __init__(
        self, Decoder decoder not None, *,
        end_tokens, max_streams, reuse_bytes, share_cache, max_queue, reject, threads, share_cpus,
        folder,
    ):
        """It takes the decoder. `join` removes `folder`."""
        cdef native.Config config
        config.end_tokens = end_tokens
        config.max_streams = max_streams
        config.reuse_bytes = reuse_bytes
        config.limits.requests = self.max_queue = max_queue
        config.limits.reject = reject
        config.threads = threads
        config.share_cpus = share_cpus
        config.decoder = move(decoder.decoder)
        self.folder, self.share_cache = folder, share_cache
        self.generation = fork_generation()
        with nogil:
            self.scheduler = native.Scheduler.start(config)

    def __dealloc__(self):
        if self.inherited():
            new shared_ptr[native.Scheduler](self.scheduler)
        elif self.scheduler:
            self.scheduler.get().close(False)

    cpdef bint inherited(self) noexcept:
        """Whether this is a forked child's copy, which has no worker."""
        return self.generation != fork_generation()

    cpdef check_process(self):
        if self.inherited():
            raise StateError(
                "this generator was opened before a fork, and its worker stayed with the parent; "
                "open a generator in each process, after forking"
            )

    def submit(self, tokens, settings, Constraint constraint, max_tokens, timeout):
        """Queues a stream whose tokens and settings have been checked."""
        self.check_process()
        cdef Ticket ticket = Ticket.__new__(Ticket)
        ticket.scheduler = self
        ticket.port = current_port()
        ticket.stream = make_shared[native.Stream]()
        cdef native.Stream* stream = ticket.stream.get()
        stream.tokens = tokens
        stream.max_tokens = max_tokens
        stream.adjustments.repetition_penalty = settings.repetition_penalty
        stream.adjustments.presence_penalty = settings.presence_penalty
        stream.adjustments.frequency_penalty = settings.frequency_penalty
        stream.adjustments.bias = settings.logit_bias
        if constraint is not None:
            stream.constraint = move(constraint.constraint)
        stream.sampling.temperature = settings.temperature
        stream.sampling.top_k = settings.top_k
        stream.sampling.top_p = settings.top_p
        stream.sampling.seed = settings.seed
        stream.top_logprobs = -1 if settings.logprobs is None else settings.logprobs
        stream.ignore_eos = settings.ignore_eos
        stream.stop_tokens = settings.stop_token_ids
        stream.cache_key = b"shared" if self.share_cache else settings.cache_key or b""
        stream.priority = settings.priority
        stream.port = ticket.port.port
        cdef double seconds = INFINITY if timeout is None else timeout
        cdef native.SubmitResult result = self.scheduler.get().submit(ticket.stream, seconds)
        if result == native.SubmitResult.full:
            raise QueueFullError(
                f"the queue is full (max_queue={self.max_queue}); "
                "try again later, or open with overflow='wait'"
            )
        if result == native.SubmitResult.closed:
            raise ClosedError("the generator is closed")
        stream.owner = <void*>ticket  # From here on, losing the ticket withdraws the stream.
        ticket.port.pending.add(ticket)
        if seconds < 1e9:
            ticket.timer = ticket.port.driver.call_later(max(seconds, 0), ticket.expire)
        return ticket

    def close(self, bint drain):
        if not self.inherited():
            self.scheduler.get().close(drain)

    def join(self):
        """Blocks until the scheduler is closed and its worker is gone."""
        if not self.inherited():
            with nogil:
                self.scheduler.get().join()
        if self.folder is not None:
            self.folder.remove()

    def counts(self):
        """Returns the fields of GeneratorStats."""
        self.check_process()
        cdef native.Counts counts = self.scheduler.get().counts()
        return work(counts.work) | dict(
            failed=counts.failed,
            expired=counts.expired,
            cancelled=counts.cancelled,
            rejected=counts.rejected,
            queued=counts.queued,
            running=counts.running,
            prompt_tokens=counts.prompt_tokens,
            reused_tokens=counts.reused_tokens,
            generated_tokens=counts.generated_tokens,
            held_tokens=counts.held_tokens,
            reuse_bytes=counts.reuse_bytes,
            crashes=counts.crashes,
        )


@cython.final
@cython.no_gc_clear
cdef class Ticket:
    """One stream's ids. Only the thread that runs its loop may use it."""

    cdef shared_ptr[native.Stream] stream
    cdef Scheduler scheduler
    cdef CompletionPort port
    cdef object timer, event
    cdef readonly bint exhausted  # Whether `read` will never give another.

    def __dealloc__(self):
        if self.stream and self.stream.get().owner != NULL:
            self.stream.get().owner = NULL
            self.withdraw(native.Ending.cancelled)

    def read(self):
        """Returns the next id and its logprobs, or None if there is none now."""
        self.scheduler.check_process()
        cdef native.Reading reading = self.scheduler.scheduler.get().read(self.stream.get()[0])
        self.exhausted = reading.is_last
        if reading.token.has_value():
            return reading.token.value().id, reading.token.value().logprobs

    def news(self):
        """Returns an event that is set when there may be more to read."""
        if self.event is None:
            self.event = loops.new_event(self.port.loop)
        return self.event

    def outcome(self):
        """Returns the finish reason or the error of a stream that is exhausted."""
        cdef native.Stream* stream = self.stream.get()
        if stream.error.has_value():
            if stream.error.value().kind() == ErrorKind.deadline:
                return timed_out(PROGRESS[<int>stream.progress], "the stream")
            return exception_for(stream.error.value())
        if stream.finish == native.Finish.none:
            return StateError("the stream ended with the event loop that it was entered on")
        return "length" if stream.finish == native.Finish.length else "stop"

    def end_token(self):
        """Returns the token that ended a stream that is exhausted, or None."""
        cdef native.Stream* stream = self.stream.get()
        return stream.end_token.value() if stream.end_token.has_value() else None

    def seconds(self):
        """Returns when a stream that has ended had a slot, a first token and its end."""
        cdef native.Stream* stream = self.stream.get()
        first = stream.first_token_seconds.value_or(stream.total_seconds)
        return stream.timing.queued, first, stream.total_seconds

    @property
    def reused_tokens(self):
        return self.stream.get().reused.load()

    def arrive(self):
        """The port calls this when the stream has news."""
        self.scheduler.scheduler.get().acknowledge(self.stream.get()[0])
        self.wake()

    def expire(self):
        self.timer = None
        self.withdraw(native.Ending.expired)

    def leave(self, bint stopped):
        """Ends the stream if it has not ended. It counts as cancelled unless `stopped`."""
        self.withdraw(native.Ending.stopped if stopped else native.Ending.cancelled)
        self.stream.get().owner = NULL
        self.port.pending.discard(self)
        timer, self.timer = self.timer, None
        if timer is not None:
            timer.cancel()
        self.wake()

    def abandon(self):
        """The port calls this when its loop is gone."""
        self.timer = self.event = None
        self.leave(False)

    cdef withdraw(self, native.Ending ending):
        if not self.scheduler.inherited():
            self.scheduler.scheduler.get().withdraw(self.stream.get()[0], ending)

    cdef wake(self):
        event, self.event = self.event, None
        if event is not None:
            event.set()
