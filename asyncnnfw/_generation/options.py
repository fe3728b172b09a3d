import numbers
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeGuard

from asyncnnfw._options import Isolation, Overflow, check_hosting, require, require_one_of, whole

Precision = Literal["float32", "int8"]

MOST_STREAMS = 1024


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


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def brief(value: object) -> str:
    """Describes a caller's value in a message of bounded length."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python will not write out an integer of many thousands of digits.
        return "a huge integer"
