from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from asyncnnfw._errors import InputError, ModelError
from asyncnnfw._options import require
from asyncnnfw._runtime.layout import BatchLayout
from asyncnnfw._runtime.pool import Pool
from asyncnnfw._runtime.stats import DeviceSetup
from asyncnnfw._tensors.info import TensorInfo
from asyncnnfw._tensors.lists import TensorList
from asyncnnfw._tensors.requests import RequestReader


@dataclass(frozen=True)
class ServedModel:
    pool: Pool
    engine: str
    isolation: Literal["process", "thread"]
    signatures: tuple[str, ...]
    reader: RequestReader
    outputs: tuple[TensorInfo, ...]  # These are the caller's. The layout has the engine's.
    layout: BatchLayout
    state: Mapping[int, int]
    """The input that each output is carried to, by position."""
    devices: Mapping[str, DeviceSetup]
    capacity: int
    """How many requests in flight keep every worker busy."""

    @property
    def workers(self) -> int:
        return sum(device.workers for device in self.devices.values())

    def check_replaces(self, old: "ServedModel") -> None:
        """Raises ModelError unless this takes every request that `old` does."""
        before, after = ((*each.reader.infos, *each.outputs) for each in (old, self))
        if before != after or len(old.reader.infos) != len(self.reader.infos):
            fault = f"the same inputs and outputs, {before}, got {after}"
        elif old._hidden != self._hidden:
            fault = f"the same hidden state, {old._hidden}, got {self._hidden}"
        elif lost := self._optional_inputs_lost_from(old):
            fault = f"the same optional inputs, but this model lacks {min(lost, key=repr)}"
        elif loss := self._loss_from(old):
            fault = f"a model that takes every request that the old one does, but {loss}"
        else:
            return
        raise ModelError(f"reload needs {fault}; open a new session for this model")

    @property
    def _hidden(self) -> tuple[TensorInfo, ...]:
        return tuple(self.layout.inputs[len(self.reader.infos) :])

    def _optional_inputs_lost_from(self, old: "ServedModel") -> set[TensorInfo]:
        lost = set(old.reader.optional.infos) - set(self.reader.optional.infos)
        return {info for info in lost if info.name not in self.reader.interface.frozen_inputs}

    def _loss_from(self, old: "ServedModel") -> str | None:
        was, now = old.layout, self.layout
        for name, position in old.reader.positions.items():
            if self.reader.positions.get(name) != position:
                return f"its input {now.inputs[position].name!r} is not also called {name!r}"
        for i, info in enumerate(was.inputs):
            axis = _free_axis(was, i)
            if axis not in (None, _free_axis(now, i)) and (size := info.shape[axis or 0]):
                return f"{info.name!r} would need exactly {size} rows, because {self._why_fixed}"
            partner = now.same_rows[i]
            moved = any(was.input_axes[k] != now.input_axes[k] for k in (i, partner))
            if (
                now.has_rows
                and partner != i
                and (moved or was.same_rows[i] != was.same_rows[partner])
            ):
                return f"{info.name!r} would need as many rows as {now.inputs[partner].name!r}"
        return None

    @property
    def _why_fixed(self) -> str:
        if self.layout.splittable:
            return "this model keeps its rows elsewhere"
        reasons = (setup.batching.reason for setup in self.devices.values())
        return f"batching is off: {next(filter(None, reasons), 'on some device')}"


def carried_state(
    names: Mapping[str, str], inputs: TensorList, outputs: TensorList
) -> dict[int, int]:
    """Reads the `state` option, as the position of the input that each output is carried to."""
    state = {outputs.position(output): inputs.position(name) for output, name in names.items()}
    require(len(set(state.values())) == len(names), "state", names, "one output to each input")
    for output, position in state.items():
        a, b = outputs.infos[output], inputs.infos[position]
        fits = None in (a.rank, b.rank) or (
            a.rank == b.rank
            and all(
                None in sizes or sizes[0] == sizes[1]
                for sizes in zip(a.shape, b.shape, strict=True)
            )
        )
        if not (fits and a.matches_type(b)):
            raise InputError(f"state cannot carry the output {a!r} into the input {b!r}")
    return state


def _free_axis(layout: BatchLayout, position: int) -> int | None:
    if not layout.splittable:
        return None
    return 0 if position in layout.per_row else layout.input_axes[position]
