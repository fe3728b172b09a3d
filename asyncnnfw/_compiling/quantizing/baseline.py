"""Measures how far a quantized model's answers are from the original's."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from asyncnnfw._compiling.quantizing.error import error_of
from asyncnnfw._compiling.quantizing.samples import hold_out, made_up_samples, padded, samples_of
from asyncnnfw._compiling.quantizing.tasks import Sample
from asyncnnfw._errors import InferenceError, InputError, ModelError
from asyncnnfw._models.readers import read_graph
from asyncnnfw._models.source import ModelFile, ModelSource
from asyncnnfw._runtime.calls import run_blocking
from asyncnnfw._runtime.jobs import Job
from asyncnnfw._runtime.served import ServedModel
from asyncnnfw._runtime.threads import without_loop
from asyncnnfw._session import open_session
from asyncnnfw._streaming.endpoint import served_model
from asyncnnfw._tensors.dtypes import Array, is_float

_LENGTHS = 16, 224  # The sizes to try in turn for the dynamic axes of made-up requests.


class Baseline:
    """Keeps the original model's answers. It blocks, and opens sessions with these options."""

    def __init__(
        self,
        model: ModelFile,
        source: ModelSource,
        examples: Sequence[Any] | None,
        job: Job,
        **options: Any,
    ) -> None:
        self._job, self._options = job, options
        self._cases: list[tuple[str, Sample, Sequence[Array]]] = []
        job.step("Opening the model")
        with _opened(model, **options) as served:
            self._tensors = served.reader.infos, served.outputs
            self._axes = served.layout.output_axes
            samples = self._given(served, examples) if examples else self._made_up(served, source)
            seen, unseen = hold_out(served, samples) if examples else (samples, [])
            groups = {"seen": seen, "unseen": unseen}
            for group, members in groups.items():
                for done, sample in enumerate(members):
                    job.step("Running the model", done, len(members))
                    self._cases.append((group, sample, _run(served, sample)))
            for group, members in groups.items():
                for sample in padded(served, members):
                    job.check()
                    with suppress(InputError, InferenceError):
                        self._cases.append((f"{group}, padded", sample, _run(served, sample)))

    @property
    def calibration(self) -> list[Sample]:
        return [sample for group, sample, _ in self._cases if group.startswith("seen")]

    def _given(self, served: ServedModel, examples: Sequence[Any]) -> list[Sample]:
        samples = []
        for number, example in enumerate(examples):
            self._job.step("Checking the examples", number, len(examples))
            try:
                for sample in samples_of(served, example):
                    answer = _run(served, sample)
                    if not (_all_finite(sample.values()) or _all_finite(answer)):
                        raise InputError("it holds infinity, and the model's answer does too")
                    samples.append(sample)
            except (InputError, InferenceError) as error:
                raise InputError(f"example {number} cannot be used: {error}") from None
        if not samples:
            raise InputError("every example is empty; give requests that have rows")
        return samples

    def _made_up(self, served: ServedModel, source: ModelSource) -> list[Sample]:
        graph = read_graph(source, self._options.get("signature") or "")
        for length in _LENGTHS:
            try:
                samples = made_up_samples(served, graph, length)
                for sample in samples:
                    self._job.check()
                    _run(served, sample)
            except (InputError, InferenceError) as error:
                reason = str(error)
            else:
                return samples
        raise InputError(
            f"no request can be made up to measure {source.label} ({reason}); "
            "give real ones with examples=[...]"
        )

    def errors(self, model: Path) -> dict[str, float]:
        """Raises ModelError if the model cannot stand in for the original."""
        answers = []
        self._job.step("Opening the result")
        with _opened(model.read_bytes(), **self._options | {"batching": False}) as served:
            if (tensors := (served.reader.infos, served.outputs)) != self._tensors:
                raise ModelError(f"its inputs and outputs {self._tensors} would become {tensors}")
            for done, (group, sample, expected) in enumerate(self._cases):
                self._job.step("Comparing", done, len(self._cases))
                try:
                    answers.append((group, expected, _run(served, sample)))
                except InferenceError as error:
                    raise ModelError(f"{served.engine} cannot run the result: {error}") from None
        # Padded and unseen requests are also judged apart, so that the others cannot hide them.
        views = [[each for each in answers if word in each[0]] for word in ("", "unseen", "padded")]
        return {
            info.name: max(
                error_of([(a[i], b[i]) for _, a, b in view], self._axes[i])
                for view in views
                if view
            )
            for i, info in enumerate(self._tensors[1])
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
