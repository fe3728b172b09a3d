"""Learns a Python model's inputs, and then its outputs, from the examples."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from asyncnnfw._errors import InputError
from asyncnnfw._models.rewrites.adapting.options import new_shapes
from asyncnnfw._options import WantedShape
from asyncnnfw._python.results import plain_array
from asyncnnfw._tensors import frames
from asyncnnfw._tensors.arrays import TensorSpec
from asyncnnfw._tensors.dtypes import Array, is_text
from asyncnnfw._tensors.inputs import InputReader
from asyncnnfw._tensors.interface import TensorAxis
from asyncnnfw._tensors.lists import list_tensors
from asyncnnfw._tensors.outputs import Outputs

Request = Sequence[Array]
NO_LIMIT = 2**31 - 2  # The end of an export's range of sizes, where it has none.

_BY_COLUMN = "; or open `lambda **columns: function(pandas.DataFrame(columns))`"
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Declarations:
    """What the options say about the model's tensors."""

    axis: int | Mapping[str, int | None]
    input_shapes: Mapping[str, WantedShape]
    outputs: Sequence[str] | None

    def batch_axis(self, name: str, rank: int) -> int | None:
        axis = self.axis.get(name, 0) if isinstance(self.axis, Mapping) else self.axis
        return None if axis is None or not rank else axis % rank


@dataclass(frozen=True)
class Inputs:
    specs: Sequence[TensorSpec]
    examples: Sequence[Request]
    by_name: bool = False
    """Whether the model is called with keywords."""
    bounds: Mapping[TensorAxis, range] = field(default_factory=dict)

    @classmethod
    def of(
        cls, function: Callable[..., object], examples: Sequence[object], given: Declarations
    ) -> Self:
        """The first example gives the names and their order."""
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):  # Many built-in functions have none.
            signature = inspect.signature(lambda *_, **__: None)
        requests = [_arguments(example, signature) for example in examples]
        by_name = isinstance(requests[0], dict)
        names = _names(requests[0], signature)
        columns: list[list[Array]] = [[] for _ in names]
        for number, request in enumerate(requests):
            for name, column, value in zip(
                names, columns, _in_order(request, names, number), strict=True
            ):
                try:
                    column.append(plain_array(value))
                except ValueError as error:
                    hint = _BY_COLUMN if frames.is_frame(value) else ""
                    raise InputError(
                        f"input {name!r} of examples[{number}] is not an array: {error}{hint}"
                    ) from None
        specs = [_spec("input", *pair, given) for pair in zip(names, columns, strict=True)]
        return cls(_with_lengths(specs, columns), list(zip(*columns, strict=True)), by_name)

    def read_as(self, specs: Sequence[TensorSpec], given: Declarations) -> Self:
        """Takes these tensors, applies `input_shapes=`, and checks and copies the examples."""
        new = new_shapes(given.input_shapes, [[s.name] for s in specs], [s.shape for s in specs])
        specs = [spec._replace(shape=new.shapes.get(i, spec.shape)) for i, spec in enumerate(specs)]
        reader = InputReader(list_tensors("input", specs), [None] * len(specs), any_rows=False)
        examples = []
        for number, example in enumerate(self.examples):
            try:
                examples.append([reader.array(*x) for x in enumerate(reader.by_position(example))])
            except InputError as error:
                raise InputError(f"examples[{number}] is not a request: {error}") from None
        return replace(self, specs=specs, examples=examples, bounds=new.bounds)

    @property
    def dynamic(self) -> list[list[int]]:
        """The axes of each input whose sizes may vary."""
        return [[i for i, size in enumerate(spec.shape) if size is None] for spec in self.specs]

    def resized(self, change: Callable[[int], int]) -> Request:
        arrays = list(max(self.examples, key=lambda example: sum(a.size for a in example)))
        for i, spec in enumerate(self.specs):
            for axis, size in enumerate(arrays[i].shape):
                if spec.shape[axis] is None and size:
                    arrays[i] = arrays[i].take(range(change(size)), axis, mode="wrap")
        return arrays

    def call(self, function: Callable[..., Any], values: Sequence[object]) -> Any:
        if self.by_name:
            return function(**{spec.name: v for spec, v in zip(self.specs, values, strict=True)})
        return function(*values)

    def output(self, name: str, arrays: Sequence[Array], given: Declarations) -> TensorSpec:
        """Describes an output from its value for each example. A size may follow an input's."""
        spec = _spec("output", name, arrays, given)
        followed = {
            (at == 0, *(example[i].shape[at] for example in self.examples))
            for i, input_spec in enumerate(self.specs)
            for at, size in enumerate(input_spec.shape)
            if size is None
        }
        shape = tuple(
            None if (at == 0, *(array.shape[at] for array in arrays)) in followed else size
            for at, size in enumerate(spec.shape)
        )
        return spec._replace(shape=shape)


