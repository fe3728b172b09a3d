"""Tries ever gentler int8 forms of a model, and writes the first that is accurate enough."""

import math
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, Literal, get_args

from asyncnnfw._compiling.export import model_file
from asyncnnfw._compiling.files import atomic_write, refuse_weight_file
from asyncnnfw._compiling.quantizing import onnx_rows
from asyncnnfw._compiling.quantizing.baseline import Baseline
from asyncnnfw._compiling.quantizing.tasks import Form, Scheme, Task
from asyncnnfw._errors import ModelError, UnsupportedError
from asyncnnfw._models.folders import PrivateFolder
from asyncnnfw._models.source import MODEL_FILE, ModelLike, ModelSource, mapped, read_model
from asyncnnfw._options import require
from asyncnnfw._python.selection import is_torch
from asyncnnfw._runtime.child import require_packages, run_in_child
from asyncnnfw._runtime.jobs import Job, run_job

MAX_ERROR = 0.25

_ENGINES = {"onnx": "onnxruntime", "tflite": "litert"}
_PACKAGES = {"onnx": ("onnx", "onnxruntime"), "tflite": ("litert_quantizer",)}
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
        errors: For each output, the norm of the change in its worst part, as a share of that part's
            own norm. For an output that is not floats, such as labels, the share that changed.
        form: "static" has calibrated scales throughout, and "static-layers" only in the layers that
            have weights. "per-row" finds a scale for each row as it runs, and "per-row-partial"
            does so in fewer layers.
    """

    __module__ = "asyncnnfw"

    size: int
    original_size: int
    error: float
    errors: Mapping[str, float]
    form: Form = "static"


async def quantize(
    model: ModelLike,
    path: str | os.PathLike[str],
    *,
    examples: Sequence[Any] | None = None,
    max_error: float | None = MAX_ERROR,
    precision: Literal["int8"] = "int8",
) -> Quantization:
    """Writes an int8 form of a model, and reports how far its answers are from the original's.

    The result has the same inputs and outputs, so `session.reload` takes it.

    Args:
        model: The path or the bytes of a float ONNX or TFLite model, an `hf://` name, or a PyTorch
            module, which needs examples.
        path: The file to write. If this fails or is cancelled, it stays as it was.
        examples: Real requests, as `session.run` takes them, that span the usual values. They
            calibrate fixed scales, as an NPU needs. Without them, each row gets its own scale at
            run time, and the error is measured on made-up requests.
        max_error: The largest `Quantization.error` to accept, or None for no limit. If no form is
            within it, this raises ModelError and writes nothing.
        precision: "int8" is the only one.
    """
    require(isinstance(precision, str) and precision == "int8", "precision", precision, "'int8'")
    listed = examples is None or (isinstance(examples, list | tuple) and len(examples) > 0)
    require(listed, "examples", type(examples), "a list of one or more requests, or None")
    limit = math.inf if max_error is None else max_error
    is_share = isinstance(limit, Real) and not isinstance(limit, bool) and limit >= 0
    require(is_share, "max_error", max_error, "a share such as 0.25, or None for no limit")
    requests = None if examples is None else list(examples)
    return await run_job(lambda job: write_quantized(model, path, requests, job, "int8", limit))


def write_quantized(
    model: ModelLike,
    path: str | os.PathLike[str],
    examples: Sequence[Any] | None,
    job: Job,
    scheme: Scheme = "int8",
    max_error: float = MAX_ERROR,
    **options: Any,
) -> Quantization:
    """Writes only a model that has run in a session with these options. It blocks."""
    expected = "an ONNX or TFLite file's path or bytes, an hf:// name or a PyTorch module"
    require(isinstance(model, MODEL_FILE) or is_torch(model), "model", type(model), expected)
    with atomic_write(path) as file, ExitStack() as stack:
        model = model_file(model, examples, job, stack)
        source, folder = read_model(model), PrivateFolder()
        stack.callback(folder.remove)
        stack.callback(source.release)
        if source.folder:
            stack.callback(source.folder.remove)
        refuse_weight_file(source, path)
        original_size, copy = source.size, _copy_for_tool(source, folder.path)
        forms: Sequence[Form] = get_args(Form)
        if examples is None or scheme == "weights":
            forms = forms[2:]
        elif scheme == "uint8":
            forms = forms[:2]
        if _needs_tool(source.format, forms[0]):
            require_tool(source.format)
        options = {"engine": _ENGINES[source.format]} | options
        baseline = Baseline(model, source, examples, job, **options)
        samples, signature = baseline.calibration, options.get("signature")
        task = Task(source.format, copy, folder.path / "int8", samples, scheme, signature, forms[0])
        try:
            form, errors = _write_best(task, forms, baseline, max_error, file, job)
        except ModelError as failure:
            raise ModelError(f"cannot quantize {source.label}: {failure}") from None
        job.check()
        return Quantization(file.stat().st_size, original_size, max(errors.values()), errors, form)


def _write_best(
    task: Task, forms: Sequence[Form], baseline: Baseline, limit: float, file: Path, job: Job
) -> tuple[Form, dict[str, float]]:
    best: tuple[Form, dict[str, float]] | None = None
    least, reasons = math.inf, []
    for form in forms:
        # The second static form still suits an NPU, so it is worth a try for a smaller error.
        if best and least <= min(limit, _SMALL_ERROR if form == "static-layers" else limit):
            break
        job.step("Starting the quantizer")
        write = _run_tool if _needs_tool(task.format, form) else onnx_rows.quantize
        try:
            write(replace(task, form=form), job)
            errors = baseline.errors(task.target)
        except ModelError as error:
            reasons.append(str(error))
            continue
        if not best or max(errors.values()) < least * (_WORTH_FLOAT if least <= limit else 1):
            shutil.copyfile(task.target, file)
            best, least = (form, errors), max(errors.values())
    if not best:
        raise ModelError(reasons[0])
    if least > limit:
        form, errors = best
        worst = max(errors, key=errors.__getitem__)
        advice = "; serve it in float, or raise max_error" if task.scheme == "int8" else ""
        raise ModelError(
            f"its answers would be off by {least:.1%} in output {worst!r}, "
            f"even in the best form ({form}), and the limit is {limit:.1%}{advice}"
        )
    return best


def require_tool(model_format: str) -> None:
    require_packages(_PACKAGES[model_format], "quantizing this model", "quantize")


def _run_tool(task: Task, job: Job) -> None:
    run_in_child("quantizer", f"{__package__}.{task.format}_tool:quantize", task, job)


def _needs_tool(model_format: str, form: Form) -> bool:
    return model_format != "onnx" or form.startswith("static")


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
    copy = (source.folder.path if source.folder else folder) / f"{folder.name}.{kind}"
    copy.write_bytes(mapped(source.blob))
    return copy
