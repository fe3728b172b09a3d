"""Turns the user's policy and the trials into each device's policy."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from asyncnnfw._errors import Crash, Error, ModelError, UnsupportedError
from asyncnnfw._opening.axes import Axes
from asyncnnfw._opening.costs import Costs, measure_costs
from asyncnnfw._opening.padding import verify_padding
from asyncnnfw._opening.samples import Samples
from asyncnnfw._opening.trials import RUN_FAILURES, Request, TrialRunner, Unsafe, Untestable
from asyncnnfw._opening.verify import require_distinct, run_alone, verify_rows
from asyncnnfw._options import Batching, BatchPolicy
from asyncnnfw._runtime.layout import BatchLayout, DevicePolicy, Padding
from asyncnnfw._tensors import made_up
from asyncnnfw._tensors.dtypes import Array

# By how much it costs the engine to see a new shape: each batch size over the one before it, and
# the largest that is tried by default.
_LADDERS = {"cheap": (2, 64), "cached": (2, 64), "costly": (4, 256)}
_MOST_SIZES = 7  # An engine keeps plans for 8 shapes.
_UNMEASURED_SIZE = 32
_SMALL_BATCH = 1 << 16  # Elements.


@dataclass(frozen=True)
class Decision:
    """What the trials decided for one device."""

    policy: DevicePolicy
    padding: Padding = field(default_factory=Padding)
    reason: str | None = None
    warm_up: Sequence[Request] = ()
    """Requests that ran well, for the other workers to see before they serve."""

    @property
    def batching(self) -> Batching:
        return Batching(self.policy.merge, self.policy.max_rows or 1, self.reason)


def shared_layout(layout: BatchLayout, decisions: Sequence[Decision], axes: Axes) -> BatchLayout:
    """The layout of a pool whose devices may have decided differently."""
    merges = [decision.policy.merge for decision in decisions]
    splittable = axes.row_by_row or all(merges)
    padding = next((d.padding for d in decisions if d.policy.pad), Padding())
    has_rows = splittable or any(merges)
    return replace(layout, has_rows=has_rows, splittable=splittable, padding=padding)


def decide(
    trials: TrialRunner,
    samples: Samples,
    asked: BatchPolicy | None,
    pad: Mapping[int, Array],
    reshaping: str,
    checks_late: bool,
) -> Decision:
    """Raises ModelError if a trial shows that the engine cannot run the model at all."""
    warm_up = _first_run(trials, samples) if checks_late else []
    if asked is None:
        reason = "it was switched off with batching=False"
    elif asked.max_size == 1 and (trials.axes.rows or 1) == 1:
        reason = "max_size is 1"
    elif trials.axes.obstacle:
        reason = trials.axes.obstacle
    elif trials.axes.coupling and asked.verify:
        reason = trials.axes.coupling
    else:
        try:
            return _batched(trials, samples, asked, pad, reshaping)
        except Unsafe as unsafe:
            reason = str(unsafe)
    rows = 1 if trials.axes.row_by_row else None
    unbatched = DevicePolicy(max_rows=rows, seconds=trials.runner.seconds)
    return Decision(unbatched, reason=reason, warm_up=warm_up)


def _first_run(trials: TrialRunner, samples: Samples) -> list[Request]:
    """Some engines find a missing operator, or crash, only when they first run."""
    request = samples.whole_request()
    try:
        if request is not None:
            trials.run(request)
            return [request]
        if trials.preflight and not made_up.too_large(samples.inputs):
            with contextlib.suppress(Error):  # These values may be at fault.
                trials.preflight.run(samples.ones())
    except Crash as crash:
        if not crash.timed_out:
            raise ModelError(str(crash)) from None
    except (ModelError, UnsupportedError):
        raise
    except RUN_FAILURES:
        pass
    return []


def _batched(
    trials: TrialRunner,
    samples: Samples,
    asked: BatchPolicy,
    pad: Mapping[int, Array],
    reshaping: str,
) -> Decision:
    fixed = trials.axes.rows if trials.axes.rows != 1 else None
    step, largest = _LADDERS[reshaping]
    limit = int(asked.max_size or (largest if asked.verify else _UNMEASURED_SIZE))

    def policy_for(rows: int) -> DevicePolicy:
        ladder = () if reshaping == "cheap" else _ladder(rows, step)
        return DevicePolicy(
            True, rows, [fixed] if fixed else ladder, max_delay=float(asked.max_delay)
        )

    policy = policy_for(min(asked.max_size or fixed, fixed) if fixed else limit)
    try:
        groups = [run_alone(trials, rows) for rows in samples.groups()]
        if asked.verify:
            require_distinct(groups)
    except Untestable as untestable:
        # verify=False vouches for the values alone. With no trial to show that every output has
        # the batch axis, the declared shapes must show it.
        pairs = zip(trials.outputs, trials.axes.outputs, strict=True)
        carried = all(at is not None and info.shape[at] == fixed for info, at in pairs)
        if asked.verify or trials.axes.rows == 1 or not carried:
            raise
        return Decision(policy, reason=f"padding is off: {untestable}" if pad else None)
    for group in groups:
        verify_rows(trials, group, limit, asked.verify)

    if fixed:
        warm_up: list[Request] = [trials.merge([groups[0][0].inputs]).inputs]
        policy = replace(policy, seconds=trials.runner.seconds)
    else:
        sizes = _ladder(limit, step)
        costs = measure_costs(trials, groups[0], sizes, asked.verify, asked.max_size is not None)
        if len(costs.seconds) < 2:
            raise Unsafe(f"the engine cannot run a batch of {costs.failed_at} rows")
        varies = any(trials.axes.lengths)
        by_cost = not (asked.max_size or varies)
        rows = costs.best_size() if by_cost else max(costs.seconds) if costs.failed_at else limit
        policy = replace(
            policy_for(rows),
            max_elements=_budget(costs, limit) if varies and (pad or not asked.max_size) else None,
            free_elements=costs.free_elements(),
            seconds=costs.seconds[1],
        )
        warm_up = [
            batch
            for size, batch in costs.batches.items()
            if size == 1 or (size <= rows and reshaping != "cheap")
        ]
    if not pad:
        return Decision(policy, warm_up=warm_up)
    try:
        padding = verify_padding(trials, samples, groups, pad, asked.verify)
    except Unsafe as unsafe:
        reason = f"padding is off, so only equal shapes batch: {unsafe}"
        return Decision(policy, reason=reason, warm_up=warm_up)
    return Decision(replace(policy, pad=True), padding, warm_up=warm_up)


def _ladder(limit: int, step: int) -> list[int]:
    """Sizes from 1 to `limit`, few enough for an engine to keep a plan for each."""
    while step ** (_MOST_SIZES - 1) < limit:
        step *= 2
    return [*(step**k for k in range(_MOST_SIZES) if step**k < limit), limit]


def _budget(costs: Costs, limit: int) -> int:
    """The elements in a batch beyond which it gains no more, for rows of any length."""
    best = costs.best_size()
    budget = min(2 * best, max(costs.seconds)) * costs.row_elements  # Batches are seldom full.
    # A model that is still this quick has not shown where its gain ends.
    quick = best == limit or costs.seconds[best] < 200e-6
    return max(budget, _SMALL_BATCH) if quick else budget


def warm(trials: TrialRunner, decision: Decision) -> None:
    with contextlib.suppress(*RUN_FAILURES):
        for request in decision.warm_up:
            trials.run(request, tried=True)
