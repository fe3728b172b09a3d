"""Opens a model: read, rewrite, host, prove, try, plan, start.

All of it blocks, so it runs on a thread of its own. Read `open_model` and `make_plan` first.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace

import numpy as np

from asyncnnfw._engines.base import Engine
from asyncnnfw._engines.model import release_free_memory
from asyncnnfw._engines.selection import first_that_loads, log
from asyncnnfw._errors import Crash, ModelError, UnsupportedError
from asyncnnfw._models.rewrites.adapting import adapt
from asyncnnfw._models.rewrites.lifting import lift
from asyncnnfw._models.source import ModelLike, ModelSource, read_model
from asyncnnfw._opening.batching import TURN_ON, refusal, try_batching, unbatched
from asyncnnfw._opening.code import CodeEngine, read_code
from asyncnnfw._opening.compiled import Compiled
from asyncnnfw._opening.description import Description
from asyncnnfw._opening.devices import Devices, Hosted, Placement, place
from asyncnnfw._opening.exports import Exportable
from asyncnnfw._opening.fixed_shapes import (
    chosen_lengths,
    for_the_cpu,
    padding_as,
    planned,
    try_fixed_shapes,
)
from asyncnnfw._opening.guards import guard_for
from asyncnnfw._opening.plan import DevicePlan, Plan
from asyncnnfw._opening.repositories import resolved
from asyncnnfw._options import Options
from asyncnnfw._python.runner import RunningCode
from asyncnnfw._python.selection import EXPORT_ENGINES, is_code
from asyncnnfw._runtime.cpus import usable_cpus
from asyncnnfw._runtime.jobs import Job
from asyncnnfw._runtime.pool import Pool
from asyncnnfw._runtime.served import ServedModel, carried_state
from asyncnnfw._runtime.stats import DeviceSetup
from asyncnnfw._trials.devices import compare_with_cpu
from asyncnnfw._trials.rows import first_runs, run_again, run_alone
from asyncnnfw._trials.runner import RUN_FAILURES, TrialRunner, Unsafe

_LIFTING = "rewriting the model to take several rows"


@dataclass(frozen=True)
class Opening:
    """What is being opened, and how."""

    source: ModelSource
    options: Options
    job: Job
    clean_up: ExitStack
    """Closes whatever the pool has not taken by the end."""
    code: CodeEngine | None = None
    """The engine of a model that is Python code."""
    compiled: Compiled | None = None
    """The plan that `compile_model` stored with the model."""
    may_guard: bool = True
    why_not_lifted: str | None = None


def open_model(model: ModelLike | Exportable, options: Options, job: Job) -> ServedModel:
    options.check()
    with ExitStack() as clean_up:
        clean_up.callback(release_free_memory)
        opening = read(model, options, job, clean_up)
        if opening.code:
            return start(*make_plan(opening, place(opening.code, opening.options), opening.code))
        opening = rewrite(opening)
        options = opening.options

        def open_with(engine: Engine) -> ServedModel:
            return start(*make_plan(opening, place(engine, opening.options), engine))

        return first_that_loads(
            options.engine, opening.source, options.engine_options or {}, open_with
        )


def read(model: ModelLike | Exportable, options: Options, job: Job, clean_up: ExitStack) -> Opening:
    """Takes a private copy of the model's files. Python code has none, unless it is exported."""
    job.step("Reading the model")
    if isinstance(model, Exportable) or is_code(model, options.engine):
        clean_up.enter_context(RunningCode())
        # NumPy would warn of the infinities and NaNs that trials give a function.
        clean_up.enter_context(np.errstate(all="ignore"))
        if not isinstance(model, Exportable):
            model = clean_up.enter_context(closing(Exportable(model)))
        code, options = read_code(model.model, options)
        if options.engine not in EXPORT_ENGINES:
            engine, options = CodeEngine.of(code, options, job)
            return Opening(engine.source(), options, job, clean_up, code=engine)
        job.step(f"Exporting {code.label}")
        source, options = model.source(code, options)
    else:
        source = read_model(resolved(model, job))
    clean_up.enter_context(source)
    if compiled := source.parts and Compiled.read(source.parts):
        options = compiled.options_for(source.label, options)
    return Opening(source, options, job, clean_up, compiled=compiled or None)


def rewrite(opening: Opening) -> Opening:
    """Makes an ordinary model of one with hidden state, or with `outputs=` or `input_shapes=`."""
    source = opening.clean_up.enter_context(adapt(opening.source, opening.options))
    return replace(opening, source=source)


