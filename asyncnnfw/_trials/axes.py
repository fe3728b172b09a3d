"""Where a model's tensors keep their rows: as the user says, as the graph shows, or on axis 0."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from asyncnnfw._errors import InputError
from asyncnnfw._proof.survey import Survey
from asyncnnfw._runtime.layout import Axis
from asyncnnfw._tensors.lists import TensorList

AxisOption = int | Mapping[str, Axis]

SAY_WHERE = "say where each keeps its rows with BatchPolicy(axis={name: axis})"


@dataclass(frozen=True)
class Axes:
    inputs: tuple[Axis, ...]
    """Each input's batch axis, or None for one that rows share."""
    outputs: tuple[Axis, ...]
    lengths: tuple[tuple[int, ...], ...]
    """The other dynamic axes of each input that has rows."""
    same_rows: Mapping[int, int]
    """For each input, an input that is declared to have as many rows: the first such."""
    per_row: frozenset[int]
    """Shared inputs that lead with 1. A request may give one for each row, to run row by row."""
    rows: int | None
    """What the inputs declare on their batch axes; None if that is dynamic."""
    obstacle: str | None
    """Why these cannot be batch axes, if the shapes alone tell."""
    row_by_row: bool
    """Whether a request of many rows can only mean so many runs of one."""

    @classmethod
    def find(
        cls, inputs: TensorList, outputs: TensorList, axis: AxisOption, survey: Survey
    ) -> Self:
        analysis = survey.analysis
        found = analysis.input_axes if analysis.fault is None else None
        chosen_inputs, chosen_outputs = chosen_axes(inputs, outputs, axis)
        input_axes = _resolve(inputs, dict(enumerate(found or ())) | chosen_inputs)
        found_outputs = analysis.output_axes if found else {}
        output_axes = _resolve(outputs, {**chosen_outputs, **found_outputs})
        pairs = list(zip(inputs.infos, input_axes, strict=True))
        declared = {info.shape[at] for info, at in pairs if at is not None}
        obstacle = None
        if not declared:
            obstacle = "no input has a batch axis"
        elif None in output_axes:
            obstacle = f"output {outputs.names([output_axes.index(None)])} has no batch axis"
        elif 0 in declared or (len(declared) > 1 and declared != {1, None}):
            obstacle = f"the inputs declare different sizes on the batch axis; {SAY_WHERE}"
        rows = max(filter(None, declared), default=None)
        leading_ones = all(info.shape[:1] == (1,) for info in inputs.infos + outputs.infos)
        row_by_row = rows == 1 and not obstacle and (axis != 0 or leading_ones)
        lengths = tuple(
            tuple(i for i, size in enumerate(info.shape) if size is None and at not in (i, None))
            for info, at in pairs
        )
        first_with: dict[object, int] = {}
        same_rows = {}
        for i, (shape, at) in enumerate(zip(survey.shapes, input_axes, strict=True)):
            name = None if at is None else shape[at]
            same_rows[i] = first_with.setdefault(name if isinstance(name, str) else i, i)
        per_row = frozenset(
            i
            for i, (info, at) in enumerate(pairs)
            if at is None and i not in chosen_inputs and info.shape[:1] == (1,)
        )
        return cls(input_axes, output_axes, lengths, same_rows, per_row, rows, obstacle, row_by_row)

    @property
    def with_rows(self) -> list[int]:
        return [i for i, axis in enumerate(self.inputs) if axis is not None]

    def batch_size(self, wanted: int) -> int:
        """A model that is fixed at several rows takes no other number."""
        return self.rows if self.rows and self.rows > 1 else wanted

    @property
    def of_requests(self) -> list[Axis]:
        """For each input, the axis on which a request may have any number of rows."""
        return [0 if i in self.per_row else axis for i, axis in enumerate(self.inputs)]


def chosen_axes(
    inputs: TensorList, outputs: TensorList, axis: AxisOption
) -> tuple[dict[int, Axis], dict[int, Axis]]:
    """Returns the inputs' and outputs' axes that the user chose. The default, 0, chooses none."""
    for name in axis if isinstance(axis, Mapping) else ():
        if name not in inputs.positions and name not in outputs.positions:
            raise InputError(
                f"axis names {name!r}, but the model's tensors are {inputs.names()} "
                f"and {outputs.names()}"
            )
    return _chosen(inputs, axis), _chosen(outputs, axis)


def _chosen(tensors: TensorList, axis: AxisOption) -> dict[int, Axis]:
    chosen: dict[int, Axis]
    if isinstance(axis, Mapping):
        chosen = {tensors.positions[name]: axis[name] for name in axis if name in tensors.positions}
    else:
        chosen = {i: axis for i, info in enumerate(tensors.infos) if axis and info.rank}
    for i, at in chosen.items():
        info = tensors.infos[i]
        if at is not None and not -info.rank <= at < info.rank:
            raise InputError(f"{tensors.kind} {info.name!r} has rank {info.rank}, so no axis {at}")
        chosen[i] = None if at is None else int(at) % info.rank
    return chosen


def _resolve(tensors: TensorList, known: Mapping[int, Axis]) -> tuple[Axis, ...]:
    return tuple(known.get(i, 0 if info.rank else None) for i, info in enumerate(tensors.infos))
