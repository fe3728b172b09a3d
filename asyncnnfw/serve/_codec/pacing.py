"""Runs long work on the event loop, in steps that leave room for other requests.

A thread would not do: parsers hold the GIL, and the loop would wait for it before each callback.
"""

from collections.abc import Generator
from time import monotonic
from typing import TypeAlias, TypeVar

import anyio

T = TypeVar("T")
Steps: TypeAlias = Generator[None, None, T]
"""Steps are work that yields every millisecond or so, and then returns its result."""

_TURN_SECONDS = 0.002
_SLOW_STEP_SECONDS = 0.01


def run_steps(steps: Steps[T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: T = end.value
        return result


async def paced(steps: Steps[T]) -> T:
    try:
        while True:
            due = monotonic() + _TURN_SECONDS
            while monotonic() < due:
                next(steps)
            # Another request needs several turns, which must not each wait for a slow step.
            await anyio.sleep(_TURN_SECONDS if monotonic() > due + _SLOW_STEP_SECONDS else 0)
    except StopIteration as end:
        result: T = end.value
        return result
