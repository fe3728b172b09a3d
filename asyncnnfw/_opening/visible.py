"""The inputs and outputs that callers see, which may differ from the engine's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from asyncnnfw._engines.model import Model
from asyncnnfw._errors import UnsupportedError
from asyncnnfw._proof.survey import Survey
from asyncnnfw._runtime.layout import Axis
from asyncnnfw._tensors.arrays import TensorSpec
from asyncnnfw._tensors.info import TensorInfo
from asyncnnfw._tensors.interface import Interface, Sizes, Variable
from asyncnnfw._tensors.lists import TensorList, list_tensors
from asyncnnfw._tensors.requests import RequestReader
from asyncnnfw._trials.axes import Axes


def engine_outputs(specs: Sequence[TensorSpec], interface: Interface) -> TensorList:
    """An engine may fail to infer that a ZipMap took a matrix."""
    matrices = {i: (None, len(keys)) for i, keys in interface.map_keys.items()}
    return list_tensors(
        "output", [s._replace(shape=s.shape or matrices.get(i, ())) for i, s in enumerate(specs)]
    )


@dataclass(frozen=True)
class VisibleTensors:
    inputs: TensorList
    outputs: TensorList
    optional_inputs: TensorList
    interface: Interface

    @classmethod
    def of(cls, model: Model, interface: Interface, survey: Survey) -> Self:
        def visible(
            kind: str, specs: Sequence[TensorSpec], hidden: int, changes: dict[int, dict[str, Any]]
        ) -> TensorList:
            listed = list_tensors(kind, specs[: len(specs) - hidden])
            for i, spec in enumerate(specs):
                # An engine may call a tensor of unknown rank a scalar.
                if not spec.shape and (not spec.has_rank or spec.name in survey.undeclared):
                    changes.setdefault(i, {"shape": None})
            infos = [replace(info, **changes.get(i, {})) for i, info in enumerate(listed.infos)]
            return TensorList(kind, infos, listed.aliases)

        shapes = {**_with_any_rows(model, survey), **interface.output_shapes}
        changes = {i: {"shape": shape} for i, shape in shapes.items()}
        maps = {i: {"shape": (None,), "dtype": object} for i in interface.map_keys}
        hidden = len(interface.state)
        return cls(
            visible("input", model.inputs, hidden, {}),
            visible("output", model.outputs, hidden, {**changes, **maps}),
            visible("input", model.optional_inputs, 0, {}),
            replace(interface, state=_as_taken(interface.state, model)),
        )

    def reader(self, axes: Axes, any_rows: bool) -> RequestReader:
        count = len(self.inputs.infos)
        own, hidden = axes.of_requests[:count], axes.inputs[count:]
        rows = next(((i, at) for i, at in enumerate(axes.inputs[:count]) if at is not None), None)

        def for_each_row(variable: Variable, axis: Axis) -> Variable:
            if not (any_rows and rows) or axis is None or variable.initial.shape[axis] != 1:
                return variable
            return replace(variable, follows={axis: rows, **variable.follows})

        state = list(map(for_each_row, self.interface.state, hidden))
        interface = replace(self.interface, state=state)
        return RequestReader(self.inputs, own, any_rows, self.optional_inputs, interface)


def _with_any_rows(model: Model, survey: Survey) -> dict[int, Sizes]:
    """Outputs that are proved to have any number of rows. LightGBM declares that it has one."""
    analysis = survey.analysis
    pairs = zip(model.inputs, analysis.input_axes or (), strict=False)
    if not analysis.proves or any(at is not None and spec.shape[at] for spec, at in pairs):
        return {}
    return {
        i: tuple(None if axis == at else size for axis, size in enumerate(model.outputs[i].shape))
        for i, at in analysis.output_axes.items()
        if model.outputs[i].shape
    }


def _as_taken(state: Sequence[Variable], model: Model) -> list[Variable]:
    """Under float_io, the engine takes and gives quantized state as floats too."""
    taken = []
    for i, variable in enumerate(state, -len(state)):
        before, after = (
            TensorInfo(shape=(), dtype=spec.dtype, scale=spec.scale, zero_point=spec.zero_point)
            for spec in (model.stored_inputs[i], model.stored_outputs[i])
        )
        as_stored = model.inputs[i].dtype == before.dtype == model.outputs[i].dtype
        if not as_stored and not before.matches_type(after):
            raise UnsupportedError("float_io would change this model's hidden state; leave it out")
        taken.append(variable if as_stored else Variable(before.dequantize(variable.initial)))
    return taken
