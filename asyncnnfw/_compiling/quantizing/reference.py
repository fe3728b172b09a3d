"""The original model's answers to the examples, and how far another model's are from them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from asyncnnfw._compiling.quantizing.tasks import Sample
from asyncnnfw._errors import InferenceError, InputError, ModelError
from asyncnnfw._models.source import ModelFile
from asyncnnfw._runtime.calls import run_blocking
from asyncnnfw._runtime.jobs import Job
from asyncnnfw._runtime.served import ServedModel
from asyncnnfw._runtime.threads import without_loop
from asyncnnfw._session import open_session
from asyncnnfw._streaming.endpoint import served_model
from asyncnnfw._tensors.dtypes import Array, is_float
from asyncnnfw._tensors.interface import Values


class Reference:
    """Making one blocks, as does `errors`. The options are those of `open_session`."""

    def __init__(self, model: ModelFile, examples: Sequence[Any], job: Job, **options: Any) -> None:
        self._job, self._options = job, options
        self.samples: list[Sample] = []
        self._answers: list[Sequence[Array]] = []
        job.step("Opening the model")
        with _opened(model, **options) as served:
            self._tensors = served.reader.infos, served.outputs
            for number, example in enumerate(examples):
                job.step("Running the model", number, len(examples))
                try:
                    for sample in _samples(served, example):
                        answer = _run(served, sample)
                        if not (_all_finite(sample.values()) or _all_finite(answer)):
                            raise InputError("it holds infinity, and the model's answer does too")
                        self._answers.append(answer)
                        self.samples.append(sample)
                except (InputError, InferenceError) as error:
                    raise InputError(f"example {number} cannot be used: {error}") from None
        if not self.samples:
            raise InputError("every example is empty; give requests that have rows")

    def errors(self, model: ModelFile) -> dict[str, float]:
        """Each output's error, by name. Raises ModelError if the model is no stand-in."""
        outputs = self._tensors[1]
        sums = np.zeros((len(outputs), 2))
        self._job.step("Opening the result")
        with _opened(model, **self._options | {"batching": False}) as served:
            if (tensors := (served.reader.infos, served.outputs)) != self._tensors:
                raise ModelError(f"its inputs and outputs {self._tensors} would become {tensors}")
            for done, (sample, answer) in enumerate(zip(self.samples, self._answers, strict=True)):
                self._job.step("Comparing", done, len(self.samples))
                try:
                    sums += list(map(_squares, answer, _run(served, sample)))
                except InferenceError as error:
                    raise ModelError(f"{served.engine} cannot run the result: {error}") from None
        return {
            info.name: math.sqrt(share) if is_float(answer.dtype) else share
            for info, answer, share in zip(outputs, self._answers[0], _shares(sums), strict=True)
        }


@contextmanager
def _opened(model: ModelFile, **options: Any) -> Iterator[ServedModel]:
    session = without_loop(open_session(model, workers=1, **options))
    try:
        yield served_model(session)
    finally:
        without_loop(session.aclose())


def _run(served: ServedModel, sample: Sample) -> Sequence[Array]:
    """The dicts of a ZipMap become the matrix that they were made from."""
    return [
        np.array([[*row.values()] for row in y.flat]) if y.size and type(y.flat[0]) is dict else y
        for y in run_blocking(served.pool, sample, None, 0, False)
    ]


def _all_finite(arrays: Iterable[Array]) -> bool:
    return all(np.isfinite(array).all() for array in arrays if is_float(array.dtype))


def _samples(served: ServedModel, example: object) -> list[Sample]:
    """A session takes any number of rows for a model that is fixed at some. The tools do not."""
    reader, axes = served.reader, served.layout.input_axes
    values = reader.by_position(example)
    whole = {info.name: reader.array(i, values[i]) for i, info in enumerate(reader.infos)}
    for name, value in values.optional.items() if isinstance(values, Values) else ():
        whole[name] = reader.optional.array(reader.optional.position(name), value)
    for name, array in whole.items():
        if is_float(array.dtype) and np.isnan(array).any():
            raise InputError(f"input {name!r} holds NaN, which has no place in a range")
    if not any(array.size for array in whole.values()):
        return []
    batched = [(info, a) for info, a in zip(reader.infos, axes, strict=False) if a is not None]
    rows = {whole[info.name].shape[axis] for info, axis in batched}
    size = max((info.shape[axis] or 0 for info, axis in batched if info.rank), default=0)
    if not size or len(rows) != 1 or rows <= {0, size}:
        return [whole]
    return [
        whole | {i.name: whole[i.name].take(range(n, n + size), a, mode="wrap") for i, a in batched}
        for n in range(0, rows.pop(), size)
    ]


def _squares(expected: Array, got: Array) -> tuple[float, float]:
    """The sums of the squared errors and of the squared values. Labels are counted instead."""
    if not is_float(expected.dtype):
        same = expected.shape == got.shape
        return float(np.sum(expected != got) if same else expected.size), expected.size
    finite = np.isfinite(expected)
    values = expected[finite].astype(np.float64)
    gaps = got[finite] - values if expected.shape == got.shape else values
    return float(np.nan_to_num(gaps @ gaps, nan=np.inf, posinf=np.inf)), float(values @ values)


def _shares(sums: Array) -> list[float]:
    """An output that was always zero has no size to compare with, so its error is absolute."""
    return [float(wrong / (whole or 1)) for wrong, whole in sums]
