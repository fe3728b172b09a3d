"""Keeps a model's state for each client's `sequence_id`, as Triton does."""

from collections import OrderedDict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from asyncnnfw import InputError, Outputs, QueueFullError, Sequence, Session
from asyncnnfw._streaming.endpoint import served_model
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw.serve._peers import Peer

MAX_SEQUENCES = 1024
IDLE_SECONDS = 60.0

_MAX_ID_LENGTH = 128  # This is Triton's limit.
_MAX_REFUSED = 256  # A sequence remembers this many connections that it has refused.


class SequenceStep(NamedTuple):
    """Says which sequence a request belongs to, and whether it starts or ends it."""

    id: int | str
    start: bool
    end: bool


def step_of(sequence_id: object, start: object, end: object) -> SequenceStep | None:
    """Reads a request's three parameters, with None for one that it leaves out."""
    if not (isinstance(start, bool | None) and isinstance(end, bool | None)):
        raise InputError("sequence_start and sequence_end must be true or false")
    if sequence_id in (None, 0, ""):
        if start or end:
            raise InputError("sequence_start and sequence_end need a sequence_id other than 0")
        return None
    if (type(sequence_id) is int and 0 < sequence_id < 2**64) or (
        type(sequence_id) is str and len(sequence_id) <= _MAX_ID_LENGTH
    ):
        return SequenceStep(sequence_id, bool(start), bool(end))
    raise InputError(
        f"sequence_id must be an unsigned 64-bit integer, or up to {_MAX_ID_LENGTH} characters"
    )


@dataclass
class _OpenSequence:
    sequence: Sequence
    starter: Peer
    latest: Peer
    """The latest step may have come on another connection of the starting client's pool."""
    used: float = 0.0
    steps_running: int = 0
    refused: deque[Peer] = field(default_factory=lambda: deque(maxlen=_MAX_REFUSED))

    def refuses(self, peer: Peer, starts: bool) -> bool:
        if peer == self.starter:
            return False
        if not starts:  # A client may have sent more steps before it hears that its start failed.
            return peer in self.refused
        others = (each for each in (self.starter, self.latest) if each != peer)
        # If the kernel cannot see this connection, it cannot tell that the others have closed.
        if peer.is_connected() and not any(each.is_connected() for each in others):
            return False
        if peer not in self.refused:
            self.refused.append(peer)
        return True


class Sequences:
    """Holds one session's open sequences. Idle ones are dropped when the next step arrives."""

    def __init__(self, session: Session, limit: int, idle_seconds: float) -> None:
        self.limit = limit
        self.idle_seconds = idle_seconds
        self.state_inputs = {session.inputs[i].name for i in served_model(session).state.values()}
        """The state feeds these inputs, so steps leave them out. The first step may give them."""
        self._session = session
        self._open: OrderedDict[int | str, _OpenSequence] = (
            OrderedDict()
        )  # The longest idle is first.

    @staticmethod
    def has_state(session: Session) -> bool:
        """Tells whether the session's model has any state to carry."""
        return bool(served_model(session).state or served_model(session).reader.interface.state)

    def count(self) -> int:
        """Counts the open sequences. It changes nothing, so a metrics thread may call it."""
        oldest = monotonic() - self.idle_seconds
        return sum(bool(e.steps_running) or e.used >= oldest for e in list(self._open.values()))

    async def run(
        self,
        step: SequenceStep,
        peer: Peer,
        inputs: Mapping[str, Array],
        timeout: float | None,
        priority: int,
    ) -> Outputs:
        """Steps run in the order of these calls: nothing suspends before one has its place."""
        self._drop_idle()
        before = self._open.get(step.id)
        if before and before.refuses(peer, step.start):
            raise InputError(
                f"another connection has sequence {step.id!r} open; "
                "choose another id, or end the sequence there first"
            )
        if step.start:
            entry = await self._start(step.id, peer, inputs)
            inputs = {name: x for name, x in inputs.items() if name not in self.state_inputs}
        elif before:
            entry = before
            entry.latest = peer
        else:
            raise InputError(
                f"sequence {step.id!r} is not open: it has ended, was idle for "
                f"{self.idle_seconds:g} s, or never began; begin it with sequence_start"
            )
        entry.steps_running += 1
        after: _OpenSequence | None = entry
        try:
            outputs = await entry.sequence.run(inputs, timeout=timeout, priority=priority)
        except BaseException:
            # A step that fails changes nothing, so the client can send it again. But steps that
            # already wait behind a start need the sequence that it made.
            if entry.steps_running == 1:
                after = before
            raise
        else:
            after = None if step.end else entry
            return outputs
        finally:
            entry.steps_running -= 1
            if self._open.get(step.id) is entry:
                self._put(step.id, after)

    async def _start(
        self, sequence_id: int | str, peer: Peer, inputs: Mapping[str, Array]
    ) -> _OpenSequence:
        if sequence_id not in self._open and len(self._open) >= self.limit:
            raise QueueFullError(
                f"the model has its limit of {self.limit} open sequences; "
                "end one with sequence_end, or try again later"
            )
        initial = {name: inputs[name] for name in self.state_inputs if name in inputs}
        # A sequence holds only its state, so one that is dropped needs no exit.
        sequence = await self._session.sequence(initial).__aenter__()
        self._put(sequence_id, entry := _OpenSequence(sequence, peer, peer))
        return entry

    def _put(self, sequence_id: int | str, entry: _OpenSequence | None) -> None:
        self._open.pop(sequence_id, None)
        if entry:
            entry.used = monotonic()
            self._open[sequence_id] = entry

    def _drop_idle(self) -> None:
        oldest = monotonic() - self.idle_seconds
        while self._open:
            sequence_id, entry = next(iter(self._open.items()))
            if entry.used >= oldest:
                return
            self._put(sequence_id, entry if entry.steps_running else None)
