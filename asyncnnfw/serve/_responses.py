"""Counts the responses that each protocol has sent."""

from bisect import bisect_left
from collections import defaultdict
from time import time

# These are the upper bounds of a histogram of seconds. Generating text can take minutes.
BOUNDS = (*(float(f"{n}e{power}") for power in range(-4, 2) for n in (1, 2.5, 5)), 100.0, 300.0)


class ResponseCounts:
    """Counts one model's responses. Every request passes through here, so it takes no lock."""

    __slots__ = ("buckets", "last", "model", "seconds", "statuses")

    def __init__(self, model: str | None = None) -> None:
        self.model = model
        self.statuses: defaultdict[int | str, int] = defaultdict(int)
        self.buckets = [0] * (len(BOUNDS) + 1)
        self.seconds = 0.0
        self.last = 0.0
        """This is the wall-clock time at which the last response was sent."""

    def record(self, status: int | str, seconds: float) -> None:
        self.statuses[status] += 1
        self.buckets[bisect_left(BOUNDS, seconds)] += 1
        self.seconds += seconds
        self.last = time()

    def successes(self) -> int:
        return self.statuses.get(200, 0) + self.statuses.get("OK", 0)


class _ByModel(dict[str, ResponseCounts]):
    def __missing__(self, model: str) -> ResponseCounts:
        return self.setdefault(model, ResponseCounts(model))


class ProtocolCounts:
    def __init__(self) -> None:
        self.models = _ByModel()
        """Only the repository adds a name, so no client's text becomes a label."""
        self.other = ResponseCounts()
        """This counts every response that is not an inference of a known model."""
