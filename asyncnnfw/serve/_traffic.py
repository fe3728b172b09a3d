"""Counts of the responses that one protocol has sent."""

from bisect import bisect_left
from collections import defaultdict
from time import time

# The upper bounds, in seconds, of a histogram of whole requests. Generating text takes minutes.
BOUNDS = (*(float(f"{n}e{power}") for power in range(-4, 2) for n in (1, 2.5, 5)), 100.0, 300.0)


class Tally:
    """The responses for one model. Recording is on every request's path, so it takes no lock."""

    __slots__ = ("buckets", "last", "seconds", "statuses")

    def __init__(self) -> None:
        self.statuses: defaultdict[int | str, int] = defaultdict(int)
        self.buckets = [0] * (len(BOUNDS) + 1)
        self.seconds = 0.0
        self.last = 0.0
        """When the last one was sent, by the wall clock."""

    def record(self, status: int | str, seconds: float) -> None:
        self.statuses[status] += 1
        self.buckets[bisect_left(BOUNDS, seconds)] += 1
        self.seconds += seconds
        self.last = time()

    def successes(self) -> int:
        return self.statuses.get(200, 0) + self.statuses.get("OK", 0)


class Traffic:
    def __init__(self) -> None:
        self.models: defaultdict[str, Tally] = defaultdict(Tally)
        """Only the repository adds a name, so no client's text becomes a label."""
        self.other = Tally()
        """For all but the inferences of a known model."""
