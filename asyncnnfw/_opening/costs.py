"""Times batches of growing size, to learn how large a batch still pays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from asyncnnfw._opening.trials import RUN_FAILURES, Request, Sample, TrialRunner
from asyncnnfw._opening.verify import run_together

_SCHEDULING = 50e-6  # What a batch costs outside the engine, mostly in waking the loop.
_WORTH_IT = 1.03  # A larger batch must be this much cheaper for each row.
_LONGEST_BATCH = 0.1  # Seconds.
_LARGEST_BATCH = 64 << 20  # Bytes.
_TIMING = 0.003  # Seconds to spend on repeats at each size.


@dataclass
class Costs:
    row_elements: int
    seconds: dict[int, float] = field(default_factory=dict)
    """By rows in the batch."""
    batches: dict[int, Request] = field(default_factory=dict)
    failed_at: int | None = None
    """A size that the engine could not run."""

    def per_row(self, size: int) -> float:
        return (self.seconds[size] + _SCHEDULING) / size

    def best_size(self) -> int:
        """The smallest batch that is about as cheap for each row as any.

        A pair costs little latency, so it is kept unless it is plainly slower than two lone runs.
        """
        sizes = [size for size in self.seconds if size > 1]
        least = min(map(self.per_row, sizes), default=math.inf)
        if least > 1.15 * self.per_row(1):
            return 1
        return min(size for size in sizes if self.per_row(size) <= least * _WORTH_IT)

    def free_elements(self) -> int:
        """How many input elements cost a third as much as starting one more run."""
        size = max(self.best_size(), sorted(self.seconds)[1])
        row = max((self.seconds[size] - self.seconds[1]) / (size - 1), 1e-9)
        start = max(self.seconds[1] - row, 0) + _SCHEDULING
        return int(start / row * self.row_elements / 3)


def measure_costs(
    trials: TrialRunner,
    samples: Sequence[Sample],
    sizes: Sequence[int],
    compare: bool,
    all_sizes: bool,
) -> Costs:
    """Verifies each size as it goes. Unless `all_sizes`, stops once larger ones gain no more."""
    row = samples[0].inputs
    pairs = zip(row, trials.axes.inputs, strict=True)
    costs = Costs(sum(array.size for array, axis in pairs if axis is not None))
    for size in sizes:
        try:
            batch = run_together(trials, samples, size, compare) if size > 1 else row
            seconds = _time(trials, batch)
        except RUN_FAILURES:
            costs.failed_at = size
            break
        costs.batches[size], costs.seconds[size] = batch, seconds
        if size == 1:
            continue
        if seconds > _LONGEST_BATCH / 2 or sum(a.nbytes for a in batch) > _LARGEST_BATCH / 2:
            break
        if not all_sizes and size >= 4 * costs.best_size():
            break
    # Noise from other processes can last through all of one size's runs, so each is timed again.
    if sum(costs.seconds.values()) < 2 * _LONGEST_BATCH:
        for size, batch in costs.batches.items():
            costs.seconds[size] = min(costs.seconds[size], _time(trials, batch, least=1))
    return costs


def _time(trials: TrialRunner, batch: Request, least: int = 2) -> float:
    """The least of a few runs, since noise only ever adds."""
    times: list[float] = []
    while len(times) < 20 and sum(times) < (_TIMING if len(times) >= least else _LONGEST_BATCH):
        trials.run(batch, tried=True)
        times.append(trials.runner.seconds)
    return min(times)
