"""Turns the user's policy and the trials into each device's Plan, and the pool's Layout."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from asyncnnfw import _made_up
from asyncnnfw._batching.axes import Axes, Axis
from asyncnnfw._batching.costs import Costs, measure_costs
from asyncnnfw._batching.padding import Padding, verify_padding
from asyncnnfw._batching.samples import Samples
from asyncnnfw._batching.trials import RUN_FAILURES, Request, Trials, Unsafe, Untestable
from asyncnnfw._batching.verify import require_distinct, run_alone, verify_rows
from asyncnnfw._dtypes import Array
from asyncnnfw._errors import ModelError, UnsupportedError
from asyncnnfw._options import Batching, BatchPolicy
from asyncnnfw._preflight import Crash

# By how much it costs the engine to see a new shape: each batch size over the one before it, and
# the largest that is tried by default.
_LADDERS = {"cheap": (2, 64), "cached": (2, 64), "costly": (4, 256)}
_MOST_SIZES = 7  # An engine keeps plans for 8 shapes.
_UNMEASURED_SIZE = 32
_SMALL_BATCH = 1 << 16  # Elements.


@dataclass(frozen=True)
class Plan:
    """How one device batches. See Policy in csrc/scheduler/policy.h; None is no limit."""

    merge: bool = False
    max_rows: int | None = None
    sizes: Sequence[int] = ()
    max_elements: int | None = None
    free_elements: int = 0
    max_delay: float = 0
    padding: Padding = field(default_factory=Padding)
    reason: str | None = None
    seconds: float = 0
    """What a lone request took, if it was timed."""
    warm_up: Sequence[Request] = ()
    """Requests that ran well, for the other workers to see before they serve."""

    @property
    def pad(self) -> bool:
        return bool(self.padding.values)

    @property
    def batching(self) -> Batching:
        return Batching(self.merge, self.max_rows or 1, self.reason)


@dataclass(frozen=True)
class Layout:
    """See csrc/scheduler/layout.h."""

    input_axes: Sequence[Axis]
    output_axes: Sequence[Axis]
    same_rows: Mapping[int, int]
    has_rows: bool
    """Whether the pool looks at those axes at all."""
    splittable: bool
    padding: Padding

    @classmethod
    def shared_by(cls, plans: Sequence[Plan], axes: Axes) -> Self:
        splittable = axes.row_by_row or all(plan.merge for plan in plans)
        has_rows = splittable or any(plan.merge for plan in plans)
        padding = next((plan.padding for plan in plans if plan.pad), Padding())
        return cls(axes.inputs, axes.outputs, axes.same_rows, has_rows, splittable, padding)


def make_plan(
    trials: Trials,
    samples: Samples,
    policy: BatchPolicy | None,
    pad: Mapping[int, Array],
    reshaping: str,
    checks_late: bool,
) -> Plan:
    """Raises ModelError if a trial shows that the engine cannot run the model at all."""
    warm_up = _first_run(trials, samples) if checks_late else []
    if policy is None:
        reason = "it was switched off with batching=False"
    elif policy.max_size == 1 and (trials.axes.rows or 1) == 1:
        reason = "max_size is 1"
    elif trials.axes.obstacle:
        reason = trials.axes.obstacle
    elif trials.axes.coupling and policy.verify:
        reason = trials.axes.coupling
    else:
        try:
            return _batched(trials, samples, policy, pad, reshaping)
        except Unsafe as unsafe:
            reason = str(unsafe)
    rows = 1 if trials.axes.row_by_row else None
    seconds = trials.runner.seconds
    return Plan(max_rows=rows, reason=reason, seconds=seconds, warm_up=warm_up)


def _first_run(trials: Trials, samples: Samples) -> list[Request]:
    """Some engines find a missing operator, or crash, only when they first run."""
    request = samples.whole_request()
    try:
        if request is not None:
            trials.run(request)
            return [request]
        if trials.preflight and not _made_up.too_large(samples.inputs):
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
    trials: Trials, samples: Samples, policy: BatchPolicy, pad: Mapping[int, Array], reshaping: str
) -> Plan:
    fixed = trials.axes.rows if trials.axes.rows != 1 else None
    step, largest = _LADDERS[reshaping]
    limit = int(policy.max_size or (largest if policy.verify else _UNMEASURED_SIZE))

    def plan_for(rows: int) -> Plan:
        ladder = () if reshaping == "cheap" else _ladder(rows, step)
        return Plan(True, rows, [fixed] if fixed else ladder, max_delay=float(policy.max_delay))

    plan = plan_for(min(policy.max_size or fixed, fixed) if fixed else limit)
    try:
        groups = [run_alone(trials, rows) for rows in samples.groups()]
        if policy.verify:
            require_distinct(groups)
    except Untestable as untestable:
        # Trust covers values only: with no trial, the declared shapes must carry the batch.
        pairs = zip(trials.outputs, trials.axes.outputs, strict=True)
        carried = all(at is not None and info.shape[at] == fixed for info, at in pairs)
        if policy.verify or trials.axes.rows == 1 or not carried:
            raise
        return replace(plan, reason=f"padding is off: {untestable}" if pad else None)
    for group in groups:
        verify_rows(trials, group, limit, policy.verify)

    if fixed:
        warm_up = [trials.merge([groups[0][0].inputs])]
        plan = replace(plan, seconds=trials.runner.seconds, warm_up=warm_up)
    else:
        sizes = _ladder(limit, step)
        costs = measure_costs(trials, groups[0], sizes, policy.verify, policy.max_size is not None)
        if len(costs.seconds) < 2:
            raise Unsafe(f"the engine cannot run a batch of {costs.failed_at} rows")
        varies = any(trials.axes.lengths)
        by_cost = not (policy.max_size or varies)
        rows = costs.best_size() if by_cost else max(costs.seconds) if costs.failed_at else limit
        plan = replace(
            plan_for(rows),
            max_elements=_budget(costs, limit) if varies and (pad or not policy.max_size) else None,
            free_elements=costs.free_elements(),
            seconds=costs.seconds[1],
            warm_up=[
                batch
                for size, batch in costs.batches.items()
                if size == 1 or (size <= rows and reshaping != "cheap")
            ],
        )
    if pad:
        try:
            return replace(
                plan, padding=verify_padding(trials, samples, groups, pad, policy.verify)
            )
        except Unsafe as unsafe:
            return replace(plan, reason=f"padding is off, so only equal shapes batch: {unsafe}")
    return plan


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


def warm(trials: Trials, plan: Plan) -> None:
    with contextlib.suppress(*RUN_FAILURES):
        for request in plan.warm_up:
            trials.run(request, tried=True)
