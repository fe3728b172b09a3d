"""The options of a session, and their checks."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from asyncnnfw._errors import InputError

Evidence = Literal["proved", "tested", "trusted"]
WantedShape = Sequence[int | range | None]


def whole(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not int(value) > 0:
        raise InputError(f"{name} must be a whole number of at least 1, got {value!r}")
    return min(int(value), 1 << 48)


def require(holds: bool, name: str, value: object, expected: str) -> None:
    if not holds:
        raise InputError(f"{name} must be {expected}, got {value!r}")


def is_duration(value: object) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) < math.inf


def _is_shape(shape: object) -> bool:
    def is_size(size: object) -> bool:
        if isinstance(size, range):
            return size.step == 1 and 0 <= size.start < size.stop
        return size is None or (isinstance(size, numbers.Integral) and 0 < int(size) <= 1 << 48)

    return isinstance(shape, list | tuple) and len(shape) <= 8 and all(map(is_size, shape))


def _check_examples(examples: object) -> None:
    listed = examples is None or (isinstance(examples, list | tuple) and len(examples) > 0)
    require(listed, "examples", type(examples), "a list of one or more requests")


@dataclass(frozen=True)
class BatchPolicy:
    """How requests may share a batch. See docs/batching.md."""

    __module__ = "asyncnnfw"

    max_size: int | None = None
    """The most rows in a batch. By default it follows the measured cost of a row."""
    max_delay: float = 0.0
    """The seconds that an idle worker may wait for a batch to fill."""
    axis: int | Mapping[str, int | None] = 0
    """The batch axis, or some tensors' by name. None marks an input that rows share.

    The graph is searched for those that are not given, starting from axis 0.
    """
    pad: float | Mapping[str, float] | None = None
    """A fill value, or each input's, that lets lengths differ within a batch.

    By default a model with an `attention_mask` is padded with 0. `{}` forbids padding.
    """
    examples: Sequence[Any] | None = None
    """Whole requests, state included, to verify with in place of made-up ones."""
    verify: bool | Literal["proof"] = True
    """With "proof", only what the graph proves is batched. False trusts the model."""

    def __post_init__(self) -> None:
        if self.max_size is not None:
            whole("max_size", self.max_size)
        require(is_duration(self.max_delay), "max_delay", self.max_delay, "seconds, 0 or more")
        axes = self.axis.values() if isinstance(self.axis, Mapping) else [self.axis]
        valid = self.axis is not None and all(isinstance(a, numbers.Integral | None) for a in axes)
        require(valid, "axis", self.axis, "an integer, or a mapping from names to integers or None")
        known = self.verify == "proof" or not isinstance(self.verify, str)
        require(known, "verify", self.verify, "True, False or 'proof'")
        _check_examples(self.examples)


@dataclass(frozen=True)
class Batching:
    """What was decided at open."""

    __module__ = "asyncnnfw"

    enabled: bool
    max_size: int
    """The most rows in a batch."""
    reason: str | None
    """Why batching is off; or, if it is on, why padding is off for a model that would use it."""
    evidence: Evidence | None = None
    """What shows that rows do not affect each other: the graph, trials alone, or `verify=False`."""
    max_seconds: float | None = None
    """Where lengths vary, the measured work that a batch may hold. Long rows make smaller ones."""


@dataclass(frozen=True)
class Options:
    """The arguments of `open_session`, as given."""

    engine: str
    device: str | Sequence[str]
    workers: int | None
    threads: int | None
    batching: bool | BatchPolicy
    examples: Sequence[Any] | None
    max_queue: int
    overflow: Literal["wait", "reject"]
    max_queue_bytes: int
    signature: str | None
    state: Mapping[str, str] | None
    float_io: bool
    engine_options: Mapping[str, object] | None
    isolation: Literal["thread", "process"] = "thread"
    outputs: Sequence[str] | None = None
    input_shapes: Mapping[str, WantedShape] | None = None

    @property
    def preflight(self) -> bool:
        value = (self.engine_options or {}).get("preflight", True)
        require(isinstance(value, bool), "preflight", value, "True or False")
        return bool(value)

    def check(self) -> None:
        _check_examples(self.examples)
        for name in ("max_queue", "max_queue_bytes"):
            whole(name, getattr(self, name))
        for name in ("workers", "threads"):
            if (value := getattr(self, name)) is not None:
                require(whole(name, value) <= 4096, name, value, "at most 4096")
        require(
            self.overflow in ("wait", "reject"), "overflow", self.overflow, "'wait' or 'reject'"
        )
        known = isinstance(self.isolation, str) and self.isolation in ("thread", "process")
        require(known, "isolation", self.isolation, "'thread' or 'process'")
        for name, kind, expected in (
            ("batching", bool | BatchPolicy, "True, False or a BatchPolicy"),
            ("signature", str | None, "a name"),
            ("state", Mapping | None, "a mapping from output names to input names"),
            ("float_io", bool, "True or False"),
            ("engine_options", Mapping | None, "a mapping"),
        ):
            require(isinstance(getattr(self, name), kind), name, getattr(self, name), expected)
        require((self.signature or "").isprintable(), "signature", self.signature, "a name")
        listed = self.outputs is None or (isinstance(self.outputs, list | tuple) and self.outputs)
        require(bool(listed), "outputs", self.outputs, "a list of one or more names")
        shapes = {} if self.input_shapes is None else self.input_shapes
        require(
            isinstance(shapes, Mapping) and all(map(_is_shape, shapes.values())),
            "input_shapes",
            shapes,
            "a mapping from names to shapes, whose sizes are numbers from 1 up, ranges or None",
        )
