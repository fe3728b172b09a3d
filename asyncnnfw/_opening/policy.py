"""Decides each device's policy, from what the user asked for, the graph and the trials."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from asyncnnfw._errors import Crash, Error, ModelError, UnsupportedError
from asyncnnfw._opening.description import Description
from asyncnnfw._options import Batching, BatchPolicy, Evidence
from asyncnnfw._runtime.layout import BatchLayout, DevicePolicy, Padding
from asyncnnfw._tensors import made_up
from asyncnnfw._trials.costs import element_seconds, measure_costs
from asyncnnfw._trials.hostile import try_hostile_neighbours
from asyncnnfw._trials.padding import verify_padding
from asyncnnfw._trials.rows import run_alone, verify_among_nan, verify_rows
from asyncnnfw._trials.runner import RUN_FAILURES, Request, Sample, TrialRunner, Unsafe, Untestable
from asyncnnfw._trials.samples import Samples

# By how much it costs the engine to see a new shape: each batch size over the one before it, and
# the largest that is tried by default.
_LADDERS = {"cheap": (2, 64), "cached": (2, 64), "costly": (4, 256)}
_MOST_SIZES = 7  # An engine keeps plans for 8 shapes.
_UNMEASURED_SIZE = 32
_LEAST_WITH_BUDGET = 16
_WORTH_WARMING = 2e-3  # Seconds for a run.


@dataclass(frozen=True)
class Decision:
    """What was decided for one device."""

    policy: DevicePolicy
    evidence: Evidence | None = None
    padding: Padding = field(default_factory=Padding)
    reason: str | None = None
    warm_up: Sequence[Request] = ()
    """Requests that ran well, for the other workers to see before they serve."""
    compiled_lengths: Sequence[int] = ()
    """Those of the policy's lengths that the device has compiled so far."""

    @property
    def batching(self) -> Batching:
        policy = self.policy
        rows = policy.max_rows or 1
        # Without evidence, `merge` serves only to pad rows and to run them one at a time.
        enabled = policy.merge and self.evidence is not None
        return Batching(enabled, rows, self.reason, self.evidence, policy.max_seconds)


def shared_layout(model: Description, decisions: Sequence[Decision]) -> BatchLayout:
    """The layout of a pool whose devices may have decided differently."""
    merges = [decision.policy.merge for decision in decisions]
    splittable = model.axes.row_by_row or all(merges)
    padding = next((d.padding for d in decisions if d.policy.pad), Padding())
    expected, fault = model.analysis.expected, model.analysis.fault
    if any(decision.evidence for decision in decisions) and not (fault and fault.in_shape):
        # Batching relies on every output's rows, whether or not the graph could show them.
        inputs, outputs = (
            [(i, axis) for i, axis in enumerate(axes) if axis is not None]
            for axes in (model.axes.inputs, model.axes.outputs)
        )
        rows, same_rows = dict.fromkeys(outputs, inputs[0]), [(at, inputs[0]) for at in inputs]
        expected = replace(expected, rows=rows, same_rows=same_rows)
    return replace(
        model.layout,
        has_rows=splittable or any(merges),
        splittable=splittable,
        padding=padding,
        expected=expected,
        nan_runs_alone=model.analysis.unsteady_on_nan,
    )


def refusal(model: Description) -> str | None:
    """Why batching is off, if that is known without a trial."""
    asked, analysis = model.asked, model.analysis
    if asked is None:
        return "it was switched off with batching=False"
    if asked.max_size == 1 and (model.axes.rows or 1) == 1:
        return "max_size is 1"
    if analysis.fault and asked.verify:
        return f"{analysis.fault.text}; to batch, {analysis.fault.advice}"
    if model.unguarded and asked.verify:
        return model.unguarded
    if analysis.doubt and asked.verify == "proof" and not model.axes.obstacle:
        return f"nothing is proved, because {analysis.doubt}; verify=True would test the model"
    return model.axes.obstacle


def decide(
    trials: TrialRunner, model: Description, reshaping: str, checks_late: bool, reason: str | None
) -> Decision:
    """Batches, unless there is a `reason` not to or the trials find one.

    Raises ModelError if a trial shows that the engine cannot run the model at all.
    """
    warm_up = _first_run(trials, model.samples) if checks_late else []
    if reason is None:
        assert model.asked is not None
        try:
            return _batched(trials, model, model.asked, reshaping)
        except Unsafe as unsafe:
            doubt = model.analysis.doubt
            reason = f"{doubt}, and {unsafe}" if doubt else str(unsafe)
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
        if trials.isolated and not made_up.too_large(samples.inputs):
            with contextlib.suppress(Error):  # These values may be at fault.
                trials.isolated.run(samples.ones())
    except Crash as crash:
        if not crash.timed_out:
            raise ModelError(str(crash)) from None
    except (ModelError, UnsupportedError):
        raise
    except RUN_FAILURES:
        pass
    return []


