"""Tests that padding changes no result, and finds the output axes to trim."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from asyncnnfw._errors import InputError
from asyncnnfw._runtime.layout import Padding
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.interface import TensorAxis
from asyncnnfw._trials.runner import RUN_FAILURES, Request, Sample, TrialRunner, Unsafe
from asyncnnfw._trials.samples import ASK_FOR_EXAMPLES, Samples

_LONG_SECONDS = 0.05
_LONG_ELEMENTS = 16_000


def verify_padding(
    trials: TrialRunner, source: Samples, groups: Sequence[Sequence[Sample]], padding: Padding
) -> Padding:
    """Fills in what only runs can tell. Raises Unsafe if padding changes a result."""
    values, mask, proved = padding.values, padding.mask, padding.evidence == "proved"
    if mask is not None:  # The pool does not pad the others, so they need not pass.
        kept = ([s for s in group if s.inputs[mask].flat[:1].any()] for group in groups)
        groups = [group for group in kept if group]
        if not groups:
            raise Unsafe(f"no example's mask begins with a token; {ASK_FOR_EXAMPLES}")
    first = groups[0][0]

    def can_join(row: Request) -> bool:
        with contextlib.suppress(InputError):
            return trials.may_share(row) and bool(trials.merge([first.inputs, row], padding))
        return False

    samples = [s for group in groups for s in group[: 1 if proved else 2] if can_join(s.inputs)]
    for row in source.other_lengths(
        [sample.inputs for sample in [*groups[0], first, first][:4]], values
    ):
        with contextlib.suppress(*RUN_FAILURES):
            samples += [trials.alone(row)] if can_join(row) and not (proved and samples[1:]) else []
    seconds = min(sample.seconds for sample in groups[0])
    longer = () if proved else _long_samples(trials, source, first, values, seconds)
    shorter = (sample for sample in longer if can_join(sample.inputs))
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
    if not proved:
        padding = replace(padding, trims=_find_trims(trials, seen, lengths), ties=ties)
    padding = replace(padding, shapes=shapes)

    size = trials.axes.batch_size(len(samples))
    # Every batch has one of the longest rows, so that all the others are padded.
    samples.sort(key=lambda sample: -sum(array.size for array in sample.inputs))
    batches = [[samples[0], *samples[i : i + size - 1]] for i in range(1, len(samples), size - 1)]

    def check(members: Sequence[Sample]) -> None:
        results = trials.results(trials.merge([sample.inputs for sample in members], padding))
        if padding.evidence != "trusted":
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