def make_plan(
    opening: Opening, placements: Sequence[Placement], engine: Engine
) -> tuple[Plan, Devices]:
    """Hosts the model, proves what its graph allows, and tries that on each device.

    Two rewrites are optional: lifting a model that is fixed at one row, and guarding its indices.
    If the model fails with one of them, this starts again without it.
    """
    source, options, job = opening.source, opening.options, opening.job
    engine.check_input_shapes(options, source.interface)
    if compiled := opening.compiled:
        placements = [compiled.placed(placement, source) for placement in placements]
    stored = compiled if compiled and compiled.holds_for(options) else None
    with ExitStack() as attempt:
        devices = Devices(engine, source, options, placements, job, attempt, opening.may_guard)
        try:
            first = _host_first(devices, stored)
            job.step("Following the rows through the graph")
            model = Description.of(first.model, source, options, engine)
            reason = opening.why_not_lifted
            if not reason and _wants_lifting(model, first, devices, stored):
                model, reason = _lift(model, first, devices, stored)
            plans = {
                p.device: _try(model, devices.on(p), devices, stored, reason) for p in placements
            }
            reasons = [plan.reason for plan in plans.values() if not plan.policy.merge]
            if devices.source is not source and reasons and not stored:
                raise Unsafe(reasons[0])
        except (Crash, ModelError, Unsafe, UnsupportedError) as error:
            opening = _without_a_rewrite(opening, error, devices)
        else:
            opening.clean_up.push(attempt.pop_all())
            return Plan.of(model, plans, lifted=devices.source is not source), devices
    return make_plan(opening, placements, engine)


def _without_a_rewrite(opening: Opening, error: Exception, devices: Devices) -> Opening:
    """Returns what to try next, or raises the error if the model was as its owner gave it."""
    if devices.source is not opening.source:
        cause = error if isinstance(error, Unsafe) else f"{_LIFTING} makes the engine fail: {error}"
        reason = f"the model is fixed at one row, and {cause}; export it with a dynamic batch axis"
        return replace(opening, why_not_lifted=reason)
    if devices.has_guards:
        log.info("the model fails with guards on its indices: %r", str(error))
        return replace(opening, may_guard=False)
    if isinstance(error, Crash):
        raise error.at_open() from None
    raise error


def _host_first(devices: Devices, stored: Compiled | None) -> Hosted:
    """Trials begin on the CPU if it will be needed anyway, since an accelerator compiles slowly."""
    needs_cpu = any(each.fixed_shapes or devices.compares(each) for each in devices.placements)
    on_cpu = devices.reference() if needs_cpu and not stored else None
    return on_cpu or devices.on(devices.placements[0])


def _wants_lifting(
    model: Description, first: Hosted, devices: Devices, stored: Compiled | None
) -> bool:
    if stored:
        return stored.lifted
    if any(each.fixed_shapes for each in devices.placements):
        model = for_the_cpu(model)
    analysis = model.analysis
    return analysis.edits is not None and not (analysis.fault or refusal(model, first.unguarded))


def _lift(
    model: Description, first: Hosted, devices: Devices, stored: Compiled | None
) -> tuple[Description, str | None]:
    """Swaps in a copy that takes any number of rows, or else says why not.

    Raises Unsafe if the copy gives other answers.
    """
    analysis, source = model.analysis, devices.source
    if analysis.edits is None or analysis.input_axes is None:
        raise ModelError(f"{source.label} cannot be rewritten as it was before; compile it again")
    devices.job.step("Rewriting the model to take several rows")
    try:
        trials = _trials(model, first, devices)
        answers = [] if stored else run_alone(trials, model.samples, briefly=analysis.proves)
    except Unsafe as unsafe:
        return model, str(unsafe)
    copy = lift(source, analysis.input_axes, analysis.output_axes, analysis.edits)
    devices.clean_up.callback(copy.blob.release)
    devices.start_over(copy)
    first = devices.on(first.placement)
    model = model.after_lifting(first.model, copy, devices.options, devices.engine)
    run_again(_trials(model, first, devices), answers, _LIFTING)
    return model, None


