"""The test that rows do not affect each other: run them alone and together, and compare."""

from collections.abc import Sequence

import numpy as np

from asyncnnfw._errors import Crash, ModelError, UnsupportedError
from asyncnnfw._opening.samples import ASK_FOR_EXAMPLES
from asyncnnfw._opening.trials import RUN_FAILURES, Request, Sample, TrialRunner, Unsafe, Untestable


def run_alone(trials: TrialRunner, rows: Sequence[Request]) -> list[Sample]:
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


def run_together(
    trials: TrialRunner, samples: Sequence[Sample], size: int, compare: bool
) -> Request:
    """Checks a batch of `size` rows, taking the samples in turn, and returns that batch."""
    members = [samples[i % len(samples)] for i in range(size)]
    batch = trials.merge([sample.inputs for sample in members])
    results = trials.results(batch)
    if compare:
        trials.compare(members, results, "sharing a batch")
    return batch.inputs


def verify_rows(trials: TrialRunner, samples: Sequence[Sample], most: int, compare: bool) -> None:
    """Raises Unsafe unless every sample keeps its result in batches of up to `most` rows."""
    fixed = trials.axes.rows or 1
    size = fixed if fixed > 1 else min(len(samples), most)
    try:
        for first in range(0, len(samples), size):
            run_together(trials, [*samples[first:], *samples[:first]], size, compare)
    except RUN_FAILURES as error:
        raise Unsafe(f"the engine cannot run a batch of {size} rows: {error}") from None
