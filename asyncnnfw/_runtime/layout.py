"""Describes batching to the pool. Each class mirrors its namesake in csrc/scheduler."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from asyncnnfw._engines.model import Runner
from asyncnnfw._options import Evidence
from asyncnnfw._proof.expected import ExpectedSizes
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.info import TensorInfo
from asyncnnfw._tensors.interface import TensorAxis

Axis = int | None
MayShare = Callable[[tuple[tuple[int, ...], ...]], bool]


@dataclass(frozen=True)
class Padding:
    """How rows are padded and trimmed, and what a request must keep to for that."""

    values: Mapping[int, Array] = field(default_factory=dict)
    """The fill value of each input that may be padded."""
    trims: Mapping[TensorAxis, TensorAxis] = field(default_factory=dict)
    """For an output's axis, the input's axis whose length it has."""
    ties: Sequence[tuple[TensorAxis, TensorAxis]] = ()
    """Axes that must be equally long."""
    shapes: Sequence[tuple[int, ...]] = ()
    """Each output's shape in one trial."""
    mask: int | None = None
    """An input of rows by places. It must hold only 0 and 1, and each row must begin with 1."""
    lengths: Mapping[TensorAxis, range] = field(default_factory=dict)
    """The lengths that an axis may have, before and after it is padded."""
    evidence: Evidence | None = None
    """If it is "proved", floats must also be finite, and at most about a million."""


@dataclass(frozen=True)
class BatchLayout:
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    input_axes: Sequence[Axis]
    output_axes: Sequence[Axis]
    same_rows: Mapping[int, int]
    """For each input, the first input that is declared to have as many rows."""
    per_row: Collection[int] = ()
    """The shared inputs that a request may instead give for each of its rows."""
    has_rows: bool = True
    """Whether the pool looks at those axes at all."""
    splittable: bool = True
    padding: Padding = field(default_factory=Padding)
    expected: ExpectedSizes = field(default_factory=ExpectedSizes)
    nan_runs_alone: bool = False
    may_share: MayShare | None = None
    """Takes the shapes of a request's inputs. If it says no, the request runs alone and whole."""


@dataclass(frozen=True)
class DevicePolicy:
    """How one device batches. None is no limit."""

    merge: bool = False
    max_rows: int | None = None
    sizes: Sequence[int] = ()
    max_seconds: float | None = None
    element_seconds: Sequence[float] = ()
    pad: bool = False
    free_elements: int = 0
    max_delay: float = 0
    threads: Sequence[int] = (1,)
    seconds: float = 0
    """What a lone request took, or 0 if it was not timed. The pool then times it while serving."""
    lengths: Sequence[int] = ()
    guard_shapes: bool = False
    """Whether batches need a Guard even where the device is not compared with the CPU."""
    first_limit: int = 0
    """The limit that the pool starts with while it learns one, or 0 to keep to `max_rows`."""


@dataclass(frozen=True)
class OutputRule:
    """How far a device may be off on one output. See Tolerance in _trials/comparison.py."""

    worst: float
    typical: float
    floor: float
    noise: float
    labels: float
    steps: int
    scale: float
    """The size of a step, or 0 if the output is not quantized."""
    zero_point: int
    usual: Sequence[float]
    """The largest values that it had at open: at each place of its last axis, or else just one."""
    signs: int = 0
    """Has the bit 1 if a value at open was above zero, and the bit 2 if one was not."""
    is_strict: bool = False
    """Whether every label counts, and so does what is not finite on the CPU."""


@dataclass(frozen=True)
class Guard:
    """What a DeviceGuard compares, and with what."""

    device: str
    precision: str
    input_names: Sequence[str]
    rules: Sequence[OutputRule]
    compiles_shapes: bool
    """Whether each shape is a program of its own, so that no shape or row stands for another."""
    cpu: Runner | None = None
    scored_outputs: Sequence[int] = ()
    """The outputs whose scores `cpu` gives too, after all of the model's own."""
    cpu_threads: int = 1
    rows_to_trust: int = 1
    rows_after_fault: int = 1
    in_half: bool = False
    """Whether values can overflow on the device where they do not on the CPU."""
    input_limits: Sequence[float] = ()
    """For each input, the size from which a row is always compared, since an integer may wrap."""
    inner: "Guard | None" = None
