"""The test that rows do not affect each other: run them alone and together, and compare."""

from collections.abc import Sequence

import numpy as np

from asyncnnfw._batching.samples import ASK_FOR_EXAMPLES
from asyncnnfw._batching.trials import RUN_FAILURES, Request, Sample, Trials, Unsafe, Untestable
from asyncnnfw._errors import ModelError, UnsupportedError
from asyncnnfw._preflight import Crash


def run_alone(trials: Trials, rows: Sequence[Request]) -> list[Sample]:
    """The rows that the model accepts, with their results. A missing operator is a ModelError."""
    samples = []
    failure: Exception | None = None
    for row in rows:
        try:
            samples.append(trials.alone(row))
        except Crash as crash:
            raise Untestable(f"{crash}; {ASK_FOR_EXAMPLES}") from None
        except (ModelError, UnsupportedError):
            raise
        except RUN_FAILURES as error:
            failure = error
    if len(samples) < 2:
        raise Untestable(f"the model rejected trial inputs ({failure}); {ASK_FOR_EXAMPLES}")
    return samples


def require_distinct(groups: Sequence[Sequence[Sample]]) -> None:
    """Rows with one and the same result would hide any mixing."""
    if not any(
        not np.array_equal(first, other, equal_nan=True)
        for samples in groups
        for sample in samples[1:]
        for first, other in zip(samples[0].outputs, sample.outputs, strict=True)
    ):
        raise Untestable(f"every trial input gave the same result; {ASK_FOR_EXAMPLES}")


def run_together(trials: Trials, samples: Sequence[Sample], size: int, compare: bool) -> Request:
    """Checks a batch of `size` rows, taking the samples in turn, and returns that batch."""
    samples = samples[:size]
    batch = trials.merge([sample.inputs for sample in samples], size=size)
    outputs = trials.run(batch)
    trials.check_rows(outputs, size)
    if compare:
        # Each sample's turns are compared at once, since a batch may have very many rows.
        expected, results = [], []
        for first, sample in enumerate(samples):
            turns = np.arange(first, size, len(samples))
            pairs = list(zip(sample.outputs, outputs, trials.axes.outputs, strict=True))
            expected.append(Sample((), [own.repeat(len(turns), axis) for own, _, axis in pairs]))
            results.append([array.take(turns, axis) for _, array, axis in pairs])
        trials.compare(expected, results, "sharing a batch")
    return batch


def verify_rows(trials: Trials, samples: Sequence[Sample], most: int, compare: bool) -> None:
    """Raises Unsafe unless every sample keeps its result in batches of up to `most` rows."""
    fixed = trials.axes.rows or 1
    size = fixed if fixed > 1 else min(len(samples), most)
    try:
        for first in range(0, len(samples), size):
            run_together(trials, [*samples[first:], *samples[:first]], size, compare)
    except RUN_FAILURES as error:
        raise Unsafe(f"the engine cannot run a batch of {size} rows: {error}") from None
