"""Tests that rows do not affect each other, by running them alone and together."""

import operator
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from asyncnnfw._errors import (
    Crash,
    CrashOnExample,
    Error,
    InputError,
    ModelError,
    Overrun,
    UnsupportedError,
)
from asyncnnfw._tensors import made_up
from asyncnnfw._tensors.dtypes import is_float
from asyncnnfw._trials.runner import RUN_FAILURES, Request, Sample, TrialRunner, Unsafe, Untestable
from asyncnnfw._trials.samples import ASK_FOR_EXAMPLES, Samples

_BRIEF = 0.04  # Seconds.
_WITH_EXTREMES = "sharing a batch with rows of NaN or silence"


def first_runs(trials: TrialRunner, source: Samples, checks_late: bool) -> list[Request]:
    """Raises if the engine crashes on an example, or lacks an operator. Returns a request that ran.

    An engine that `checks_late` finds those only when it first runs, so it always gets a request.
    """
    whole = source.whole_request() if checks_late else None
    ran = list[Request]()
    for number, request in enumerate(source.examples or ([whole] if whole else [])):
        try:
            if source.runs_whole(request):
                trials.run(request)
                ran = ran or [request]
            else:
                for row in source.rows_of(request):
                    trials.alone(row)
        except Crash as crash:
            if crash.timed_out:
                continue
            if source.examples:
                raise CrashOnExample(f"on examples[{number}], {crash}") from None
            raise ModelError(str(crash)) from None
        except (ModelError, UnsupportedError):
            raise
        except (*RUN_FAILURES, Unsafe):
            pass
    if checks_late and not whole and trials.is_isolated and not made_up.too_large(source.inputs):
        with suppress(Error, Overrun):  # These values may be at fault.
            trials.run(source.ones())
    return ran


def run_alone(trials: TrialRunner, source: Samples, briefly: bool = False) -> list[list[Sample]]:
    """Returns groups of rows that the model accepts, smallest first, with their results.

    With `briefly`, a slow model gets two rows in each, or one if `verify_extremes` will add others.
    A missing operator is a ModelError.
    """
    floats = any(is_float(source.dtypes[i]) for i in trials.axes.with_rows)
    least = 1 if briefly and floats else 2
    failure: Exception | None = None

    def accepted(rows: Sequence[Request]) -> list[Sample]:
        nonlocal failure
        samples: list[Sample] = []
        for row in rows:
            if briefly and len(samples) >= least and len(samples) * trials.seconds > _BRIEF:
                break
            if not trials.may_share(row):
                failure = failure or InputError("its graph does not hold for their sizes")
                continue
            try:
                samples.append(trials.alone(row))
            except Crash as crash:
                raise Untestable(f"{crash}; {ASK_FOR_EXAMPLES}") from None
            except (ModelError, UnsupportedError):
                raise
            except RUN_FAILURES as error:
                failure = failure or type(error)(*error.args)  # Without the frames that it holds.
        return samples

    for groups in source.attempts():
        if usable := [samples for samples in map(accepted, groups) if len(samples) >= least]:
            return sorted(usable, key=lambda group: sum(array.size for array in group[0].inputs))
    raise Untestable(f"the model rejected trial inputs ({failure}); {ASK_FOR_EXAMPLES}")


def run_again(trials: TrialRunner, groups: Sequence[Sequence[Sample]], cause: str) -> None:
    """Raises Unsafe unless this model gives each sample, alone, the result that another gave."""
    for samples in groups:
        try:
            results = [trials.alone(sample.inputs).outputs for sample in samples]
        except RUN_FAILURES as error:
            raise Unsafe(f"{cause} makes the engine fail: {error}") from None
        trials.compare(samples, results, cause)


def run_together(
    trials: TrialRunner,
    samples: Sequence[Sample],
    size: int,
    compare: bool,
    cause: str = "sharing a batch",
) -> Request:
    members = [samples[i % len(samples)] for i in range(size)]
    batch = trials.merge([sample.inputs for sample in members])
    results = trials.results(batch)
    if compare:
        if not all(sample.outputs for sample in members):
            cause = _WITH_EXTREMES
        kept = [i for i, sample in enumerate(members) if sample.outputs]
        trials.compare([members[i] for i in kept], [results[i] for i in kept], cause)
    return batch.inputs


def verify_rows(trials: TrialRunner, samples: Sequence[Sample], most: int, compare: bool) -> int:
    """Raises Unsafe unless every sample keeps its result in batches of up to `most` rows.

    Returns the size of the batches that it ran.
    """
    size = trials.axes.batch_size(min(max(len(samples), 2), most))
    try:
        # The batches overlap, so that each row has a turn beside both of its neighbours.
        for first in range(0, max(len(samples) - 1, 1), max(size - 1, 1)):
            run_together(trials, [*samples[first:], *samples[:first]], size, compare)
    except RUN_FAILURES as error:
        if len(valid := [sample for sample in samples if sample.outputs]) < len(samples):
            return verify_rows(trials, valid, most, compare)  # NaN fails alone, and harms nobody.
        raise Unsafe(f"the engine cannot run a batch of {size} rows: {error}") from None
    return size


def verify_extremes(trials: TrialRunner, samples: Sequence[Sample], most: int) -> int:
    """Is `verify_rows` with more rows, on which a batch may differ despite the graph.

    Silence has nothing but rounding in it, which a model may scale up. And an engine may weigh
    another row by zero, which only NaN shows. That row has no result to keep.
    """
    first, *others = samples
    pairs = list(zip(first.inputs, trials.axes.inputs, strict=True))

    def filled(real: float, integer: int | None) -> Request | None:
        """Wider integers may be indices or sizes, so they stay as they are."""
        row = [
            x
            if axis is None
            or not (
                is_float(x.dtype)
                or (integer is not None and x.dtype.kind in "iu" and x.itemsize <= 2)
            )
            else np.full_like(x, real if is_float(x.dtype) else integer)
            for x, axis in pairs
        ]
        return None if all(map(operator.is_, row, first.inputs)) else row

    undefined = [Sample(row, ())] if (row := filled(np.nan, None)) else []
    silent = []
    for row in filter(None, (filled(0, 0), filled(0.7, 100))):
        with suppress(*RUN_FAILURES):
            silent.append(trials.alone(row))
    if silent:
        # A row's rounding depends on where threads divide the batch, so one place is too few.
        with suppress(*RUN_FAILURES):
            size = trials.axes.batch_size(min(3, most))
            run_together(trials, silent, size, compare=True, cause=_WITH_EXTREMES)
    return verify_rows(trials, [first, *undefined, *silent, *others], most, compare=True)
