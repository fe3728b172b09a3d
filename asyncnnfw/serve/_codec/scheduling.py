"""Triton's schedule policy extension, in the terms of `Session.run`."""

_TOP_PRIORITY = 2**31 - 1


def priority_of(level: int) -> int:
    """On the wire, 1 is the most urgent level and 0 means none."""
    return level and max(1, _TOP_PRIORITY + 1 - level)


def seconds_of(microseconds: int) -> float | None:
    return microseconds / 1e6 or None
