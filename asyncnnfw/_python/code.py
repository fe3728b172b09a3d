"""Loads a model that is Python code for a device."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from asyncnnfw._errors import InputError, ModelError, UnsupportedError
from asyncnnfw._models.rewrites.adapting.options import chosen_outputs
from asyncnnfw._options import Device, Options
from asyncnnfw._python.examples import Declarations, Inputs, Request
from asyncnnfw._python.results import (
    Join,
    WrongResult,
    as_output,
    conforming,
    has_half_precision,
    joined,
    named,
    plain_array,
    summary,
    way_to_join,
)
from asyncnnfw._python.runner import FunctionModel
from asyncnnfw._tensors.arrays import TensorSpec
from asyncnnfw._tensors.dtypes import Array

Forward = Callable[[Request], Mapping[str, Any]]

_STACK = "return a tuple for several outputs, or a list with an array for each row"


class Code:
    """A function over NumPy arrays. `modules` has the subclasses for PyTorch."""

    engine = "python"
    _in_half = False
    _answers: dict[str, list[Array]] | None = None

    def __init__(self, function: Any, examples: Sequence[object], given: Declarations) -> None:
        self.label = f"the function {getattr(function, '__qualname__', type(function).__name__)}"
        if any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
            raise InputError(f"{self.label} is async, but it runs on a worker; give a plain one")
        self._function, self.given = function, given
        self._has_run = False
        self._join: Join | None = None
        inputs = Inputs.of(function, required(examples, self.label), given)
        self.inputs = inputs.read_as(inputs.specs, given)

    def workers_and_threads(self, options: Options, cpus: int, proved: bool) -> tuple[int, int]:
        """The default is one worker, because a function may not be safe to call from two."""
        if options.threads not in (None, 1):
            raise InputError(
                "threads= cannot reach into a function; set those of the libraries that it calls, "
                "or raise workers= if it is safe to call from several threads"
            )
        return int(options.workers or 1), 1

    def forward(self, device: Device, threads: int, workers: int = 1) -> Forward:
        if device.kind != "cpu":
            raise UnsupportedError(
                f"a function chooses its own device, so device={str(device)!r} cannot move it; "
                "leave that option out"
            )
        return self._call

    def _call(self, arrays: Request) -> dict[str, Any]:
        result = self.inputs.call(self._function, arrays)
        if not self._has_run:
            self._has_run = True
            result, self._join = self._with_way_to_join(result)
        return named(joined(result, self._join) if self._join else result)

    def _with_way_to_join(self, result: Any) -> tuple[Any, Join | None]:
        """Tells a list of rows from one of outputs, by its length for another number of rows."""
        pairs = list(zip(self.inputs.examples[0], self.rows, strict=True))
        rows = next((array.shape[axis] for array, axis in pairs if axis is not None), None)
        if not way_to_join(result, rows):
            return result, None
        result = [plain_array(each).copy() for each in result]  # The next call may reuse them.
        picks = [0, 0] if rows == 1 else [0]
        other = [x.copy() if axis is None else x.take(picks, axis) for x, axis in pairs]
        with contextlib.suppress(Exception):
            if way_to_join(self.inputs.call(self._function, other), len(picks)):
                return result, way_to_join(result, rows)
        return result, None

    @property
    def rows(self) -> list[int | None]:
        """Each input's batch axis."""
        return [self.given.batch_axis(spec.name, len(spec.shape)) for spec in self.inputs.specs]

    @property
    def computes_in_half(self) -> bool:
        """Whether its results have the coarse rounding of a 16-bit float."""
        arrays = (array for arrays in (self._answers or {}).values() for array in arrays)
        return self._in_half or any(map(has_half_precision, arrays))

    def start_serving(self) -> None:
        """Marks the end of the runs that are not a caller's."""

    def answer(self, forward: Forward, request: Request, which: str) -> dict[str, Array]:
        """Returns copies of the wanted outputs. `which` names the request in an error."""
        try:
            values = forward([array.copy() for array in request])
        except BaseException as error:
            raise ModelError(f"on {which}, {summary(error)}") from error
        names = list(values)
        wanted = [names[i] for i in chosen_outputs(self.given.outputs, [[name] for name in names])]
        try:
            return {name: as_output(name, values[name]).copy() for name in wanted}
        except WrongResult as error:
            raise ModelError(f"on {which}, {error}") from None

    def answers(self, forward: Forward) -> dict[str, list[Array]]:
        """Runs the examples, unless it has already, and returns each output's values."""
        if self._answers:
            return self._answers
        results: list[dict[str, Array]] = []
        for number, example in enumerate(self.inputs.examples):
            results.append(result := self.answer(forward, example, f"examples[{number}]"))
            if not result or result.keys() != results[0].keys():
                raise ModelError(
                    f"{self.label} must return the same arrays every time, one at least, but gave "
                    f"{list(result)} for examples[{number}]; {_STACK}"
                )
        self._answers = {name: [result[name] for result in results] for name in results[0]}
        return self._answers

    def load(self, device: Device, threads: int, workers: int) -> FunctionModel:
        forward = self.forward(device, threads, workers)
        outputs = [self.inputs.output(*x, self.given) for x in self.answers(forward).items()]
        checked = functools.partial(_checked, forward, outputs, self.given.outputs is None)
        return FunctionModel(checked, self.inputs.specs, outputs)


def _checked(
    forward: Forward, outputs: Sequence[TensorSpec], all_wanted: bool, arrays: Request
) -> list[Array]:
    values = forward(arrays)
    if all_wanted and len(values) > len(outputs):
        raise WrongResult(
            f"the model returned {len(values)} outputs, and earlier {len(outputs)}; {_STACK}"
        )
    return conforming(values, outputs)


def required(examples: Sequence[object], label: str) -> Sequence[object]:
    if not examples:
        raise InputError(
            f"{label} does not declare its inputs; give requests like those it will serve, "
            "with the batch axis: open_session(model, examples=[x])"
        )
    return examples


def uses_cuda() -> bool:
    """On CUDA, one index out of range makes every later call in the process fail."""
    cuda = sys.modules.get("torch.cuda")
    return bool(cuda and cuda.is_initialized())
