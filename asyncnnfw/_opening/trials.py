"""Trial runs of one model on one device, and the comparison of their results."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
from asyncnnfw._opening.agreement import disagreement, largest
from asyncnnfw._opening.axes import Axes
from asyncnnfw._runtime.batches import Batch
from asyncnnfw._runtime.layout import BatchLayout, Padding
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.info import TensorInfo

Request = Sequence[Array]

RUN_FAILURES = (InferenceError, InputError, ModelError, UnsupportedError, Crash, MemoryError)


class Unsafe(Exception):
    """Why rows cannot share a batch, or cannot be padded."""


class Untestable(Unsafe):
    """The rows at hand can show nothing either way."""


@dataclass(frozen=True)
class Sample:
    """A request of one row, and its result when run alone."""

    inputs: Request
    outputs: Request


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
        return Batch(layout, rows, self.axes.rows or 1)

    def results(self, batch: Batch) -> list[list[Array]]:
        """Runs the batch, and returns each of its rows' outputs."""
        outputs = self.run(batch.inputs)
        try:
            return batch.split(outputs)
        except InferenceError as error:
            raise Unsafe(str(error)) from None

    def alone(self, row: Request) -> Sample:
        return Sample(row, self.results(self.merge([row]))[0])

    def compare(self, samples: Sequence[Sample], results: Sequence[Request], cause: str) -> None:
        """Raises Unsafe unless each result is its sample's own."""
        for i, info in enumerate(self.outputs):
            # A result near zero may come from larger terms, whose rounding it inherits.
            floor = max(largest(sample.outputs[i]) for sample in samples) / 100
            for sample, result in zip(samples, results, strict=True):
                if difference := disagreement(sample.outputs[i], result[i], info, floor):
                    raise Unsafe(f"{cause} changes output {info.name!r}: {difference}")
