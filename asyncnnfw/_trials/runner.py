from collections.abc import Sequence
from dataclasses import dataclass, replace

from asyncnnfw._engines.model import Runner
from asyncnnfw._errors import (
    Crash,
    InferenceError,
    InputError,
    ModelError,
    UnsupportedError,
)
from asyncnnfw._runtime.batches import Batch
from asyncnnfw._runtime.jobs import Job
from asyncnnfw._runtime.layout import BatchLayout, Padding
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.info import TensorInfo
from asyncnnfw._trials.axes import Axes
from asyncnnfw._trials.comparison import FINE_ROUNDING, HALF_ROUNDING, ROUNDING, compare

Request = Sequence[Array]

RUN_FAILURES = (InferenceError, InputError, ModelError, UnsupportedError, Crash, MemoryError)


class Unsafe(Exception):
    """Says why rows cannot share a batch, or cannot be padded."""


class Untestable(Unsafe):
    """The rows at hand can show nothing either way."""


@dataclass(frozen=True, eq=False)
class Sample:
    """A request of one row, and its result when run alone."""

    inputs: Request
    outputs: Request
    seconds: float = 0


@dataclass
class TrialRunner:
    """Runs trial batches on the opening thread. It merges and splits them as workers do."""

    runner: Runner
    outputs: Sequence[TensorInfo]  # They keep their quantization, even under float_io.
    axes: Axes
    layout: BatchLayout
    job: Job
    full_precision: bool = True
    """Whether the engine computes in float32 at least, so that small results can be compared."""
    max_integer: int | None = None
    """Limits the size of made-up integers for Python code, which has no worker process.

    At 0, trials keep to the examples' own range of integers, and near to their lengths.
    """
    lengths: Sequence[int] = ()
    """What batches are padded up to, on a device that compiles for each shape."""
    in_half: bool = False
    """Whether it is Python code that rounds every step to 16 bits."""

    @property
    def is_isolated(self) -> bool:
        return self.runner.isolation == "process"

    @property
    def seconds(self) -> float:
        """What the last run took."""
        return self.runner.seconds

    def may_share(self, row: Request) -> bool:
        holds = self.layout.may_share
        return holds is None or holds(tuple(array.shape for array in row))

    def run(self, request: Request) -> list[Array]:
        self.job.check()
        return self.runner.run(request)

    def merge(self, rows: Sequence[Request], padding: Padding | None = None) -> Batch:
        layout = replace(self.layout, padding=padding) if padding else self.layout
        return Batch(layout, rows, self.axes.rows or 1, self.lengths)

    def results(self, batch: Batch) -> list[list[Array]]:
        outputs = self.run(batch.inputs)
        try:
            return batch.split(outputs)
        except InferenceError as error:
            raise Unsafe(str(error)) from None

    def alone(self, row: Request) -> Sample:
        try:
            return Sample(row, self.results(self.merge([row]))[0], self.seconds)
        except InferenceError:
            if not self.lengths:
                raise
        return replace(self, lengths=()).alone(row)  # As a worker would: the next may be too long.

    def compare(self, samples: Sequence[Sample], results: Sequence[Request], cause: str) -> None:
        tolerance = (
            HALF_ROUNDING if self.in_half else FINE_ROUNDING if self.full_precision else ROUNDING
        )
        if problem := compare([s.outputs for s in samples], results, self.outputs, tolerance):
            raise Unsafe(f"{cause} changes {problem}")
