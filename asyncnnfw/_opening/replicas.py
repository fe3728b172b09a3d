"""Loads a model on one device, decides how it batches there, and makes its workers' runners."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace

from asyncnnfw._engines.base import Engine
from asyncnnfw._engines.model import Runner
from asyncnnfw._engines.selection import log
from asyncnnfw._errors import ModelError, UnsupportedError
from asyncnnfw._models.source import ModelSource
from asyncnnfw._opening.description import Description
from asyncnnfw._opening.hosting import Hosted
from asyncnnfw._opening.policy import Decision, decide, refusal, warm
from asyncnnfw._options import Options
from asyncnnfw._proof.survey import lifted
from asyncnnfw._trials.rows import run_again, run_alone
from asyncnnfw._trials.runner import Sample, TrialRunner, Unsafe

_LIFTING = "rewriting the model to take several rows"


@dataclass(frozen=True)
class Verdict:
    """What trials have shown, so that the model can be loaded again without them."""

    decision: Decision
    lifted: bool
    """Whether it holds for the copy of the model that takes any number of rows."""


@dataclass(frozen=True)
class Replicas:
    """The model on one device."""

    model: Description
    decision: Decision
    runners: list[Runner]
    lifted: bool = False

    @property
    def verdict(self) -> Verdict:
        return Verdict(self.decision, self.lifted)


@dataclass(frozen=True)
class Replicator:
    engine: Engine
    host: Callable[[ModelSource, ExitStack], AbstractContextManager[Hosted]]
    options: Options
    workers: int
    full_precision: bool
    abandoned: threading.Event

    def replicate(
        self,
        source: ModelSource,
        clean_up: ExitStack,
        check: Callable[[TrialRunner, Description], None] | None = None,
    ) -> Replicas:
        """`clean_up` closes the model, and each runner that no pool has taken by then.

        `check` comes before the trials, and may refuse the device.
        """
        with self._loaded(source, clean_up) as (hosted, loaded):
            # An ONNX model of fixed shapes may yet be replaced by a lifted copy.
            if source.format != "onnx" or any(None in spec.shape for spec in hosted.model.inputs):
                hosted.expect_to_serve()
            model = Description.of(hosted, source, self.options)
            trials, reason = self._trials(hosted, model), refusal(model)
            if check:
                check(trials, model)
            originals = None
            if not reason and model.analysis.edits is not None and not model.analysis.fault:
                try:
                    originals = run_alone(trials, model.samples, briefly=model.analysis.proves)
                except Unsafe as unsafe:
                    reason = str(unsafe)
            if originals is None:
                return self._staff(
                    hosted, model, trials, self._decide(hosted, model, trials, reason)
                )
            loaded.close()  # Its memory goes before the rewritten model takes its own.
        try:
            return self._lift(source, model, originals, clean_up)
        except Unsafe as unsafe:
            reason = (
                f"the model is fixed at one row, and {unsafe}; export it with a dynamic batch axis"
            )
        with self._loaded(source, clean_up) as (hosted, _):
            trials = self._trials(hosted, model)
            return self._staff(hosted, model, trials, self._decide(hosted, model, trials, reason))

    def follow(
        self,
        source: ModelSource,
        verdict: Verdict,
        adjust: Callable[[TrialRunner, Description, Decision], Decision],
        clean_up: ExitStack,
    ) -> Replicas:
        """Takes a verdict in the place of trials. `adjust` may change its decision."""

        def staff(hosted: Hosted, model: Description) -> Replicas:
            hosted.expect_to_serve()
            trials = self._trials(hosted, model)
            decision = adjust(trials, model, verdict.decision)
            # The verdict may be another device's, or that of a release which knew fewer faults.
            if decision.evidence and (reason := refusal(model)):
                policy = replace(decision.policy, max_rows=1)
                decision = replace(decision, policy=policy, evidence=None, reason=reason)
            return replace(self._staff(hosted, model, trials, decision), lifted=verdict.lifted)

        with self._loaded(source, clean_up) as (hosted, loaded):
            model = Description.of(hosted, source, self.options)
            if not verdict.lifted:
                return staff(hosted, model)
            loaded.close()
        if model.analysis.edits is None:
            raise ModelError(
                f"{source.label} cannot be rewritten as it was before; compile it again"
            )
        copy = lifted(source, model.analysis)
        try:
            with self._loaded(copy, clean_up) as (hosted, _):
                return staff(hosted, model)
        finally:
            copy.blob.release()

    @contextmanager
    def for_trials(self, source: ModelSource, model: Description) -> Iterator[TrialRunner]:
        """A model that has been described already, loaded for the length of the block."""
        with ExitStack() as clean_up, self._loaded(source, clean_up) as (hosted, _):
            yield self._trials(hosted, model)

    def _lift(
        self,
        source: ModelSource,
        model: Description,
        originals: Sequence[Sequence[Sample]],
        clean_up: ExitStack,
    ) -> Replicas:
        """Replicas of a copy that takes any number of rows. Raises Unsafe if that will not do."""
        copy = lifted(source, model.analysis)
        try:
            with self._loaded(copy, clean_up) as (hosted, _):
                hosted.expect_to_serve()
                model = model.after_lifting(hosted, copy)
                trials = self._trials(hosted, model)
                run_again(trials, originals, _LIFTING)
                decision = self._decide(hosted, model, trials, refusal(model))
                if not decision.policy.merge:
                    raise Unsafe(decision.reason)
                return replace(self._staff(hosted, model, trials, decision), lifted=True)
        except (ModelError, UnsupportedError) as error:
            raise Unsafe(f"{_LIFTING} makes the engine fail: {error}") from None
        finally:
            copy.blob.release()

    @contextmanager
    def _loaded(
        self, source: ModelSource, clean_up: ExitStack
    ) -> Iterator[tuple[Hosted, ExitStack]]:
        """The model, with what closes it. It is closed at once if the block raises."""
        with ExitStack() as loaded:
            with self.host(source, loaded) as hosted:
                for note in hosted.model.notes:
                    log.debug("%s says: %r", self.engine.name, note)
                yield hosted, loaded
            clean_up.push(loaded.pop_all())

    def _trials(self, hosted: Hosted, model: Description) -> TrialRunner:
        return TrialRunner(
            hosted.runner(),
            hosted.preflight,
            model.stored_outputs,
            model.axes,
            model.layout,
            self.abandoned,
            self.full_precision,
            hosted.integer_reach,
        )

    def _decide(
        self, hosted: Hosted, model: Description, trials: TrialRunner, reason: str | None
    ) -> Decision:
        hosted.expect_to_serve()
        return decide(trials, model, hosted.model.reshaping, self.engine.checks_late, reason)

    def _staff(
        self, hosted: Hosted, model: Description, trials: TrialRunner, decision: Decision
    ) -> Replicas:
        hosted, runners = hosted.after_trials(trials.runner)
        while len(runners) < self.workers:
            runners.append(hosted.runner())
            warm(replace(trials, runner=runners[-1]), decision)
        return Replicas(model, decision, runners)