def _batched(
    trials: TrialRunner, model: Description, asked: BatchPolicy, reshaping: str
) -> Decision:
    fixed = trials.axes.rows if trials.axes.rows != 1 else None
    limit = int(asked.max_size or (_LADDERS[reshaping][1] if asked.verify else _UNMEASURED_SIZE))
    verified = bool(asked.verify)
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
        return Decision(
            policy, evidence, reason=f"padding is off: {untestable}" if model.pad else None
        )
    # What these runs took is the first that is known of the costs.
    timed = {1: min(sample.seconds for sample in groups[0])}
    for group in reversed(groups):
        size = verify_rows(trials, group, limit, verified)
    timed[size] = trials.runner.seconds
    if evidence == "tested":
        try_hostile_neighbours(trials, model.samples.inputs, groups, limit)
    elif evidence == "proved":
        verify_among_nan(trials, groups[0][0], size)

    if fixed:
        warm_up = [trials.merge([groups[0][0].inputs]).inputs]
        decision = Decision(replace(policy, seconds=trials.runner.seconds), warm_up=warm_up)
    else:
        briefly = evidence != "tested" and reshaping == "cheap"
        decision = _by_cost(trials, groups[0], asked, limit, reshaping, timed if briefly else None)
    decision = replace(decision, evidence=evidence)
    if not model.pad:
        return decision
    try:
        padding = verify_padding(trials, model.samples, groups, model.pad, model.mask, verified)
    except Unsafe as unsafe:
        return replace(decision, reason=f"padding is off, so only equal shapes batch: {unsafe}")
    return replace(decision, policy=replace(decision.policy, pad=True), padding=padding)


def _by_cost(
    trials: TrialRunner,
    samples: Sequence[Sample],
    asked: BatchPolicy,
    limit: int,
    reshaping: str,
    timed: Mapping[int, float] | None,
) -> Decision:
    ladder = _ladder(limit, _LADDERS[reshaping][0])
    costs = measure_costs(
        trials, samples, ladder, bool(asked.verify), asked.max_size is not None, timed
    )
    if len(costs.seconds) < 2:
        raise Unsafe(f"the engine cannot run a batch of {costs.failed_at} rows")
    rows, budget, weights = costs.best_size(), None, []
    if asked.max_size:
        rows = max(costs.seconds) if costs.failed_at else limit
    elif any(trials.axes.lengths) and rows > 1:
        # Batches of mixed lengths are seldom full, and rows may be shorter than those timed.
        rows, budget = min(2 * rows, max(costs.seconds)), costs.budget()
        if timed:  # Brief timings are noisy, and the budget already keeps batches from being slow.
            rows = max(rows, min(_LEAST_WITH_BUDGET, int(budget / costs.row_seconds())))
        weights = element_seconds(trials, samples[0], costs.row_seconds())
    policy = replace(
        _policy(rows, None, asked, reshaping),
        max_seconds=budget,
        element_seconds=weights,
        free_elements=costs.free_elements(),
        seconds=costs.seconds[1],
    )
    if reshaping != "cheap":
        sizes = [size for size in costs.batches if size <= rows]
    else:  # A first run is a little slower than the rest, which shows only on a quick model.
        sizes = [1] if policy.seconds < _WORTH_WARMING else []
    return Decision(policy, warm_up=[costs.batches[size] for size in sizes])


def _policy(rows: int, fixed: int | None, asked: BatchPolicy, reshaping: str) -> DevicePolicy:
    ladder = () if reshaping == "cheap" else _ladder(rows, _LADDERS[reshaping][0])
    return DevicePolicy(True, rows, [fixed] if fixed else ladder, max_delay=float(asked.max_delay))


def _ladder(limit: int, step: int) -> list[int]:
    """Sizes from 1 to `limit`, few enough for an engine to keep a plan for each."""
    while step ** (_MOST_SIZES - 1) < limit:
        step *= 2
    return [*(step**k for k in range(_MOST_SIZES) if step**k < limit), limit]


def warm(trials: TrialRunner, decision: Decision) -> None:
    with contextlib.suppress(*RUN_FAILURES):
        for request in decision.warm_up:
            trials.run(request, tried=True)