def _try(
    model: Description,
    hosted: Hosted,
    devices: Devices,
    stored: Compiled | None,
    why_not_lifted: str | None,
) -> DevicePlan:
    """Finds how one device may batch. Raises UnsupportedError if its answers are wrong."""
    placement, trials = hosted.placement, _trials(model, hosted, devices)
    reason = why_not_lifted or refusal(model, hosted.unguarded)
    devices.job.step(f"Trying the model on {placement.device}")
    if stored and stored.spares_trials(placement):
        plan = stored.plan_for(devices.options, model)
        if not placement.fixed_shapes:
            first_runs(trials, model.samples, checks_late=False)
        if not (stored.probe and stored.probe.holds(trials, model.samples)):
            _compare(model, padding_as(trials, plan), placement, devices, plan.policy.merge)
    elif placement.fixed_shapes and (reference := devices.reference()):
        # The usual trials run dozens of shapes, so the CPU runs them.
        cpu, for_cpu = _trials(model, reference, devices), for_the_cpu(model)
        first_runs(cpu, model.samples, devices.engine.checks_late)
        refused = why_not_lifted or refusal(for_cpu, reference.unguarded)
        on_cpu = try_batching(cpu, for_cpu, reference.model.reshaping, refused)
        plan = planned(on_cpu, model, chosen_lengths(devices.options))
        trials = padding_as(trials, plan)
        _compare(model, trials, placement, devices, plan.policy.merge)
        strict = devices.compares(placement)
        plan = try_fixed_shapes(trials, cpu, model, plan, devices.options, strict)
    else:
        _compare(model, trials, placement, devices, by_rows=False)
        is_code = isinstance(devices.engine, CodeEngine)  # Loading it has run the examples.
        ran = [] if is_code else first_runs(trials, model.samples, devices.engine.checks_late)
        plan = try_batching(trials, model, hosted.model.reshaping, reason)
        return plan if plan.policy.merge else replace(plan, warm_up=ran)
    # That plan came from the CPU, or from a release that proved less.
    if plan.evidence and reason and not model.analysis.proves:
        return replace(unbatched(model, reason), warm_up=plan.warm_up)
    if plan.evidence and reason:
        return replace(plan, policy=replace(plan.policy, max_rows=1), evidence=None, reason=reason)
    return plan


def _compare(
    model: Description, trials: TrialRunner, placement: Placement, devices: Devices, by_rows: bool
) -> None:
    if devices.compares(placement) and (reference := devices.reference()):
        devices.job.step(f"Comparing {placement.device} with the CPU")
        cpu, tolerance = _trials(model, reference, devices), devices.tolerance(placement)
        compare_with_cpu(cpu, trials, model.samples, placement.device, tolerance, by_rows)


def _trials(model: Description, hosted: Hosted, devices: Devices) -> TrialRunner:
    return TrialRunner(
        hosted.runner,
        model.stored_outputs,
        model.axes,
        model.layout,
        devices.job,
        hosted.placement.full_precision,
        devices.engine.max_integer(),
        in_half=isinstance(devices.engine, CodeEngine) and devices.engine.code.computes_in_half,
    )


def start(plan: Plan, devices: Devices) -> ServedModel:
    """Gives each worker a warm runner, and starts the pool."""
    model, options, source = plan.model, devices.options, devices.source
    reader = model.reader(plan.layout.splittable)
    state = carried_state(options.state or {}, reader, model.visible.outputs)
    devices.job.step("Starting the workers")
    workers, setups = {}, {}
    for placement in devices.placements:
        hosted, own = devices.on(placement), plan.devices[placement.device]
        others = [hosted.model.runner() for _ in range(placement.workers - 1)]
        for runner in others:
            with suppress(*RUN_FAILURES):
                for request in own.warm_up:
                    devices.job.check()
                    runner.run(request)
        name, count = str(placement.device), placement.workers
        reference = devices.reference() if devices.compares(placement) else None
        cpu = _trials(model, reference, devices) if reference else None
        guard = guard_for(model, own, placement, devices, cpu)
        policy = replace(own.policy, threads=placement.threads)
        workers[name] = policy, [hosted.runner, *others], guard
        setups[name] = DeviceSetup(count, int(options.threads or 1), own.batching)
        where = source.label, devices.engine.name, name
        log.info("%s on %s %s: %d workers, %r", *where, count, own.batching)
    if isinstance(devices.engine, CodeEngine):
        devices.engine.code.start_serving()
    reasons = (each.reason or "" for each in plan.devices.values())
    if unproved := next((reason for reason in reasons if TURN_ON in reason), None):
        log.warning("%s runs one request at a time: %r", source.label, unproved)
    pool = Pool(
        reader,
        model.visible.outputs,
        plan.layout,
        workers,
        max_queue=min(int(options.max_queue), 1 << 48),
        max_queue_bytes=min(int(options.max_queue_bytes), 1 << 48),
        reject=options.overflow == "reject",
        cpus=usable_cpus(),
        folder=source.folder,
    )
    return ServedModel(
        pool,
        devices.engine.name,
        hosted.model.isolation,
        hosted.model.signatures,
        reader,
        model.visible.outputs.infos,
        plan.layout,
        state,
        setups,
        min(_capacity(plan, setups), options.max_queue),
    )


def _capacity(plan: Plan, setups: Mapping[str, DeviceSetup]) -> int:
    """Counts enough requests for each worker to have one batch running and another ready.

    A model that is quick, or was never timed, gets at least 128, so that each wake-up of the loop
    delivers many results. Streams also limit the bytes that they read ahead.
    """
    policies = [each.policy for each in plan.devices.values()]
    pairs = zip(setups.values(), policies, strict=True)
    batches = sum(2 * setup.workers * (p.first_limit or p.max_rows or 1) for setup, p in pairs)
    return max(batches, 128) if policies[0].seconds < 1e-3 else batches
