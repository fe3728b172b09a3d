"""The options of a session, and their checks."""

import math
import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from asyncnnfw._errors import InputError

Evidence = Literal["proved", "tested", "trusted"]
Isolation = Literal["auto", "process", "thread"]
Overflow = Literal["wait", "reject"]
EngineName = Literal[
    "auto", "litert", "onert", "onnxruntime", "openvino", "armnn", "python", "torch"
]
WantedShape = Sequence[int | range | None]

DEVICE_KINDS = ("cpu", "gpu", "npu")


@dataclass(frozen=True)
class Device:
    kind: str
    index: int = 0

    @classmethod
    def parse(cls, name: object) -> Self:
        pattern = rf"({'|'.join(DEVICE_KINDS)})(?::([0-9]+))?"
        match = re.fullmatch(pattern, name.lower()) if isinstance(name, str) else None
        if not match:
            raise InputError(f"device must be 'cpu', 'gpu', 'npu' or such as 'gpu:1', got {name!r}")
        return cls(match[1], int(match[2] or 0))

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}" if self.index else self.kind


CPU = Device("cpu")


class DefaultLimit(float):
    """A `max_run_seconds` that nobody asked for. A model with no worker process goes without."""


SERVER_RUN_SECONDS = DefaultLimit(60)


def whole(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not int(value) > 0:
        raise InputError(f"{name} must be a whole number of at least 1, got {value!r}")
    return min(int(value), 1 << 48)


def require(holds: bool, name: str, value: object, expected: str) -> None:
    if not holds:
        raise InputError(f"{name} must be {expected}, got {value!r}")


def require_one_of(name: str, value: object, literal: object) -> None:
    *first, last = map(repr, choices := get_args(literal))
    require(
        isinstance(value, str) and value in choices, name, value, f"{', '.join(first)} or {last}"
    )


def check_hosting(isolation: object, max_run_seconds: object) -> None:
    require_one_of("isolation", isolation, Isolation)
    limited = max_run_seconds is None or (is_duration(max_run_seconds) and bool(max_run_seconds))
    require(limited, "max_run_seconds", max_run_seconds, "seconds, more than 0, or None")


def is_duration(value: object) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) < math.inf


def _is_shape(shape: object) -> bool:
    def is_size(size: object) -> bool:
        if isinstance(size, range):
            return size.step == 1 and 0 <= size.start < size.stop
        return size is None or (isinstance(size, numbers.Integral) and 0 < int(size) <= 1 << 48)

    return isinstance(shape, list | tuple) and len(shape) <= 8 and all(map(is_size, shape))


@dataclass(frozen=True)
class BatchPolicy:
    """Says how requests may share a batch.

    Args:
        max_size: The most rows in a batch. By default the session learns what pays as it serves.
        max_delay: The seconds that an idle worker may wait for a batch to fill.
        axis: The batch axis, or some tensors' axes by name, where None marks an input that rows
            share. The graph is searched for those that are not given, starting from axis 0.
        pad: A fill value, or one for each input, that lets lengths differ within a batch if a
            trial passes. By default a model with an `attention_mask` is padded with 0 if its graph
            proves that safe, and `{}` forbids that.
        verify: With "proof" or True, only what the graph proves is batched. "test" also batches a
            function or a model that passes a hostile trial, and False trusts the model.
    """

    __module__ = "asyncnnfw"

    max_size: int | None = None
    max_delay: float = 0.0
    axis: int | Mapping[str, int | None] = 0
    pad: float | Mapping[str, float] | None = None
    verify: bool | Literal["proof", "test"] = True

    def __post_init__(self) -> None:
        if self.max_size is not None:
            whole("max_size", self.max_size)
        require(is_duration(self.max_delay), "max_delay", self.max_delay, "seconds, 0 or more")
        axes = self.axis.values() if isinstance(self.axis, Mapping) else [self.axis]
        valid = self.axis is not None and all(isinstance(a, numbers.Integral | None) for a in axes)
        require(valid, "axis", self.axis, "an integer, or a mapping from names to integers or None")
        known = self.verify in ("proof", "test") or not isinstance(self.verify, str)
        require(known, "verify", self.verify, "'proof', 'test', True or False")


