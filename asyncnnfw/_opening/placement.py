"""Puts a model on one device, by the route that suits that device."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from asyncnnfw._engines.base import Device, Engine
from asyncnnfw._engines.options import flag, own_options
from asyncnnfw._engines.selection import log
from asyncnnfw._errors import ModelError, UnsupportedError
from asyncnnfw._models.rewrites.guarding import Guarded, guard
from asyncnnfw._models.source import ModelSource
from asyncnnfw._opening.code import CodeEngine
from asyncnnfw._opening.description import Description
from asyncnnfw._opening.fixed_shapes import (
    Progress,
    ShapeTrial,
    chosen_lengths,
    compile_lone_requests,
    padding_as,
    planned,
)
from asyncnnfw._opening.hosting import Hosted, host
from asyncnnfw._opening.policy import Decision
from asyncnnfw._opening.reference import Probe, compare_with_cpu
from asyncnnfw._opening.replicas import Replicas, Replicator, Verdict
from asyncnnfw._options import BatchPolicy, Options
from asyncnnfw._trials.mismatch import INT8, precision_of
from asyncnnfw._trials.rows import run_alone
from asyncnnfw._trials.runner import TrialRunner, Untestable

_CPU = Device("cpu")
_FOR_ONE_DEVICE = {"backend", "backends"}  # Options whose values the CPU would refuse.


class _GuardRefused(Exception):
    """A model with guards on its indices does not load or run. The original may."""


@dataclass(frozen=True)
class Placement:
    engine: Engine
    source: ModelSource
    options: Options
    device: Device
    settings: Mapping[str, str]
    workers: int
    abandoned: threading.Event
    progress: Progress = lambda *_: None
    tried: bool = False
    """Whether these very files have loaded and run before, on the same `platform`."""
    may_guard: bool = True
    """Whether to add guards to the graph, for indices that the engine does not check."""

    def __post_init__(self) -> None:
        for key in "accept_mismatch", "software_npu":
            flag(self.options.engine_options or {}, key)

    def replicate(self, clean_up: ExitStack) -> Replicas:
        replicator, lengths = self._replicator(), chosen_lengths(self._own)
        with suppress(_GuardRefused):
            if "fixed_shapes" in self.settings and (verdict := self._verdict_of_cpu()):
                confirm = partial(self._confirmed, lengths)
                return replicator.follow(self.source, verdict, confirm, clean_up)
            return replicator.replicate(self.source, clean_up, self._compare)
        return replace(self, may_guard=False).replicate(clean_up)

    def restore(self, verdict: Verdict, probe: Probe | None, clean_up: ExitStack) -> Replicas:
        """From what was found when the model was compiled for this kind of device."""

        def check(trials: TrialRunner, model: Description, decision: Decision) -> Decision:
            if not (probe and probe.holds(trials, model.samples)):
                self._compare(padding_as(trials, decision), model, decision.policy.merge)
            return decision

        with suppress(_GuardRefused):
            return self._replicator().follow(self.source, verdict, check, clean_up)
        return replace(self, may_guard=False).restore(verdict, probe, clean_up)

    @property
    def platform(self) -> str:
        """Differs for another version of the engine, other options for it, or other hardware."""
        settings = self.settings
        files = [Path(settings[key]) for key in ("library", "plugin") if key in settings]
        libraries = [f"{file.name} {file.stat().st_size}" for file in files]
        own = [(key, value) for key, value in settings.items() if key.startswith("provider_option")]
        chosen = [f"{key}={Path(value).name}" for key, value in sorted(own)]
        return "; ".join([*libraries, *chosen, self.engine.hardware(self.device, settings)])

    @property
    def _own(self) -> dict[str, object]:
        return own_options(self.options.engine_options or {})

    def _replicator(self) -> Replicator:
        exact = self.device == _CPU and self._own.get("precision", "float32") == "float32"
        return Replicator(
            self.engine, self._host, self.options, self.workers, exact, self.abandoned
        )

    @contextmanager
    def _host(self, source: ModelSource, closer: ExitStack) -> Iterator[Hosted]:
        if isinstance(self.engine, CodeEngine):
            with self.engine.host(self.device, closer) as hosted:
                yield hosted
            return
        guarded, on_npu = Guarded(source), self.device.kind == "npu"
        if not (self.engine.checks_indices and self.device == _CPU):
            guarded = guard(
                source,
                self.options.signature or "",
                rewrite=self.may_guard,
                from_end=not on_npu,  # QNN 2.7 reads the wrong place for a negative index.
                refuse_empty=self.engine.skips_empty,
            )
        settings = {**self.settings, **guarded.settings}
        if on_npu and self.compares and precision_of(self.source, device_halves=True) is not INT8:
            settings["float16_inputs"] = "1"
        unguarded = guarded.unguarded and (
            f"{self.engine.name} does not check the indices of {guarded.unguarded} on "
            f"{self.device}, and no guard could be added, so a bad one could read another "
            "request's data; to batch, use another engine or device"
        )
        where = self.device, settings, self.workers
        try:
            with host(self.engine, guarded.source, self.options, *where, closer, self.tried) as on:
                yield replace(
                    on, engine=f"{self.engine.name} {self.device.kind}", unguarded=unguarded
                )
        except (ModelError, UnsupportedError) as error:
            if guarded.source is source:
                raise
            log.info("%s does not run the guards on indices: %r", self.device, str(error))
            raise _GuardRefused from None

    def _on_cpu(self) -> Replicator:
        """In another process where that is allowed, so that all of its memory goes afterwards."""
        given = self.options.engine_options or {}
        kept = {key: value for key, value in given.items() if key not in _FOR_ONE_DEVICE}
        if "precision" in kept:
            kept["precision"] = "float32"
        isolation = "process" if self.options.preflight else self.options.isolation
        options = replace(self.options, engine_options=kept, isolation=isolation)
        if isinstance(asked := options.batching, BatchPolicy) and asked.max_size == 1:
            # Even rows that run singly need padding, which only a trial of batches verifies.
            options = replace(options, batching=replace(asked, max_size=2))
        settings = self.engine.settings(_CPU, own_options(kept))
        cpu = replace(self, options=options, device=_CPU, settings=settings, workers=1, tried=False)
        return cpu._replicator()

    def _verdict_of_cpu(self) -> Verdict | None:
        """None if the CPU cannot run the model, as when it is compiled already."""
        self.progress("Trying the model on the CPU", 0, None)
        with suppress(ModelError, UnsupportedError), ExitStack() as clean_up:
            return self._on_cpu().replicate(self.source, clean_up).verdict
        return None

    @contextmanager
    def _reference(self, model: Description) -> Iterator[TrialRunner | None]:
        with ExitStack() as clean_up:
            try:
                cpu = clean_up.enter_context(self._on_cpu().for_trials(self.source, model))
            except (ModelError, UnsupportedError) as error:
                log.info("%s is not compared with the CPU: %r", self.device, str(error))
                cpu = None
            yield cpu

    @property
    def compares(self) -> bool:
        accepted = flag(self.options.engine_options or {}, "accept_mismatch")
        return not (accepted or self.device == _CPU or isinstance(self.engine, CodeEngine))

    def _compare(self, trials: TrialRunner, model: Description, by_rows: bool = False) -> None:
        if self.compares:
            with self._reference(model) as cpu:
                self._compare_with(cpu, trials, model, by_rows)

    def _compare_with(
        self, cpu: TrialRunner | None, trials: TrialRunner, model: Description, by_rows: bool
    ) -> None:
        if cpu and self.compares:
            self.progress("Comparing with the CPU", 0, None)
            halves = self.engine.computes_in_half(self.device, self._own)
            precision = precision_of(self.source, halves)
            compare_with_cpu(cpu, trials, model.samples, self.device, precision, by_rows)

    def _confirmed(
        self, lengths: list[int], trials: TrialRunner, model: Description, on_cpu: Decision
    ) -> Decision:
        plan = planned(on_cpu, model, lengths)
        trials = padding_as(trials, plan)
        groups = []
        with self._reference(model) as cpu:
            self._compare_with(cpu, trials, model, plan.policy.merge)
            if cpu and plan.policy.merge:
                with suppress(Untestable):
                    groups = run_alone(cpu, model.samples, briefly=True)
        if not groups:
            return replace(plan, warm_up=compile_lone_requests(trials, model, self.progress))
        rows = [[sample.inputs for sample in group] for group in groups]
        trial = ShapeTrial(trials, model, plan, lengths, self.progress, self.compares)
        return trial.confirmed(rows)
