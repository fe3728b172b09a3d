"""Tests that padding changes no result, and finds the output axes to trim."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

from asyncnnfw._errors import InputError
from asyncnnfw._options import BatchPolicy
from asyncnnfw._runtime.layout import Padding
from asyncnnfw._tensors.dtypes import Array, is_text
from asyncnnfw._tensors.inputs import as_array, convert
from asyncnnfw._tensors.interface import TensorAxis
from asyncnnfw._tensors.lists import TensorList
from asyncnnfw._trials.axes import Axes
from asyncnnfw._trials.runner import RUN_FAILURES, Request, Sample, TrialRunner, Unsafe
from asyncnnfw._trials.samples import ASK_FOR_EXAMPLES, Samples

_LONG_SECONDS = 0.05
_LONG_ELEMENTS = 16_000


def default_mask(inputs: TensorList, axes: Axes, asked: BatchPolicy | None) -> int | None:
    position = inputs.positions.get("attention_mask")
    wanted = asked is not None and asked.pad is None and asked.verify and asked.verify != "proof"
    return position if wanted and position is not None and axes.lengths[position] else None


def pad_values(
    inputs: TensorList, axes: Axes, pad: float | Mapping[str, float] | None
) -> dict[int, Array]:
    if pad is None:
        return {}
    if isinstance(pad, Mapping):
        wanted = {inputs.position(name): value for name, value in pad.items()}
    else:
        wanted = dict.fromkeys(range(len(inputs.infos)), pad)
    values = {}
    for i, value in wanted.items():
        info = inputs.infos[i]
        if is_text(info.dtype) and isinstance(pad, Mapping):
            raise InputError(f"input {info.name!r} holds text, which cannot be padded")
        if axes.lengths[i] and not is_text(info.dtype):
            whole = isinstance(value, float) and value.is_integer() and info.dtype.kind != "f"
            try:
                values[i] = convert(as_array(int(value) if whole else value, info), info, True)
            except InputError as error:
                raise InputError(f"pad={value!r} does not fit: {error}") from None
            if values[i].ndim:
                raise InputError(f"pad must be one number for each input, got {value!r}")
    return values


def verify_padding(
    trials: TrialRunner,
    source: Samples,
    groups: Sequence[Sequence[Sample]],
    values: Mapping[int, Array],
    mask: int | None,
    compare: bool,
) -> Padding:
    """Raises Unsafe if padding changes a result. For `mask`, see Padding."""
    if mask is not None:  # The pool does not pad the others, so they need not pass.
        kept = ([s for s in group if s.inputs[mask].flat[:1].any()] for group in groups)
        groups = [group for group in kept if group]
        if not groups:
            raise Unsafe(f"no example's mask begins with a token; {ASK_FOR_EXAMPLES}")
    first = groups[0][0]
    samples = [
        sample
        for group in groups
        for sample in group[:2]
        if _can_join(source, first.inputs, sample.inputs, values)
    ]
    for row in source.other_lengths([sample.inputs for sample in groups[0][:4]], values):
        with contextlib.suppress(*RUN_FAILURES):
            samples.append(trials.alone(row))
    shorter = _long_samples(trials, source, first, values, min(s.seconds for s in groups[0]))
    long = list(itertools.islice(shorter, 1))
    seen = samples + long

    lengths = {
        (i, axis): [sample.inputs[i].shape[axis] for sample in seen]
        for i in values
        for axis in trials.axes.lengths[i]
    }
    for (i, _), sizes in lengths.items():
        if len(set(sizes)) < 2:
            name = source.inputs[i].name
            raise Unsafe(f"input {name!r} ran at only one length; {ASK_FOR_EXAMPLES} of several")
    ties = [(a, b) for a, b in itertools.combinations(lengths, 2) if lengths[a] == lengths[b]]
    shapes = [array.shape for array in first.outputs]
    padding = Padding(values, _find_trims(trials, seen, lengths), ties, shapes, mask)

    size = trials.axes.batch_size(len(samples))
    # Every batch has one of the longest rows, so that all the others are padded.
    samples.sort(key=lambda sample: -sum(array.size for array in sample.inputs))
    batches = [[samples[0], *samples[i : i + size - 1]] for i in range(1, len(samples), size - 1)]

    def check(members: Sequence[Sample]) -> None:
        results = trials.results(trials.merge([sample.inputs for sample in members], padding))
        if compare:
            trials.compare(members, results, "padding")

    try:
        for members in batches:
            check(members)
    except RUN_FAILURES as error:
        raise Unsafe(f"the engine cannot run a padded batch: {error}") from None
    # At the model's longest, padding may fail a run. The pool then runs such requests apart.
    for sample in itertools.chain(long, shorter):
        with contextlib.suppress(*RUN_FAILURES):
            check([sample, first])
            break
    return padding


def _long_samples(
    trials: TrialRunner,
    source: Samples,
    sample: Sample,
    padded: Mapping[int, Array],
    seconds: float,
) -> Iterator[Sample]:
    """Yields much longer rows, longest first, because short ones may fit in one stride."""
    if trials.max_integer == 0:
        return
    elements = 1 + sum(array.size for array in sample.inputs)
    growth = min(_LONG_SECONDS / seconds, _LONG_ELEMENTS / elements)
    axes = max(len(trials.axes.lengths[i]) for i in padded)
    while growth >= 2:
        with contextlib.suppress(*RUN_FAILURES):
            yield trials.alone(source.resized(sample.inputs, padded, growth ** (1 / axes)))
        growth /= 4


def _can_join(source: Samples, a: Request, b: Request, padded: Mapping[int, Array]) -> bool:
    return source.shared(a) == source.shared(b) and all(
        i in padded or a[i].shape == b[i].shape for i in range(len(a))
    )


def _find_trims(
    trials: TrialRunner, samples: Sequence[Sample], lengths: Mapping[TensorAxis, list[int]]
) -> dict[TensorAxis, TensorAxis]:
    trims = {}
    for i, info in enumerate(trials.outputs):
        shapes = [sample.outputs[i].shape for sample in samples]
        if len(set(map(len, shapes))) > 1:
            raise Unsafe(f"the rank of output {info.name!r} changes with the length")
        for axis, sizes in enumerate(zip(*shapes, strict=True)):
            if len(set(sizes)) == 1:
                continue
            followed = [at for at, values in lengths.items() if tuple(values) == sizes]
            if not followed:
                raise Unsafe(f"axis {axis} of output {info.name!r} follows no input's length")
            trims[i, axis] = followed[0]
    return trims
