"""Runs batches of growing size, and estimates from them what a row costs.

A pool starts from these estimates, and learns its limit on batches while it serves.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from asyncnnfw._tensors.dtypes import is_float
from asyncnnfw._trials.rows import run_together
from asyncnnfw._trials.runner import RUN_FAILURES, Request, Sample, TrialRunner, Unsafe

LONGEST_BATCH = 0.1  # Seconds that a batch's rows may take, beyond what any run costs.
LARGEST_BATCH = 64 << 20  # Bytes.

_SCHEDULING = 50e-6  # What a batch costs outside the engine, mostly in waking the loop.
_CACHE_BYTE = 6e-10  # Seconds. A cache is read or copied about six times in a step.
_SLOW, _LEAST_GAIN = 0.015, 0.9
_BRIEF = 0.03  # Seconds to spend on sizes that need not be verified.


@dataclass
class Costs:
    row_elements: int
    seconds: dict[int, float] = field(default_factory=dict)
    """The time of a batch, by its rows."""
    batches: dict[int, Request] = field(default_factory=dict)
    most_rows: int = 1
    """The largest batch that may be run."""
    failed_at: int | None = None
    """A size that the engine could not run."""

    def row_seconds(self) -> float:
        lone, most = self.seconds[1], max(self.seconds)
        each = (self.seconds[most] - lone) / (most - 1) if most > 1 else lone
        # A run that was disturbed must not make batches look free, or dearer than lone runs.
        return max(min(each, lone), lone / 1000, 1e-9)

    def start_seconds(self) -> float:
        return max(self.seconds[1] - self.row_seconds(), 0) + _SCHEDULING

    def free_elements(self) -> int:
        """How many input elements cost a third as much as starting one more run."""
        return int(self.start_seconds() / self.row_seconds() * self.row_elements / 3)

    def budget(self) -> float:
        """Limits the seconds of work in a batch. Beyond that callers wait, and little is gained."""
        return max(LONGEST_BATCH, round(8 * self.start_seconds(), 1))


def measure_costs(
    trials: TrialRunner,
    samples: Sequence[Sample],
    sizes: Sequence[int],
    timed: dict[int, float],
    *,
    compare: bool,
    allow_untried: bool,
) -> Costs:
    """Runs the sizes in turn, until one fails or takes too long. `timed` has earlier runs' times.

    With `allow_untried` it spends little time, and the sizes that it leaves out may still be used.
    """
    row = samples[0].inputs
    own = [row[i] for i in trials.axes.with_rows]
    costs = Costs(sum(array.size for array in own), dict(timed), {1: row})
    row_bytes, end = sum(array.nbytes for array in own), time.monotonic() + _BRIEF
    for size in sizes:
        expected = costs.start_seconds() + size * costs.row_seconds()
        if not allow_untried or time.monotonic() + 2 * expected < end:
            try:
                batch = run_together(trials, samples, size, compare) if size > 1 else row
                trials.run(batch)  # The first run of a size is slower than the rest.
            except RUN_FAILURES:
                costs.failed_at = size
                break
            costs.batches[size] = batch
            costs.seconds[size] = min(trials.seconds, costs.seconds.get(size, 1e9))
        costs.most_rows = size
        too_long = not allow_untried and costs.seconds[size] - costs.seconds[1] > LONGEST_BATCH / 2
        if size > 1 and (too_long or size * row_bytes > LARGEST_BATCH / 2):
            break
    return costs


def require_a_gain(
    trials: TrialRunner, samples: Sequence[Sample], size: int, timed: dict[int, float]
) -> None:
    """Raises Unsafe if a slow model's batch takes as long as its rows do alone, twice running."""
    alone = _LEAST_GAIN * size * timed[1]
    if timed[1] > _SLOW and timed[size] > alone:
        run_together(trials, samples, size, compare=False)
        if trials.seconds > alone:
            raise Unsafe(
                f"a batch of {size} rows is no quicker than {size} runs, so it was not tried "
                "further; BatchPolicy(verify='test', max_size=...) tries it regardless"
            )


def element_seconds(trials: TrialRunner, sample: Sample, row_seconds: float) -> list[float]:
    """Estimates the cost of each input's elements, so that the pool can price longer rows.

    The measured time of a row is put down to its inputs in proportion to their sizes. But a cache
    of earlier steps is only copied and read, so it gets no more than that takes.
    """
    own, caches = trials.axes.with_rows, _caches(trials, sample)
    work = sum(sample.inputs[i].size for i in own if i not in caches)
    return [
        _CACHE_BYTE * array.itemsize if i in caches else row_seconds / max(work, 1) * (i in own)
        for i, array in enumerate(sample.inputs)
    ]


def _caches(trials: TrialRunner, sample: Sample) -> set[int]:
    """Finds the inputs that hold earlier steps, and the masks that cover them."""
    varying = {i: sample.inputs[i] for i, lengths in enumerate(trials.axes.lengths) if lengths}
    masks = {i for i in varying if "mask" in trials.layout.inputs[i].name.lower()}
    has_tokens = any(
        a.dtype.kind in "iu" and a.ndim == 2 for i, a in varying.items() if i not in masks
    )

    def comes_back_longer(i: int) -> bool:
        shape = varying[i].shape
        return any(
            output.ndim == len(shape)
            and [k for k, n in enumerate(shape) if output.shape[k] != n]
            in ([k] for k in trials.axes.lengths[i])
            and output.size > varying[i].size
            for output in sample.outputs
        )

    floats = [i for i, array in varying.items() if is_float(array.dtype) and array.ndim > 2]
    caches = {i for i in floats if has_tokens or comes_back_longer(i)}
    # A lone input that comes back longer is being stretched, which is work.
    return caches | masks if caches and varying.keys() - caches - masks else set()
