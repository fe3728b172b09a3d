"""Decides how a device batches, from what the user asked for, the graph and the trials."""

from collections.abc import Sequence
from dataclasses import replace

from asyncnnfw._opening.description import Description
from asyncnnfw._opening.padding import UNPADDED
from asyncnnfw._opening.plan import DevicePlan
from asyncnnfw._options import BatchPolicy, Evidence
from asyncnnfw._runtime.layout import DevicePolicy
from asyncnnfw._trials.costs import LONGEST_BATCH, element_seconds, measure_costs, require_a_gain
from asyncnnfw._trials.hostile import try_hostile_neighbours
from asyncnnfw._trials.padding import verify_padding
from asyncnnfw._trials.rows import run_alone, verify_extremes, verify_rows
from asyncnnfw._trials.runner import Sample, TrialRunner, Unsafe, Untestable

# By how much it costs the engine to see a new shape: each batch size over the one before it, and
# the largest that is used by default.
_LADDERS = {"cheap": (2, 64), "cached": (2, 64), "costly": (4, 256)}
_MOST_SIZES = 7  # An engine keeps plans for 8 shapes.
_UNMEASURED_SIZE = 32
_WORTH_WARMING = 2e-3  # Seconds for a run.
TURN_ON = "to batch it if a trial passes, open with batching=BatchPolicy(verify='test')"


def refusal(model: Description, unguarded: str | None) -> str | None:
    """Says why batching is off, if that is known without a trial."""
    asked, analysis = model.asked, model.analysis
    if asked is None:
        return "it was switched off with batching=False"
    if asked.max_size == 1 and (model.axes.rows or 1) == 1:
        return "max_size is 1"
    if analysis.fault and asked.verify:
        return f"{analysis.fault.text}; to batch, {analysis.fault.advice}"
    if unguarded and asked.verify:
        return unguarded
    if analysis.doubt and asked.verify not in ("test", False) and not model.axes.obstacle:
        return f"nothing is proved, because {analysis.doubt}; {TURN_ON}"
    return model.axes.obstacle


def try_batching(
    trials: TrialRunner, model: Description, reshaping: str, reason: str | None
) -> DevicePlan:
    """Batches, unless there is a `reason` not to or the trials find one.

    Raises ModelError if a trial shows that the engine cannot run the model at all.
    """
    if reason is None:
        assert model.asked is not None
        try:
            return _batched(trials, model, model.asked, reshaping)
        except Unsafe as unsafe:
            doubt = model.analysis.doubt
            reason = f"{doubt}, and {unsafe}" if doubt else str(unsafe)
    return unbatched(model, reason)


def unbatched(model: Description, reason: str) -> DevicePlan:
    return DevicePlan(DevicePolicy(max_rows=1 if model.axes.row_by_row else None), reason=reason)


def _batched(
    trials: TrialRunner, model: Description, asked: BatchPolicy, reshaping: str
) -> DevicePlan:
    fixed = trials.axes.rows if trials.axes.rows != 1 else None
    limit = int(asked.max_size or (_LADDERS[reshaping][1] if asked.verify else _UNMEASURED_SIZE))
    limit, verified = min(limit, model.most_rows), bool(asked.verify)
    evidence: Evidence = (
        "trusted" if not verified else "proved" if model.analysis.proves else "tested"
    )
    policy = _policy(
        min(asked.max_size or fixed, fixed) if fixed else limit, fixed, asked, reshaping
    )
    try:
        groups = run_alone(trials, model.samples, briefly=evidence == "proved")
    except Untestable as untestable:
        # verify=False vouches for the values alone. With no trial to show that every output has
        # the batch axis, the declared shapes must show it.
        pairs = zip(trials.outputs, trials.axes.outputs, strict=True)
        carried = all(at is not None and info.shape[at : at + 1] == (fixed,) for info, at in pairs)
        if verified or trials.axes.rows == 1 or not carried:
            raise
        reason = f"padding is off: {untestable}" if model.padding.values else None
        return DevicePlan(policy, evidence, reason=reason)
    # What these runs took is the first that is known of the costs.
    timed = {1: min(sample.seconds for sample in groups[0])}
    for group in reversed(groups):
        if group is groups[0] and evidence == "proved":
            size = verify_extremes(trials, group, limit)
        else:
            size = verify_rows(trials, group, limit, verified)
    timed[size] = trials.seconds
    if evidence == "tested":
        if not (fixed or asked.max_size or asked.max_delay):
            require_a_gain(trials, groups[0], size, timed)
        try_hostile_neighbours(trials, model.samples.inputs, groups, limit)

    if fixed:
        warm_up = [trials.merge([groups[0][0].inputs]).inputs]
        plan = DevicePlan(replace(policy, seconds=trials.seconds), warm_up=warm_up)
    else:
        # An accelerator has kernels of its own for each size, and any of them may be wrong.
        allow_untried = evidence != "tested" and reshaping != "costly"
        plan = _with_limits(trials, groups[0], asked, limit, reshaping, timed, allow_untried)
    plan = replace(plan, evidence=evidence)
    if not model.padding.values:
        return replace(plan, reason=model.why_unpadded)
    try:
        padding = verify_padding(trials, model.samples, groups, model.padding)
    except Unsafe as unsafe:
        return replace(plan, reason=f"{UNPADDED}: {unsafe}")
    return replace(plan, policy=replace(plan.policy, pad=True), padding=padding)


def _with_limits(
    trials: TrialRunner,
    samples: Sequence[Sample],
    asked: BatchPolicy,
    limit: int,
    reshaping: str,
    timed: dict[int, float],
    allow_untried: bool,
) -> DevicePlan:
    sizes = ladder(limit, _LADDERS[reshaping][0], _MOST_SIZES)
    costs = measure_costs(
        trials, samples, sizes, timed, compare=bool(asked.verify), allow_untried=allow_untried
    )
    if costs.most_rows == 1:
        raise Unsafe(f"the engine cannot run a batch of {costs.failed_at} rows")
    rows = limit if asked.max_size and not costs.failed_at else costs.most_rows
    policy = _policy(rows, None, asked, reshaping)
    policy = replace(policy, free_elements=costs.free_elements(), seconds=costs.seconds[1])
    if not asked.max_size and any(trials.axes.lengths):
        weights = element_seconds(trials, samples[0], costs.row_seconds())
        policy = replace(policy, first_limit=rows, max_seconds=costs.budget())
        policy = replace(policy, element_seconds=weights)
    elif not asked.max_size:
        affordable = (size for size in sizes if size * costs.row_seconds() <= LONGEST_BATCH)
        policy = replace(policy, first_limit=max([2, *affordable]))
    if reshaping != "cheap":
        return DevicePlan(policy, warm_up=list(costs.batches.values()))
    # A first run is a little slower than the rest, which shows only on a quick model.
    return DevicePlan(policy, warm_up=[costs.batches[1]] * (policy.seconds < _WORTH_WARMING))


def _policy(rows: int, fixed: int | None, asked: BatchPolicy, reshaping: str) -> DevicePolicy:
    sizes = () if reshaping == "cheap" else ladder(rows, _LADDERS[reshaping][0], _MOST_SIZES)
    return DevicePolicy(True, rows, [fixed] if fixed else sizes, max_delay=float(asked.max_delay))


def ladder(limit: int, step: int, most: int) -> list[int]:
    """Returns up to `most` sizes from 1 to `limit`, for an engine that keeps a plan for each."""
    while step ** (most - 1) < limit:
        step *= 2
    return [*(step**k for k in range(most) if step**k < limit), limit]
