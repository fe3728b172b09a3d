"""A PyTorch model as an ONNX file that is known to give the model's answers."""

import importlib.util
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from asyncnnfw._engines.registry import engine_named
from asyncnnfw._errors import Crash, Error, InferenceError, ModelError, UnsupportedError
from asyncnnfw._models.folders import PrivateFolder
from asyncnnfw._models.source import ModelSource, read_model
from asyncnnfw._opening.host import host
from asyncnnfw._options import CPU, Isolation, Options, WantedShape, require
from asyncnnfw._python.code import Code
from asyncnnfw._python.examples import NO_LIMIT, Declarations, Request
from asyncnnfw._python.runner import RunningCode
from asyncnnfw._python.selection import code_from
from asyncnnfw._runtime.jobs import Job
from asyncnnfw._tensors.interface import TensorAxis
from asyncnnfw._tensors.lists import list_tensors
from asyncnnfw._trials.comparison import ROUNDING, compare

_FILE = "model.onnx"
_MOST_ROWS = 4096  # No batch is larger by default.


class Exportable:
    """A model that is exported once, however often it is opened, as `tune` does."""

    def __init__(self, model: object) -> None:
        self.model = model
        self._folder: PrivateFolder | None = None
        self._ranges: dict[TensorAxis, range] = {}
        self._failure: str | None = None

    def source(self, code: Code, options: Options) -> tuple[ModelSource, Options]:
        """Returns the export, and options that refuse the sizes for which it does not hold.

        Raises ModelError if the export fails, or gives other answers than the model.
        """
        if self._failure:
            raise ModelError(self._failure)
        if self._folder is None:
            folder = PrivateFolder()
            try:
                self._ranges = _export(code, folder.path / _FILE, options.isolation)
            except BaseException as error:
                folder.remove()
                self._failure = str(error) if isinstance(error, ModelError) else None
                raise
            self._folder = folder
        return _read(self._folder.path / _FILE, code), replace(
            options, input_shapes=self._shapes(code)
        )

    def close(self) -> None:
        if self._folder:
            self._folder.remove()

    def _shapes(self, code: Code) -> dict[str, WantedShape]:
        bounds = dict(code.inputs.bounds)
        for place, sizes in self._ranges.items():
            asked = bounds.get(place, sizes)
            bounds[place] = range(max(asked.start, sizes.start), min(asked.stop, sizes.stop))
        return {
            spec.name: [bounds.get((i, axis), size) for axis, size in enumerate(spec.shape)]
            for i, spec in enumerate(code.inputs.specs)
            if any(i == position for position, _ in bounds)
        }


def write_export(model: object, examples: Sequence[object] | None, path: Path, job: Job) -> None:
    """Writes a file that needs no limits on its sizes, since ONNX has no place for those."""
    listed = examples is None or isinstance(examples, list | tuple)
    require(listed, "examples", type(examples), "a list of one or more requests")
    with RunningCode():
        code = code_from(model, "onnxruntime", examples or (), Declarations(0, {}, None))
        job.step(f"Exporting {code.label}")
        for (i, axis), sizes in _export(code, path, "auto").items():
            for size in {sizes.start - 1, sizes.stop} - {-1, 0, NO_LIMIT + 1}:
                if size > _MOST_ROWS or not _holds_or_fails(code, path, size):
                    raise ModelError(
                        f"the export of {code.label} holds only for sizes of {sizes[0]} to "
                        f"{sizes[-1]} on axis {axis} of {code.inputs.specs[i].name!r}, which a "
                        "file cannot say; open the module with engine='onnxruntime' instead"
                    )


def _holds_or_fails(code: Code, path: Path, size: int) -> bool:
    """Whether the export gives no wrong answer at this length. Beyond a table's end, it fails."""
    pairs = zip(code.inputs.resized(lambda _: size), code.rows, strict=True)
    request, wanted = [x if axis is None else x.take([0], axis) for x, axis in pairs], None
    with suppress(ModelError):
        wanted = tuple(code.answer(code.forward(CPU, 1), request, "a trial").values())
    with suppress(InferenceError), _read(path, code) as source:
        return not _difference(source, [(request, wanted)], "auto")
    return True


def _read(path: Path, code: Code) -> ModelSource:
    return replace(read_model(path), label=f"the export of {code.label}")


def _export(code: Code, path: Path, isolation: Isolation) -> dict[TensorAxis, range]:
    for name in ("onnxruntime", "onnxscript"):  # Before a long trace, and not after it.
        if not importlib.util.find_spec(name):
            raise UnsupportedError(f"exporting needs {name}; install asyncnnfw's 'torch' extra")
    from asyncnnfw._python import export

    forward = code.forward(CPU, 1)
    answers = code.answers(forward)
    cases = list(zip(code.inputs.examples, zip(*answers.values(), strict=True), strict=True))
    ranges = export.export(code, list(answers), path)
    # The exporter saw one request. Others show whether it fixed a size or a branch by mistake.
    for change in (lambda _: 1, lambda size: max(size, 2), lambda size: max(size, 2) + 1):
        request = code.inputs.resized(change)
        if all(request[i].shape[axis] in sizes for (i, axis), sizes in ranges.items()):
            with suppress(ModelError):  # The model itself does not take those sizes.
                cases.append((request, tuple(code.answer(forward, request, "a trial").values())))
    source = _read(path, code)
    try:
        problem = _limit_on_rows(code, ranges) or _difference(source, cases, isolation)
    except (Crash, Error) as error:
        problem = f"fails in ONNX Runtime ({error})"
    finally:
        source.release()
    if problem:
        raise ModelError(f"{source.label} {problem}; {export.INSTEAD}")
    return ranges


def _limit_on_rows(code: Code, ranges: Mapping[TensorAxis, range]) -> str | None:
    for (i, axis), sizes in ranges.items():
        spec = code.inputs.specs[i]
        is_rows = code.given.batch_axis(spec.name, len(spec.shape)) == axis
        if is_rows and (1 not in sizes or _MOST_ROWS not in sizes):
            return f"holds only for {sizes[0]} to {sizes[-1]} rows of {spec.name!r}"
    return None


def _difference(
    source: ModelSource, cases: Sequence[tuple[Request, Request | None]], isolation: Isolation
) -> str | None:
    """Each case is a request, and the model's own outputs for it, or None if it refuses it."""
    engine = engine_named("onnxruntime")
    with ExitStack() as clean_up:
        model = host(engine, source, CPU, engine.settings(CPU, {}), clean_up, isolation=isolation)
        if len(model.inputs) != len(cases[0][0]):
            return f"takes only the inputs {[spec.name for spec in model.inputs]}"
        runner, infos = model.runner(), list_tensors("output", model.outputs).infos
        got = [runner.run(request) for request, _ in cases]
    expected = [wanted for _, wanted in cases if wanted is not None]
    if len(expected) < len(cases):
        return "answers a request that the model refuses"
    problem = compare(expected, got, infos, ROUNDING)
    return problem and f"disagrees with it on {problem}"
