import math
import numbers
import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Literal, TypeGuard

from asyncnnfw._errors import InputError
from asyncnnfw._options import Isolation, Overflow, check_hosting, require, require_one_of, whole

Precision = Literal["float32", "int8"]

MOST_STREAMS = 1024
MOST_STOPS = 256
LONGEST_STOP = 1024  # Characters.


@dataclass(frozen=True)
class GeneratorOptions:
    device: str
    precision: Precision
    threads: int | None
    max_streams: int
    max_length: int | None
    max_queue: int
    overflow: Overflow
    max_reuse_bytes: int
    share_cache: bool
    engine_options: Mapping[str, object] | None
    isolation: Isolation
    max_run_seconds: float | None

    def check(self) -> None:
        require_one_of("precision", self.precision, Precision)
        whole("max_queue", self.max_queue)
        few = whole("max_streams", self.max_streams) <= MOST_STREAMS
        require(few, "max_streams", self.max_streams, f"at most {MOST_STREAMS}")
        if self.threads is not None:
            require(whole("threads", self.threads) <= 4096, "threads", self.threads, "at most 4096")
        if self.max_length is not None:
            whole("max_length", self.max_length)
        require_one_of("overflow", self.overflow, Overflow)
        check_hosting(self.isolation, self.max_run_seconds)
        sized = is_integer(self.max_reuse_bytes) and 0 <= self.max_reuse_bytes < 1 << 63
        require(sized, "max_reuse_bytes", self.max_reuse_bytes, "a whole number, 0 or more")
        require(
            isinstance(self.share_cache, bool), "share_cache", self.share_cache, "True or False"
        )
        mapping = isinstance(self.engine_options, Mapping | None)
        require(mapping, "engine_options", self.engine_options, "a mapping")


class StreamSettings:
    """The arguments of `Generator.stream`, checked. See csrc/generation/sampling.h."""

    def __init__(
        self,
        max_tokens: Any,
        temperature: Any,
        top_k: Any,
        top_p: Any,
        seed: Any,
        stop: Any,
        ignore_eos: Any,
        timeout: Any,
        priority: Any,
        cache_key: Any,
    ) -> None:
        def check(holds: bool, name: str, value: object, expected: str) -> None:
            if not holds:
                raise InputError(f"{name} must be {expected}, got {brief(value)}")

        for name, count in ("max_tokens", max_tokens), ("top_k", top_k):
            counts = count is None or (is_integer(count) and count > 0)
            check(counts, name, count, "a whole number of at least 1, or None")
        check(0 <= _real(temperature) < math.inf, "temperature", temperature, "a number, 0 or more")
        check(top_p is None or 0 < _real(top_p) <= 1, "top_p", top_p, "above 0 and at most 1")
        fits = seed is None or (is_integer(seed) and -(1 << 63) <= seed < 1 << 64)
        check(fits, "seed", seed, "a 64-bit integer or None")
        stops = (stop,) if isinstance(stop, str) else () if stop is None else stop
        check(
            isinstance(stops, list | tuple | set | frozenset)
            and len(stops) <= MOST_STOPS
            and all(isinstance(each, str) and 0 < len(each) <= LONGEST_STOP for each in stops),
            "stop",
            stop,
            f"at most {MOST_STOPS} strings, each of 1 to {LONGEST_STOP} characters",
        )
        check(isinstance(ignore_eos, bool), "ignore_eos", ignore_eos, "True or False")
        timed = timeout is None or not math.isnan(_real(timeout))
        check(timed, "timeout", timeout, "seconds or None")
        ranked = is_integer(priority) and -(1 << 63) <= priority < 1 << 63
        check(ranked, "priority", priority, "a 64-bit integer")
        check(isinstance(cache_key, str | None), "cache_key", cache_key, "text or None")
        self.max_tokens = None if max_tokens is None else int(max_tokens)
        self.temperature = float(temperature)
        self.top_k = min(int(top_k or 0), 1 << 31)
        self.top_p = float(top_p or 1)
        self.seed = int.from_bytes(os.urandom(8)) if seed is None else int(seed) % (1 << 64)
        self.stop = tuple(stops)
        self.ignore_eos = ignore_eos
        self.timeout = None if timeout is None else float(timeout)
        self.priority = int(priority)
        key = cache_key and sha256(cache_key.encode(errors="surrogatepass")).digest()
        self.cache_key = key or None


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def brief(value: object) -> str:
    """Describes a caller's value in a message of bounded length."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python will not write out an integer of many thousands of digits.
        return "a huge integer"


def _real(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return math.nan
