"""Supplies the rows that trials run: the user's examples, or made-up ones."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from asyncnnfw._models.categories import Categories
from asyncnnfw._tensors import made_up
from asyncnnfw._tensors.dtypes import Array, is_float, is_text
from asyncnnfw._tensors.info import TensorInfo
from asyncnnfw._trials.axes import SAY_WHERE, Axes
from asyncnnfw._trials.runner import Request, Unsafe, Untestable

ROWS = 4
_MOST_ROWS = 16
_MOST_GROUPS = 4
# The sizes to try in turn for a made-up row's dynamic axes, by how many such axes it has.
_LENGTHS = {1: (16, 512, 16_000), 2: (16, 224)}
ASK_FOR_EXAMPLES = "give real, varied requests that it accepts with examples=[...]"


def _contents(array: Array) -> object:
    return tuple(array.flat) if is_text(array.dtype) else array.tobytes()


@dataclass(frozen=True)
class Samples:
    inputs: Sequence[TensorInfo]  # They keep their quantization, even under float_io.
    dtypes: Sequence[np.dtype[np.generic]]  # These are what the runner takes.
    axes: Axes
    examples: Sequence[Request]
    wanted_sizes: Mapping[tuple[int, int], int]
    """For an input's dynamic axis, the size that the model's weights need."""
    categories: Categories
    rows_hold_no_sizes: bool
    """Whether the graph shows that no shape depends on the values of the inputs that have rows."""
    examples_only: bool = False
    """Whether the model must see no values but those of the examples."""

    def whole_request(self) -> Request | None:
        if self.examples:
            return self.examples[0]
        return None if made_up.obstacle(self.inputs) else self._made_up(0, 16, one_row=False)

    def for_comparison(self, by_rows: bool) -> Iterator[Sequence[Request]]:
        """Yields a few of the examples, or else made-up requests and more in case those fail.

        With `by_rows`, each has one row.
        """
        if self.examples:
            real = self.examples
            if by_rows:
                real = [row for example in real for row in self.rows_of(example)]
            yield real[:: math.ceil(len(real) / ROWS)]
        elif by_rows:
            yield from (groups[0] for groups in self.attempts())
        elif not made_up.obstacle(self.inputs):
            for length in _LENGTHS.get(max(map(len, self.axes.lengths), default=0), (16,)):
                yield [self._made_up(variant, length, one_row=False) for variant in range(ROWS)]

    def made_up_like(self, request: Request) -> Request | None:
        """Makes up other values in the same shapes, unless they could be taken for sizes."""
        if made_up.obstacle(self.inputs):
            return None
        pairs = enumerate(zip(self.inputs, request, strict=True))
        return [
            self._as_taken(i, made_up.values(info, like.shape, 0, i)) for i, (info, like) in pairs
        ]

    def _as_taken(self, position: int, array: Array) -> Array:
        is_taken = array.dtype == self.dtypes[position]
        return array if is_taken else self.inputs[position].dequantize(array)

    def ones(self) -> Request:
        """Makes a request that may be nonsense, so only a worker process may run it."""
        return [
            np.ones(made_up.shape_of(info, axis), dtype)
            for info, axis, dtype in zip(self.inputs, self.axes.inputs, self.dtypes, strict=True)
        ]

    def attempts(self) -> Iterator[list[list[Request]]]:
        """Yields groups of distinct rows that could share a batch, and more in case those fail."""
        if self.examples:
            groups = self._groups_of_examples()
            yield groups if self.examples_only else self._with_flags_turned(groups)
            return
        for info, axis in zip(self.inputs, self.axes.inputs, strict=True):
            harmless = info.dtype == bool or (axis is not None and self.rows_hold_no_sizes)
            if reason := (made_up.too_large if harmless else made_up.obstacle)([info]):
                raise Untestable(f"{reason}, which is never made up; {ASK_FOR_EXAMPLES}")
        free = [
            sum((i, axis) not in self.wanted_sizes for axis in axes)
            for i, axes in enumerate(self.axes.lengths)
        ]
        if step := self._step_lengths(16):
            rows = [self._made_up(variant, 16, True, step) for variant in range(ROWS)]
            yield self._with_flags_turned([rows])
        for length in _LENGTHS.get(max(free), (16,)):
            rows = [self._made_up(variant, length, one_row=True) for variant in range(ROWS)]
            yield self._with_flags_turned([rows])
            if sum(array.nbytes for array in rows[0]) > 1 << 16:
                return

    def _step_lengths(self, past: int) -> dict[int, int]:
        """Gives a decoder one new token, and a mask that covers it and the past."""
        varying = {info.name: i for i, info in enumerate(self.inputs) if self.axes.lengths[i]}
        masks = [name for name in ("decoder_attention_mask", "attention_mask") if name in varying]
        if not (masks and any("past" in name or "cache" in name for name in varying)):
            return {}
        new = {i: 1 for name, i in varying.items() if name.endswith(("_ids", "_embeds"))}
        return new | {varying[masks[0]]: past + 1}

    def _with_flags_turned(self, groups: list[list[Request]]) -> list[list[Request]]:
        pairs = enumerate(zip(self.dtypes, self.axes.inputs, strict=True))
        flags = [i for i, (dtype, axis) in pairs if axis is None and dtype.kind == "b"]
        return groups + [
            [
                [np.asarray(~array) if i == flag else array for i, array in enumerate(row)]
                for row in groups[0]
            ]
            for flag in flags[:_MOST_GROUPS]
        ]

    def _groups_of_examples(self) -> list[list[Request]]:
        groups: dict[object, dict[object, Request]] = {}
        for row in itertools.chain.from_iterable(map(self.rows_of, self.examples)):
            group = groups.setdefault((self.shared(row), *(array.shape for array in row)), {})
            if len(group) < _MOST_ROWS:
                group[tuple(map(_contents, row))] = row
        # Two examples may be much alike, so each group gets variations of its first as well.
        return [
            [*rows, *(self._vary(rows[0], variant) for variant in range(1, ROWS))]
            for rows in (list(group.values()) for group in groups.values())
        ][:_MOST_GROUPS]

    def shared(self, row: Request) -> tuple[object, ...]:
        pairs = zip(row, self.axes.inputs, strict=True)
        return tuple((array.shape, _contents(array)) for array, axis in pairs if axis is None)

    def other_lengths(self, rows: Sequence[Request], padded: Collection[int]) -> list[Request]:
        """Resizes these rows, down to a length of 1 where that is sure to be a sound request."""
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
        arrays = list(row)
        for i in padded:
            for axis in self.axes.lengths[i] if arrays[i].size else ():
                length = max(math.ceil(arrays[i].shape[axis] * factor), 1)
                arrays[i] = arrays[i].take(range(length), axis, mode="wrap")
        return arrays

    def _made_up(
        self, variant: int, length: int, one_row: bool, other_lengths: Mapping[int, int] = {}
    ) -> Request:
        request = []
        for i, (info, axis) in enumerate(zip(self.inputs, self.axes.inputs, strict=True)):
            shape = list(made_up.shape_of(info, axis))
            for at in (at for at, size in enumerate(info.shape) if size is None and at != axis):
                shape[at] = self.wanted_sizes.get((i, at), other_lengths.get(i, length))
            if one_row and axis is not None:
                shape[axis] = 1
            array = made_up.values(info, tuple(shape), 0 if axis is None else variant, i)
            for (position, column), known in self.categories.items():
                columns = array if array.ndim > 1 else array[..., None]
                if position == i and column < columns.shape[-1]:
                    columns[..., column] = known[(0 if axis is None else variant) % len(known)]
            request.append(self._as_taken(i, array))
        return request

    def runs_whole(self, request: Request) -> bool:
        """Whether a pool could give the engine this request as it is, and not in parts."""
        rows = {
            x.shape[at]
            for x, at in zip(request, self.axes.of_requests, strict=True)
            if at is not None
        }
        fixed = self.axes.rows
        return bool(self.axes.obstacle) or all(n == fixed if fixed else n <= 64 for n in rows)

    def rows_of(self, example: Request) -> list[Request]:
        axes = [
            0 if i in self.axes.per_row and len(example[i]) > 1 else axis
            for i, axis in enumerate(self.axes.inputs)
        ]
        pairs = list(zip(example, axes, strict=True))
        counts = {array.shape[axis] for array, axis in pairs if axis is not None}
        if len(counts) > 1:
            raise Unsafe(f"an example's inputs differ in size on the batch axis; {SAY_WHERE}")
        return [
            [array if axis is None else array.take([row], axis) for array, axis in pairs]
            for row in range(min(counts.pop(), _MOST_ROWS))
        ]

    def _vary(self, row: Request, variant: int) -> Request:
        def vary(i: int, array: Array) -> Array:
            if self.examples_only or self.axes.inputs[i] is None or is_text(array.dtype):
                return array
            if not is_float(array.dtype):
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
