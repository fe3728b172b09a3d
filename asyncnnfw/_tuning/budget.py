"""Shares out the time of a race, and says how much more would have settled it."""

import math
import time
from collections.abc import Callable

_ENOUGH = 0.5  # The budget that we advise leaves so many seconds to measure each set-up.


class Budget:
    def __init__(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._seconds = clock, seconds
        self._start = clock()
        self._overheads: dict[object, float] = {}
        self._missed: list[object] = []

    @property
    def left(self) -> float:
        return self._start + self._seconds - self._clock()

    def leave_out(self, seconds: float) -> None:
        self._start += seconds

    def note_overhead(self, kind: object, seconds: float) -> None:
        """Notes what a set-up of this kind took apart from its measuring, mostly to open."""
        self._overheads[kind] = seconds

    def note_missed(self, kind: object, wasted: float = 0) -> None:
        """Notes a set-up that was not raced, and may have been given up after `wasted` seconds."""
        self._missed.append(kind)
        if wasted > self._overhead(kind) / 2:
            self._overheads[kind] = 2 * wasted

    def affords(self, kind: object) -> bool:
        """A kind that has not been opened yet is given its chance."""
        return self.left > self._overheads.get(kind, 0)

    def measuring_seconds(self, still_to_open: int) -> float:
        """Gives the open set-up its time, and leaves as much for each of the others."""
        spare = self.left - still_to_open * self._overhead(None)
        return max(spare / (still_to_open + 1), min(self._seconds / 30, self.left / 2), 0.03)

    def needed(self) -> int:
        """Returns a budget in which the set-ups that were missed would be raced too."""
        more = sum(self._overhead(kind) + _ENOUGH for kind in self._missed)
        return math.ceil(1.25 * (max(self._seconds - self.left, self._seconds) + more))

    def _overhead(self, kind: object) -> float:
        return self._overheads.get(kind, max(self._overheads.values(), default=0))
