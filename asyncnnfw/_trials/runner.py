"""Trial runs of one model on one device, and the comparison of their results."""

import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from asyncnnfw._engines.isolated import IsolatedRunner
from asyncnnfw._engines.model import Runner
from asyncnnfw._errors import (
    ClosedError,
    Crash,
    InferenceError,
    InputError,
    ModelError,
    UnsupportedError,
)
from asyncnnfw._runtime.batches import Batch
from asyncnnfw._runtime.layout import BatchLayout, Padding
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.info import TensorInfo
from asyncnnfw._trials.axes import Axes
from asyncnnfw._trials.comparison import disagreement, largest, magnitudes, small_disagreement

Request = Sequence[Array]

RUN_FAILURES = (InferenceError, InputError, ModelError, UnsupportedError, Crash, MemoryError)


class Unsafe(Exception):
    """Why rows cannot share a batch, or cannot be padded."""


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
    preflight: IsolatedRunner | None
    outputs: Sequence[TensorInfo]
    """With their quantization, even under float_io."""
    axes: Axes
    layout: BatchLayout
    abandoned: threading.Event
    full_precision: bool = True
    """Whether the engine computes in float32 at least, so that small results can be compared."""
    integer_reach: int | None = None
    """For Python code, which has no other process: how far from 0 a made-up integer may be.

    At 0, trials keep to the examples' own range of integers, and near to their lengths.
    """
    lengths: Sequence[int] = ()
    """What batches are padded up to, on a device that compiles for each shape."""

    @property
    def isolated(self) -> Runner | None:
        """A runner whose crash would not end this process."""
        return self.runner if isinstance(self.runner, IsolatedRunner) else self.preflight

    def run(self, request: Request, *, tried: bool = False) -> list[Array]:
        """Runs in the trial process first, unless this very request has been `tried` before."""
        if self.abandoned.is_set():
            raise ClosedError("opening the session was cancelled")
        if self.preflight and not tried:
            self.preflight.run(request)
        return self.runner.run(request)

    def merge(self, rows: Sequence[Request], padding: Padding | None = None) -> Batch:
        """One batch of these rows, filled up to the model's fixed size if it has one."""
        layout = replace(self.layout, padding=padding) if padding else self.layout
        return Batch(layout, rows, self.axes.rows or 1, self.lengths)

    def results(self, batch: Batch) -> list[list[Array]]:
        """Runs the batch, and returns each of its rows' outputs."""
        outputs = self.run(batch.inputs)
        try:
            return batch.split(outputs)
        except InferenceError as error:
            raise Unsafe(str(error)) from None

    def alone(self, row: Request) -> Sample:
        try:
            return Sample(row, self.results(self.merge([row]))[0], self.runner.seconds)
        except InferenceError:
            if not self.lengths:
                raise
        return replace(self, lengths=()).alone(row)  # As a worker would: the next may be too long.

    def compare(self, samples: Sequence[Sample], results: Sequence[Request], cause: str) -> None:
        """Raises Unsafe unless each result is its sample's own."""
        for i, info in enumerate(self.outputs):
            own = {sample: magnitudes(sample.outputs[i]) for sample in set(samples)}
            # A result near zero may come from larger terms, whose rounding it inherits.
            floor = max(map(largest, own.values())) / 100
            sizes = {
                shape: functools.reduce(np.maximum, (a for a in own.values() if a.shape == shape))
                for shape in {array.shape for array in own.values()}
            }
            fine = self.full_precision and info.dtype in (np.float32, np.float64)
            for sample, result in zip(samples, results, strict=True):
                expected, got = sample.outputs[i], result[i]
                difference = disagreement(expected, got, info, floor)
                if fine and not difference:
                    difference = small_disagreement(expected, got, sizes[expected.shape])
                if difference:
                    raise Unsafe(f"{cause} changes output {info.name!r}: {difference}")
