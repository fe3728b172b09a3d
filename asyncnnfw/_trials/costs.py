"""Times batches of growing size, to learn how large a batch still pays."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from asyncnnfw._tensors.dtypes import is_float
from asyncnnfw._trials.rows import run_together
from asyncnnfw._trials.runner import RUN_FAILURES, Request, Sample, TrialRunner

_SCHEDULING = 50e-6  # What a batch costs outside the engine, mostly in waking the loop.
_WORTH_IT = 1.03  # A larger batch must be this much cheaper for each row.
_LONGEST_BATCH = 0.1  # Seconds that a batch's rows may take, beyond what any run costs.
_COPIES = 6  # How often a cache is read or copied in a step, by the pool and by the engine.
_LARGEST_BATCH = 64 << 20  # Bytes.
_TIMING = 0.003  # Seconds to spend on repeats at each size.
_BRIEF = 0.1  # Seconds to spend on all the sizes, where the rest can be estimated.


@dataclass
class Costs:
    row_elements: int
    seconds: dict[int, float] = field(default_factory=dict)
    """By rows in the batch."""
    batches: dict[int, Request] = field(default_factory=dict)
    failed_at: int | None = None
    """A size that the engine could not run."""
    estimated: bool = False
    """Whether the larger sizes were never run."""

    def per_row(self, size: int) -> float:
        return (self.seconds[size] + _SCHEDULING) / size

    def best_size(self) -> int:
        """The smallest batch that is about as cheap for each row as any.

        A pair costs little latency, so it is kept unless it is plainly slower than two lone runs.
        """
        sizes = [size for size in self.seconds if size > 1]
        least = min(map(self.per_row, sizes), default=math.inf)
        if least > 1.15 * self.per_row(1) and not self.estimated:
            return 1
        return min(size for size in sizes if self.per_row(size) <= least * _WORTH_IT)

    def row_seconds(self) -> float:
        """What one more row adds to a batch."""
        size = max(self.best_size(), sorted(self.seconds)[1])
        return max((self.seconds[size] - self.seconds[1]) / (size - 1), 1e-9)

    def start_seconds(self) -> float:
        """What a run costs however few rows it has."""
        return max(self.seconds[1] - self.row_seconds(), 0) + _SCHEDULING

    def free_elements(self) -> int:
        """How many input elements cost a third as much as starting one more run."""
        return int(self.start_seconds() / self.row_seconds() * self.row_elements / 3)

    def budget(self) -> float:
        """The seconds of work in a batch. Beyond that its callers wait, and little is gained."""
        return max(_LONGEST_BATCH, round(8 * self.start_seconds(), 1))


def element_seconds(trials: TrialRunner, sample: Sample, row_seconds: float) -> list[float]:
    """What an element of each input costs, so that the pool can tell the cost of longer rows.

    The measured time of a row is put down to its inputs in proportion to their sizes. But a cache
    of earlier steps is only copied and read, so it gets no more than that takes.
    """
    own = [i for i, axis in enumerate(trials.axes.inputs) if axis is not None]
    caches = _caches(trials, sample)
    work = sum(sample.inputs[i].size for i in own if i not in caches)
    copy_seconds = _COPIES * _byte_seconds() if caches else 0
    return [
        copy_seconds * array.itemsize if i in caches else row_seconds / max(work, 1) * (i in own)
        for i, array in enumerate(sample.inputs)
    ]


def _caches(trials: TrialRunner, sample: Sample) -> set[int]:
    """The inputs that hold earlier steps, with the masks that cover them."""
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


def _byte_seconds() -> float:
    source, times = np.ones(1 << 20, np.uint8), []
    for _ in range(3):
        start = time.perf_counter()
        source.copy()
        times.append(time.perf_counter() - start)
    return min(times) / source.size


def measure_costs(
    trials: TrialRunner,
    samples: Sequence[Sample],
    sizes: Sequence[int],
    compare: bool,
    all_sizes: bool,
    timed: Mapping[int, float] | None = None,
) -> Costs:
    """Verifies each size as it goes. Unless `all_sizes`, stops once larger ones gain no more.

    Given what has been `timed` already, it is brief, and estimates the sizes that it leaves out.
    """
    row = samples[0].inputs
    own = [array for array, axis in zip(row, trials.axes.inputs, strict=True) if axis is not None]
    costs = Costs(sum(array.size for array in own), batches={1: row})
    end = time.monotonic() + _BRIEF
    for size in sizes:
        known = {**(timed or {}), **costs.seconds}
        # A size takes three runs.
        costs.estimated |= bool(timed) and time.monotonic() + 3 * _estimate(known, size) > end
        if costs.estimated:
            costs.seconds[size] = _estimate(known, size)
        else:
            try:
                batch = run_together(trials, samples, size, compare) if size > 1 else row
                costs.seconds[size] = _time(trials, batch)
            except RUN_FAILURES:
                costs.failed_at = size
                break
            costs.batches[size] = batch
        if size == 1:
            continue
        too_long = costs.seconds[size] - costs.seconds[1] > _LONGEST_BATCH / 2
        if too_long or size * sum(array.nbytes for array in own) > _LARGEST_BATCH / 2:
            break
        if not all_sizes and size >= 4 * costs.best_size():
            break
    # Noise from other processes can last through all of one size's runs, so each is timed again.
    if not costs.estimated and 0 < sum(costs.seconds.values()) < 2 * _LONGEST_BATCH:
        for size, batch in costs.batches.items():
            costs.seconds[size] = min(costs.seconds[size], _time(trials, batch, least=1))
    return costs


def _estimate(known: Mapping[int, float], size: int) -> float:
    """On the line through the times of one row and of the most that are known."""
    if size in known or (most := max(known)) == 1:
        return known.get(size, size * known[1])
    # A run that was disturbed must not make batches look free, or dearer than lone runs.
    each = min(max((known[most] - known[1]) / (most - 1), known[1] / 50), known[1])
    return known[1] + each * (size - 1)


def _time(trials: TrialRunner, batch: Request, least: int = 2) -> float:
    """The least of a few runs, since noise only ever adds."""
    times: list[float] = []
    while len(times) < 20 and sum(times) < (_TIMING if len(times) >= least else _LONGEST_BATCH):
        trials.run(batch, tried=True)
        times.append(trials.runner.seconds)
    return min(times)