def _arguments(example: Any, signature: inspect.Signature) -> list[object] | dict[str, object]:
    if frames.is_frame(example):
        try:
            signature.bind(**dict.fromkeys(example.columns))
        except TypeError:
            return [example]
        return dict(frames.named_inputs(example, {}))
    if isinstance(example, Mapping):
        return dict(example)
    return list(example) if isinstance(example, list | tuple | Outputs) else [example]


def _names(request: list[object] | dict[str, object], signature: inspect.Signature) -> list[str]:
    if not request:
        raise InputError("examples[0] has no inputs; give an array, a list of them, or a mapping")
    try:
        signature.bind(**request) if isinstance(request, dict) else signature.bind(*request)
    except TypeError as error:
        count = f"{len(request)} input{'s' * (len(request) > 1)}"
        got = f"the names {list(request)}" if isinstance(request, dict) else count
        raise InputError(
            f"the model cannot be called with {got}, as examples[0] has: {error}; a mapping is "
            "passed by keyword, and a top-level list is the list of inputs"
        ) from None
    if isinstance(request, dict):
        return list(request)
    names = [p.name for p in signature.parameters.values() if p.kind in _POSITIONAL]
    return [names[i] if i < len(names) else f"input_{i}" for i in range(len(request))]


def _in_order(request: Any, names: Sequence[str], number: int) -> Sequence[object]:
    by_name = isinstance(request, dict)
    if len(request) != len(names) or (by_name and request.keys() != set(names)):
        got = list(request) if by_name else len(request)
        raise InputError(
            f"examples[{number}] needs the inputs {names}, as the first has; got {got}"
        )
    return [request[name] for name in names] if by_name else request


def _spec(kind: str, name: str, arrays: Sequence[Array], given: Declarations) -> TensorSpec:
    """The batch axis is dynamic, and so is any size that differs between the arrays."""
    if len({(array.ndim, is_text(array.dtype)) for array in arrays}) > 1:
        found = sorted({f"{array.dtype} {array.shape}" for array in arrays})
        raise InputError(
            f"{kind} {name!r} needs one rank and kind of value for all examples, got "
            f"{', '.join(found)}; each must have the batch axis, even for one row"
        )
    rows = given.batch_axis(name, arrays[0].ndim)
    shape = tuple(
        None if at == rows or len(set(sizes)) > 1 else sizes[0]
        for at, sizes in enumerate(zip(*(array.shape for array in arrays), strict=True))
    )
    return TensorSpec(name, "", np.result_type(*{array.dtype for array in arrays}), shape, 0, 0)


def _with_lengths(specs: list[TensorSpec], columns: Sequence[Request]) -> list[TensorSpec]:
    """A tokenizer's arrays may have any length, though the examples may all have the same."""
    shapes = [[array.shape for array in column] for column in columns]
    masks = [s for spec, s in zip(specs, shapes, strict=True) if spec.name == "attention_mask"]
    return [
        spec._replace(shape=(None, None)) if len(spec.shape) == 2 and own in masks else spec
        for spec, own in zip(specs, shapes, strict=True)
    ]
