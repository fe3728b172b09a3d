"""Has the format's own tool write an int8 model, and measures the result."""

import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from asyncnnfw._compiling.files import atomic_write, refuse_weight_file
from asyncnnfw._compiling.quantizing.child import require_tool, run_tool
from asyncnnfw._compiling.quantizing.tasks import Sample, Scheme, Scope, Task
from asyncnnfw._errors import InferenceError, InputError, ModelError, UnsupportedError
from asyncnnfw._models.folders import PrivateFolder
from asyncnnfw._models.source import MODEL_FILE, ModelFile, ModelSource, mapped, read_model
from asyncnnfw._options import require
from asyncnnfw._runtime.calls import run_blocking
from asyncnnfw._runtime.jobs import Job, run_job
from asyncnnfw._runtime.served import ServedModel
from asyncnnfw._runtime.threads import without_loop
from asyncnnfw._session import open_session
from asyncnnfw._streaming.endpoint import served_model
from asyncnnfw._tensors.dtypes import Array, is_float
from asyncnnfw._tensors.interface import Values

_ENGINES = {"onnx": "onnxruntime", "tflite": "litert"}
_MOST_BYTES = 2_000_000_000  # Both formats hold 2 GiB in one file.
_SMALL_ERROR = 0.05
_WORTH_FLOAT = 2 / 3  # Leaving operators in float costs speed, so it must cut the error to this.


@dataclass(frozen=True)
class Quantization:
    """What `quantize` wrote.

    Attributes:
        size: The bytes in the new model.
        original_size: The bytes in the original.
        error: The largest of `errors`.
        errors: For each output, the norm of its change on the examples, as a share of its own norm.
            For an output that is not floats, such as labels, the share of values that changed.
    """

    __module__ = "asyncnnfw"

    size: int
    original_size: int
    error: float
    errors: Mapping[str, float]


async def quantize(
    model: ModelFile,
    path: str | os.PathLike[str],
    *,
    examples: Sequence[Any],
    precision: Literal["int8"] = "int8",
) -> Quantization:
    """Calibrates an ONNX or TFLite model on the examples, and writes a static int8 model.

    The result has the same inputs and outputs, so `session.reload` takes it.

    Args:
        model: The path or the bytes of a float model.
        path: The file to write. If this fails or is cancelled, it stays as it was.
        examples: Real requests, as `session.run` takes them, that span the usual values.
        precision: "int8" is the only one.
    """
    require(isinstance(precision, str) and precision == "int8", "precision", precision, "'int8'")
    listed = isinstance(examples, list | tuple) and len(examples) > 0
    require(listed, "examples", type(examples), "a list of one or more requests")
    expected = "an ONNX or TFLite file's path or bytes; export it"
    require(isinstance(model, MODEL_FILE), "model", type(model), expected)
    requests = list(examples)
    return await run_job(lambda job: write_quantized(model, path, requests, job))


def write_quantized(
    model: ModelFile,
    path: str | os.PathLike[str],
    examples: Sequence[Any],
    job: Job,
    scheme: Scheme = "int8",
    most_error: float = math.inf,
    **options: Any,
) -> Quantization:
    """Writes only a model that has run the examples in a session with these options."""
    with atomic_write(path) as file, ExitStack() as stack:
        source, folder = read_model(model), PrivateFolder()
        stack.callback(folder.remove)
        stack.callback(source.release)
        if source.folder:
            stack.callback(source.folder.remove)
        refuse_weight_file(source, path)
        original_size, copy = source.size, _copy_for_tool(source, folder.path)
        baseline = Baseline(model, examples, job, **{"engine": _ENGINES[source.format]} | options)
        samples, signature = baseline.samples, options.get("signature")
        task = Task(source.format, copy, folder.path / "result", samples, scheme, signature)
        try:
            errors = _write_best(task, baseline, file, job)
            if (error := max(errors.values())) > most_error:
                raise ModelError(f"its answers would be off by {error:.0%}")
        except ModelError as failure:
            raise ModelError(f"cannot quantize {source.label}: {failure}") from None
        job.check()
        return Quantization(file.stat().st_size, original_size, error, errors)


class Baseline:
    """Keeps the original model's answers to the examples. It blocks, and opens sessions."""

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
        """Raises ModelError if the model cannot stand in for the original."""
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
        # An output that was always zero has no size to compare with, so its error is absolute.
        shares = [float(wrong / (whole or 1)) for wrong, whole in sums]
        return {
            info.name: math.sqrt(share) if is_float(answer.dtype) else share
            for info, answer, share in zip(outputs, self._answers[0], shares, strict=True)
        }


def _write_best(task: Task, baseline: Baseline, file: Path, job: Job) -> dict[str, float]:
    """Quantizes every operator, and then fewer if that is inaccurate or fails. Gives the errors."""
    best: dict[str, float] = {}
    for scope in get_args(Scope):
        job.step("Starting the quantizer")
        try:
            run_tool(replace(task, scope=scope), job)
            errors = baseline.errors(task.target.read_bytes())
        except ModelError as error:
            reason = str(error)
            continue
        if not best or max(errors.values()) < max(best.values()) * _WORTH_FLOAT:
            shutil.copyfile(task.target, file)
            best = errors
        if max(best.values()) <= _SMALL_ERROR:
            break
    if not best:
        raise ModelError(reason)
    return best


def _copy_for_tool(source: ModelSource, folder: Path) -> Path:
    """Refuses what no tool takes. An ONNX file goes beside the copies of its weight files."""
    kind = source.file_kind
    if kind not in _ENGINES or (kind == "tflite" and source.folder):
        raise UnsupportedError(
            f"quantize takes an ONNX model or a lone TFLite file, and {source.label} is "
            f"{kind}{' with weight files' * (kind == 'tflite')}; give the file that it came from"
        )
    if source.size > _MOST_BYTES:
        raise UnsupportedError(
            f"quantize takes models of up to 2 GB, and {source.label} has {source.size:,} bytes"
        )
    require_tool(kind)
    copy = (source.folder.path if source.folder else folder) / f"{folder.name}.{kind}"
    copy.write_bytes(mapped(source.blob))
    return copy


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
    """Sums the squared errors and the squared values. For labels, it counts them instead."""
    if not is_float(expected.dtype):
        same = expected.shape == got.shape
        return float(np.sum(expected != got) if same else expected.size), expected.size
    finite = np.isfinite(expected)
    values = expected[finite].astype(np.float64)
    gaps = got[finite] - values if expected.shape == got.shape else values
    return float(np.nan_to_num(gaps @ gaps, nan=np.inf, posinf=np.inf)), float(values @ values)
