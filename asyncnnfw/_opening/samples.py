"""The rows that verification runs: the user's examples, or made-up ones."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from asyncnnfw._opening.axes import Axes
from asyncnnfw._opening.trials import Request, Unsafe, Untestable
from asyncnnfw._tensors import made_up
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.info import TensorInfo

ROWS = 4
_MOST_ROWS = 16
_MOST_GROUPS = 4
ASK_FOR_EXAMPLES = "give real, varied requests that it accepts with BatchPolicy(examples=[...])"


@dataclass(frozen=True)
class Samples:
    inputs: Sequence[TensorInfo]
    """With their quantization, even under float_io."""
    dtypes: Sequence[np.dtype[np.generic]]
    """What the runner takes."""
    axes: Axes
    examples: Sequence[Request]

    def whole_request(self) -> Request | None:
        """One request as a caller might send it, if that is safe to run."""
        if self.examples:
            return self.examples[0]
        return None if made_up.obstacle(self.inputs) else self._made_up(0, one_row=False)

    def ones(self) -> Request:
        """A request that may be nonsense, for the trial process alone."""
        return [
            np.ones(made_up.shape_of(info, axis), dtype)
            for info, axis, dtype in zip(self.inputs, self.axes.inputs, self.dtypes, strict=True)
        ]

    def groups(self) -> list[list[Request]]:
        """Lists of distinct rows that could share a batch as they are."""
        if not self.examples:
            if reason := made_up.obstacle(self.inputs):
                raise Untestable(f"{reason}, which is never made up; {ASK_FOR_EXAMPLES}")
            return [[self._made_up(variant, one_row=True) for variant in range(ROWS)]]
        groups: dict[object, dict[bytes, Request]] = {}
        for row in itertools.chain.from_iterable(map(self._rows, self.examples)):
            group = groups.setdefault((self.shared(row), *(array.shape for array in row)), {})
            if len(group) < _MOST_ROWS:
                group[b"".join(array.tobytes() for array in row)] = row
        # Two examples may be much alike, so each group gets variations of its first as well.
        return [
            [*rows, *(self._vary(rows[0], variant) for variant in range(1, ROWS))]
            for rows in (list(group.values()) for group in groups.values())
        ][:_MOST_GROUPS]

    def shared(self, row: Request) -> tuple[object, ...]:
        pairs = zip(row, self.axes.inputs, strict=True)
        return tuple((array.shape, array.tobytes()) for array, axis in pairs if axis is None)

    def other_lengths(self, rows: Sequence[Request], padded: Collection[int]) -> list[Request]:
        """Rows like these at other lengths, down to 1 where that is sure to be a sound request."""
        may_hold_lengths = any(
            i not in padded and dtype.kind in "iu" for i, dtype in enumerate(self.dtypes)
        )
        shortest = min(rows[0][i].shape[axis] for i in padded for axis in self.axes.lengths[i])
        grow = may_hold_lengths or shortest < 6
        factors = (1.3, 2, 1.6, 1.3) if grow else (0.7, 0, 0.3, 0.7)
        return [
            self.resized(row, padded, factor) for row, factor in zip(rows, factors, strict=False)
        ]

    def resized(self, row: Request, padded: Collection[int], factor: float) -> Request:
        """Cuts or repeats the row along each dynamic axis of the padded inputs."""
        arrays = list(row)
        for i in padded:
            for axis in self.axes.lengths[i] if arrays[i].size else ():
                length = max(math.ceil(arrays[i].shape[axis] * factor), 1)
                arrays[i] = arrays[i].take(range(length), axis, mode="wrap")
        return arrays

    def _made_up(self, variant: int, one_row: bool) -> Request:
        request = []
        for i, (info, axis) in enumerate(zip(self.inputs, self.axes.inputs, strict=True)):
            shape = list(made_up.shape_of(info, axis))
            if one_row and axis is not None:
                shape[axis] = 1
            array = made_up.values(info, tuple(shape), 0 if axis is None else variant, i)
            request.append(array if array.dtype == self.dtypes[i] else info.dequantize(array))
        return request

    def _rows(self, example: Request) -> list[Request]:
        pairs = list(zip(example, self.axes.inputs, strict=True))
        counts = {array.shape[axis] for array, axis in pairs if axis is not None}
        if len(counts) > 1:
            raise Unsafe(
                "an example's inputs differ in size on the batch axis; "
                "say where each keeps its rows with BatchPolicy(axis={name: axis})"
            )
        return [
            [array if axis is None else array.take([row], axis) for array, axis in pairs]
            for row in range(min(counts.pop(), _MOST_ROWS))
        ]

    def _vary(self, row: Request, variant: int) -> Request:
        def vary(i: int, array: Array) -> Array:
            if self.axes.inputs[i] is None:
                return array
            if array.dtype.kind != "f":
                # The values may be indices or lengths. They stay in range if they move towards zero
                # without reaching it.
                nearer = array // (1, 1, 2, 16)[variant] if array.dtype.kind != "b" else array
                return np.roll(np.where(nearer == 0, array != 0, nearer), variant)
            noise = made_up.values(self.inputs[i], array.shape, variant, i)
            if noise.dtype != array.dtype:
                return self.inputs[i].dequantize(noise)
            scale = np.abs(array).max(initial=0) or 1
            with np.errstate(all="ignore"):
                return np.asarray(
                    array * (1, 3, 0.3, 0.7)[variant] + noise * scale / 8, array.dtype
                )

        return [vary(i, array) for i, array in enumerate(row)]
