"""Trial runs of one model on one device, and the comparison of their results."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from asyncnnfw._batching.axes import Axes
from asyncnnfw._dtypes import Array
from asyncnnfw._engine import Runner
from asyncnnfw._errors import ClosedError, InferenceError, InputError, ModelError, UnsupportedError
from asyncnnfw._preflight import Crash, Preflight
from asyncnnfw._tensor_info import TensorInfo

Request = Sequence[Array]

RUN_FAILURES = (InferenceError, InputError, ModelError, UnsupportedError, Crash, MemoryError)
TOLERANCE = 1e-3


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
class Trials:
    runner: Runner
    preflight: Preflight | None
    outputs: Sequence[TensorInfo]
    """With their quantization, even under float_io."""
    axes: Axes
    abandoned: threading.Event

    def run(self, request: Request, *, tried: bool = False) -> list[Array]:
        """Runs in the trial process first, unless this very request has been `tried` before."""
        if self.abandoned.is_set():
            raise ClosedError("opening the session was cancelled")
        if self.preflight and not tried:
            self.preflight.run(request)
        return self.runner.run(request)

    def merge(
        self, rows: Sequence[Request], pad: Mapping[int, Array] | None = None, size: int = 0
    ) -> list[Array]:
        """One batch of these rows, repeated in turn up to `size` or the model's fixed size."""
        size = max(size or len(rows), self.axes.rows or 1)
        batch = []
        for i, axis in enumerate(self.axes.inputs):
            parts = [row[i] for row in rows]
            if pad and i in pad:
                shape = np.max([part.shape for part in parts], axis=0)
                parts = [
                    np.pad(p, [(0, n) for n in shape - p.shape], constant_values=pad[i])
                    for p in parts
                ]
            batch.append(parts[0] if axis is None else repeat(parts, axis, size))
        return batch

    def check_rows(self, outputs: Request, rows: int) -> None:
        total = max(self.axes.rows or 1, rows)
        for info, axis, array in zip(self.outputs, self.axes.outputs, outputs, strict=True):
            if axis is None or array.shape[axis : axis + 1] != (total,):
                raise Unsafe(
                    f"output {info.name!r} does not carry the batch on axis {axis}: "
                    f"it has shape {array.shape} for {total} row{'s' * (total > 1)}"
                )

    def split(self, outputs: Request, rows: int) -> list[Request]:
        """The result of each of a batch's first `rows` rows."""
        self.check_rows(outputs, rows)
        pairs = list(zip(outputs, self.axes.outputs, strict=True))
        return [[array.take([row], axis) for array, axis in pairs] for row in range(rows)]

    def alone(self, row: Request) -> Sample:
        return Sample(row, self.split(self.run(self.merge([row])), 1)[0])

    def compare(self, samples: Sequence[Sample], results: Sequence[Request], cause: str) -> None:
        """Raises Unsafe unless each result is its sample's own."""
        for i, info in enumerate(self.outputs):
            # A result near zero may come from larger terms, whose rounding it inherits.
            floor = max(largest(sample.outputs[i]) for sample in samples) / 100
            for sample, result in zip(samples, results, strict=True):
                if difference := disagreement(sample.outputs[i], result[i], info, floor):
                    raise Unsafe(f"{cause} changes output {info.name!r}: {difference}")


def repeat(rows: Sequence[Array], axis: int, size: int) -> Array:
    return np.concatenate(rows, axis).take(np.arange(size) % len(rows), axis)


def largest(array: Array) -> float:
    values = np.abs(array.astype(np.float64))
    return float(values.max(initial=0, where=np.isfinite(values)))


def disagreement(
    expected: Array, got: Array, info: TensorInfo, floor: float = 0, steps: int = 1
) -> str | None:
    """How two results differ, if by more than rounding or so many quantized steps."""
    if expected.shape != got.shape:
        return f"its shape is {got.shape}, not {expected.shape}"
    if expected.dtype.kind == "f":
        allowed = (info.scale or 0) * steps * 1.001 or TOLERANCE * max(largest(expected), floor)
    else:
        allowed = steps if info.is_quantized else 0
    with np.errstate(all="ignore"):
        differ = (expected != got) & ((expected == expected) | (got == got))  # NaN equals NaN.
        if not differ.any():
            return None
        worst = np.abs(expected[differ].astype(np.float64) - got[differ]).max()
    if allowed and worst <= allowed:
        return None
    return f"it differs by {worst:.3g}, where rounding allows {allowed:.3g}"