@dataclass(frozen=True)
class Batching:
    """Says what was decided about batching at open.

    Attributes:
        enabled: Whether requests share batches.
        max_size: The most rows in a batch. The session keeps to fewer where more do not pay.
        reason: Why batching is off, or else why padding is off for a model that would use it.
        evidence: What shows that rows stay apart: the graph, trials alone, or `verify=False`.
        max_seconds: Where lengths vary, the work that a batch may hold, so long rows make it small.
        padding: What shows that padding changes no result, or None if rows are not padded.
    """

    __module__ = "asyncnnfw"

    enabled: bool
    max_size: int
    reason: str | None
    evidence: Evidence | None = None
    max_seconds: float | None = None
    padding: Evidence | None = None


@dataclass(frozen=True)
class Options:
    """The arguments of `open_session`, as given."""

    engine: EngineName
    device: str | Sequence[str]
    workers: int | None
    threads: int | None
    batching: bool | BatchPolicy
    examples: Sequence[Any] | None
    max_queue: int
    overflow: Overflow
    max_queue_bytes: int
    signature: str | None
    state: Mapping[str, str] | None
    float_io: bool
    engine_options: Mapping[str, object] | None
    isolation: Isolation
    max_run_seconds: float | None
    outputs: Sequence[str] | None
    input_shapes: Mapping[str, WantedShape] | None

    @property
    def devices(self) -> list[Device]:
        names = self.device if isinstance(self.device, list | tuple) else [self.device]
        devices = [Device.parse(name) for name in names]
        require(
            0 < len(devices) == len(set(devices)), "device", names, "a list of different devices"
        )
        return devices

    @property
    def policy(self) -> BatchPolicy | None:
        return BatchPolicy() if self.batching is True else self.batching or None

    @property
    def all_examples(self) -> list[Any]:
        # A BatchPolicy that version 0.2.0 or earlier pickled may hold some too.
        return [*(self.examples or ()), *(getattr(self.batching, "examples", None) or ())]

    def check(self) -> None:
        examples = self.examples
        listed = examples is None or (isinstance(examples, list | tuple) and len(examples) > 0)
        require(listed, "examples", type(examples), "a list of one or more requests")
        for name in ("max_queue", "max_queue_bytes"):
            whole(name, getattr(self, name))
        for name in ("workers", "threads"):
            if (value := getattr(self, name)) is not None:
                require(whole(name, value) <= 4096, name, value, "at most 4096")
        require_one_of("engine", self.engine, EngineName)
        require_one_of("overflow", self.overflow, Overflow)
        check_hosting(self.isolation, self.max_run_seconds)
        for name, kind, expected in (
            ("batching", bool | BatchPolicy, "True, False or a BatchPolicy"),
            ("signature", str | None, "a name"),
            ("state", Mapping | None, "a mapping from output names to input names"),
            ("float_io", bool, "True or False"),
            ("engine_options", Mapping | None, "a mapping"),
        ):
            require(isinstance(getattr(self, name), kind), name, getattr(self, name), expected)
        require((self.signature or "").isprintable(), "signature", self.signature, "a name")
        named = self.outputs is None or (isinstance(self.outputs, list | tuple) and self.outputs)
        require(bool(named), "outputs", self.outputs, "a list of one or more names")
        shapes = {} if self.input_shapes is None else self.input_shapes
        require(
            isinstance(shapes, Mapping) and all(map(_is_shape, shapes.values())),
            "input_shapes",
            shapes,
            "a mapping from names to shapes, whose sizes are numbers from 1 up, ranges or None",
        )
