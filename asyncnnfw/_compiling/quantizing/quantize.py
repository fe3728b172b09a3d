"""`quantize`: has the format's own tool write an int8 model, and measures the result."""

import math
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

from asyncnnfw._compiling.files import spare_weight_files, whole_files
from asyncnnfw._compiling.quantizing.child import require_tool, run_tool
from asyncnnfw._compiling.quantizing.reference import Reference
from asyncnnfw._compiling.quantizing.tasks import Scheme, Scope, Task
from asyncnnfw._errors import ModelError, UnsupportedError
from asyncnnfw._models.folders import PrivateFolder
from asyncnnfw._models.source import ModelFile, ModelSource, is_ort, mapped, read_model
from asyncnnfw._options import require
from asyncnnfw._runtime.jobs import Job, run_job

_ENGINES = {"onnx": "onnxruntime", "tflite": "litert"}
_MOST_BYTES = 2_000_000_000  # Both formats hold 2 GiB in one file.
_SMALL_ERROR = 0.05
_WORTH_FLOAT = 2 / 3  # Leaving operators in float costs speed, so it must cut the error to this.


@dataclass(frozen=True)
class Quantization:
    """What `quantize` wrote."""

    __module__ = "asyncnnfw"

    size: int
    """In bytes."""
    original_size: int
    error: float
    """The largest of `errors`."""
    errors: Mapping[str, float]
    """By output, over the examples: the norm of the change as a share of the original's norm.

    For labels and other outputs that are not floats, it is the share of values that changed.
    """


async def quantize(
    model: ModelFile,
    path: str | os.PathLike[str],
    *,
    examples: Sequence[Any],
    precision: Literal["int8"] = "int8",
) -> Quantization:
    """Calibrates an ONNX or TFLite model on the examples, and writes a static int8 model.

    The examples are requests, as `session.run` takes them. The result has the same inputs and
    outputs, so `session.reload` takes it. If this fails or is cancelled, `path` stays as it was.
    """
    require(isinstance(precision, str) and precision == "int8", "precision", precision, "'int8'")
    listed = isinstance(examples, list | tuple) and len(examples) > 0
    require(listed, "examples", type(examples), "a list of one or more requests")
    is_file = isinstance(model, str | os.PathLike | bytes | bytearray | memoryview)
    require(is_file, "model", type(model), "an ONNX or TFLite file's path or bytes; export it")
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
    """Blocks. The result is one that ran the examples in a session with these options."""
    with whole_files(path) as file, ExitStack() as stack:
        source, folder = read_model(model), PrivateFolder()
        stack.callback(folder.remove)
        stack.callback(source.release)
        if source.folder:
            stack.callback(source.folder.remove)
        spare_weight_files(source, path)
        original_size, copy = source.size, _copy_for_tool(source, folder.path)
        reference = Reference(model, examples, job, **{"engine": _ENGINES[source.format]} | options)
        samples, signature = reference.samples, options.get("signature")
        task = Task(source.format, copy, folder.path / "result", samples, scheme, signature)
        try:
            errors = _write_best(task, reference, file, job)
            if (error := max(errors.values())) > most_error:
                raise ModelError(f"its answers would be off by {error:.0%}")
        except ModelError as failure:
            raise ModelError(f"cannot quantize {source.label}: {failure}") from None
        job.check()
        return Quantization(file.stat().st_size, original_size, error, errors)


def _write_best(task: Task, reference: Reference, file: Path, job: Job) -> dict[str, float]:
    """Quantizes every operator, and then fewer if that is inaccurate or fails. Gives the errors."""
    best: dict[str, float] = {}
    for scope in get_args(Scope):
        job.step("Starting the quantizer")
        try:
            run_tool(replace(task, scope=scope), job)
            errors = reference.errors(task.target.read_bytes())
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
    kind = ".ort" if is_ort(mapped(source.blob)) else source.format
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
