"""Where a model's tensors would keep their rows, from their shapes and the user's `axis`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from asyncnnfw._errors import InputError
from asyncnnfw._graphs.survey import Survey
from asyncnnfw._runtime.layout import Axis
from asyncnnfw._tensors.lists import TensorList


@dataclass(frozen=True)
class Axes:
    inputs: tuple[Axis, ...]
    """None for an input that rows share."""
    outputs: tuple[Axis, ...]
    lengths: tuple[tuple[int, ...], ...]
    """The other dynamic axes of each input that has rows."""
    same_rows: Mapping[int, int]
    """For each input, an input that is declared to have as many rows: the first such."""
    coupling: str | None
    """Why rows affect each other, if the file tells."""
    rows: int | None
    """What the inputs declare on their batch axes; None if that is dynamic."""
    obstacle: str | None
    """Why these cannot be batch axes, if the shapes alone tell."""
    row_by_row: bool
    """Whether a request of many rows can only mean so many runs of one."""

    @classmethod
    def find(
        cls, inputs: TensorList, outputs: TensorList, axis: int | Mapping[str, Axis], survey: Survey
    ) -> Self:
        named = axis if isinstance(axis, Mapping) else {}
        for name in named:
            if name not in inputs.positions and name not in outputs.positions:
                raise InputError(
                    f"axis names {name!r}, but the model's tensors are {inputs.names()} "
                    f"and {outputs.names()}"
                )
        input_axes, output_axes = _resolve(inputs, axis), _resolve(outputs, axis)
        declared = {
            info.shape[at]
            for info, at in zip(inputs.infos, input_axes, strict=True)
            if at is not None
        }
        obstacle = None
        if not declared:
            obstacle = "no input has a batch axis"
        elif None in output_axes:
            obstacle = f"output {outputs.names([output_axes.index(None)])} has no batch axis"
        elif 0 in declared or (len(declared) > 1 and declared != {1, None}):
            obstacle = (
                "the inputs declare different sizes on the batch axis; "
                "say where each keeps its rows with BatchPolicy(axis={name: axis})"
            )
        rows = max(filter(None, declared), default=None)
        leading_ones = all(info.shape[:1] == (1,) for info in inputs.infos + outputs.infos)
        row_by_row = rows == 1 and not obstacle and (axis != 0 or leading_ones)
        lengths = tuple(
            tuple(i for i, size in enumerate(info.shape) if size is None and at not in (i, None))
            for info, at in zip(inputs.infos, input_axes, strict=True)
        )
        first_with: dict[str | int, int] = {}
        same_rows = {}
        for i, (info, at) in enumerate(zip(inputs.infos, input_axes, strict=True)):
            names = survey.symbols.get(info.name)
            same_rows[i] = first_with.setdefault(
                names[at] or i if names and at is not None else i, i
            )
        return cls(
            input_axes, output_axes, lengths, same_rows, survey.coupling, rows, obstacle, row_by_row
        )


def _resolve(tensors: TensorList, axis: int | Mapping[str, Axis]) -> tuple[Axis, ...]:
    chosen: list[Axis] = [
        (0 if isinstance(axis, Mapping) else axis) if info.rank else None for info in tensors.infos
    ]
    if isinstance(axis, Mapping):
        for name in axis.keys() & tensors.positions.keys():
            chosen[tensors.positions[name]] = axis[name]
    for info, at in zip(tensors.infos, chosen, strict=True):
        if at is not None and not -info.rank <= at < info.rank:
            raise InputError(f"{tensors.kind} {info.name!r} has rank {info.rank}, so no axis {at}")
    return tuple(
        None if at is None else int(at) % info.rank
        for info, at in zip(tensors.infos, chosen, strict=True)
    )
