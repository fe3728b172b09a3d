"""Tests that rows do not affect each other, by running them alone and together."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from asyncnnfw._errors import Crash, CrashOnExample, Error, ModelError, Overrun, UnsupportedError
from asyncnnfw._tensors import made_up
from asyncnnfw._tensors.dtypes import is_float
from asyncnnfw._trials.runner import RUN_FAILURES, Request, Sample, TrialRunner, Unsafe, Untestable
from asyncnnfw._trials.samples import ASK_FOR_EXAMPLES, Samples

_BRIEF = 0.04  # Seconds.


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

    With `briefly`, a slow model gets two rows in each. A missing operator is a ModelError.
    """
    failure: Exception | None = None

    def accepted(rows: Sequence[Request]) -> list[Sample]:
        nonlocal failure
        samples: list[Sample] = []
        for row in rows:
            if briefly and len(samples) >= 2 and len(samples) * trials.runner.seconds > _BRIEF:
                break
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
        if usable := [samples for samples in map(accepted, groups) if len(samples) > 1]:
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
    trials: TrialRunner, samples: Sequence[Sample], size: int, compare: bool
) -> Request:
    members = [samples[i % len(samples)] for i in range(size)]
    batch = trials.merge([sample.inputs for sample in members])
    results = trials.results(batch)
    if compare:
        trials.compare(members, results, "sharing a batch")
    return batch.inputs


def verify_rows(trials: TrialRunner, samples: Sequence[Sample], most: int, compare: bool) -> int:
    """Raises Unsafe unless every sample keeps its result in batches of up to `most` rows.

    Returns the size of the batches that it ran.
    """
    size = trials.axes.batch_size(min(len(samples), most))
    try:
        for first in range(0, len(samples), size):
            run_together(trials, [*samples[first:], *samples[:first]], size, compare)
    except RUN_FAILURES as error:
        raise Unsafe(f"the engine cannot run a batch of {size} rows: {error}") from None
    return size


def verify_among_nan(trials: TrialRunner, sample: Sample, size: int) -> None:
    """An engine may weigh another row by zero, which only NaN shows. Raises Unsafe if it does."""
    pairs = zip(sample.inputs, trials.axes.inputs, strict=True)
    spoilt = [
        np.full_like(x, np.nan) if axis is not None and is_float(x.dtype) else x
        for x, axis in pairs
    ]
    if all(a is b for a, b in zip(spoilt, sample.inputs, strict=True)):
        return
    for place in range(size) if size < 3 else [1]:
        with suppress(*RUN_FAILURES):  # Such a request fails alone, and harms nobody.
            rows = [sample.inputs if i == place else spoilt for i in range(size)]
            result = trials.results(trials.merge(rows))[place]
            trials.compare([sample], [result], "sharing a batch with rows of NaN")
