"""Supplies the requests that calibrate a model, and those that measure the result."""

from collections.abc import Iterator, Sequence

import numpy as np

from asyncnnfw._compiling.quantizing.tasks import Sample
from asyncnnfw._errors import InputError
from asyncnnfw._models.graph import ModelGraph
from asyncnnfw._models.rewrites.guarding.lookups import find_lookups
from asyncnnfw._runtime.served import ServedModel
from asyncnnfw._tensors import made_up
from asyncnnfw._tensors.dtypes import is_float
from asyncnnfw._tensors.interface import Values

_MADE_UP = 32
_ENOUGH_ROWS = 50
_ONE_IN = 5
_MOST_PADDED = 8


def samples_of(served: ServedModel, example: object) -> list[Sample]:
    """A session takes any number of rows for a model that is fixed at some. The tools do not."""
    reader, axes = served.reader, served.layout.input_axes
    values = reader.by_position(example)
    whole = {info.name: reader.array(i, values[i]) for i, info in enumerate(reader.infos)}
    for name, value in values.optional.items() if isinstance(values, Values) else ():
        whole[name] = reader.optional.array(reader.optional.position(name), value)
    for name, array in whole.items():
        if is_float(array.dtype) and np.isnan(array).any():
            raise InputError(f"input {name!r} holds NaN, which has no place in a range")
    if not any(array.size for array in whole.values()):
        return []
    batched = [(info, a) for info, a in zip(reader.infos, axes, strict=False) if a is not None]
    rows = {whole[info.name].shape[axis] for info, axis in batched}
    size = max((info.shape[axis] or 0 for info, axis in batched if info.rank), default=0)
    if not size or len(rows) != 1 or rows <= {0, size}:
        return [whole]
    return [
        whole | {i.name: whole[i.name].take(range(n, n + size), a, mode="wrap") for i, a in batched}
        for n in range(0, rows.pop(), size)
    ]


def made_up_samples(served: ServedModel, graph: ModelGraph, length: int) -> list[Sample]:
    """Ids range over the whole of their table, and a mask hides nothing."""
    infos, mask = served.reader.infos, _mask(served)
    if reason := made_up.obstacle(infos):
        raise InputError(reason)
    tables = sorted((use.length, use.input) for use in find_lookups(graph).of_inputs if use.length)
    shortest = {position: size for size, position in reversed(tables)}
    random, samples = np.random.default_rng(0), list[Sample]()
    for variant in range(_MADE_UP):
        sample = {}
        for i, (info, axis) in enumerate(zip(infos, served.layout.input_axes, strict=False)):
            shape = tuple(
                n or (1 if at == (axis or 0) else length) for at, n in enumerate(info.shape)
            )
            if info.name == mask:
                sample[info.name] = np.ones(shape, info.dtype)
            elif i in shortest and info.dtype.kind in "iu":
                sample[info.name] = random.integers(shortest[i], size=shape).astype(info.dtype)
            else:
                sample[info.name] = made_up.values(info, shape, variant, i)
        samples.append(sample)
    return samples


def hold_out(served: ServedModel, samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Divides the rows into those that calibrate and, if there are enough, some that do not."""
    pairs = zip(served.reader.infos, served.layout.input_axes, strict=False)
    batched = [(info, axis) for info, axis in pairs if axis is not None and info.rank]
    if not served.layout.splittable or any(info.shape[axis] for info, axis in batched):
        batched = []
    counts = [{sample[info.name].shape[axis] for info, axis in batched} for sample in samples]
    sizes = [max(count) if len(count) == 1 else 1 for count in counts]
    if sum(sizes) < _ENOUGH_ROWS:
        return list(samples), []
    groups: tuple[list[Sample], list[Sample]] = [], []
    for sample, size, end in zip(samples, sizes, np.cumsum(sizes), strict=True):
        held = np.arange(end - size, end) % _ONE_IN == _ONE_IN - 1
        for group, rows in zip(groups, (~held, held), strict=True):
            if rows.any():
                cut = () if rows.all() else batched
                group.append(
                    {**sample, **{i.name: sample[i.name].compress(rows, a) for i, a in cut}}
                )
    return groups


def padded(served: ServedModel, samples: Sequence[Sample]) -> Iterator[Sample]:
    """Masks the last third of a few samples, since examples of one row seldom have any padding."""
    if name := _mask(served):
        for sample in samples[:: -(-len(samples) // _MOST_PADDED) or 1]:
            mask = sample[name]
            if mask.size and np.isin(mask, (0, 1)).all():
                places = np.cumsum(mask != 0, axis=1)
                shown = places <= np.ceil(places[:, -1:] * 2 / 3)
                yield {**sample, name: (mask * shown).astype(mask.dtype)}


def _mask(served: ServedModel) -> str | None:
    """The input that the padding proof took for a mask, or else one that is named as a mask."""
    infos, proved = served.reader.infos, served.layout.padding.mask
    if proved is not None:
        return infos[proved].name
    return next((each.name for each in infos if each.rank == 2 and "mask" in each.name), None)
