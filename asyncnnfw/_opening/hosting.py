"""Loads a model for one device: in this process, or in a worker process."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

from asyncnnfw._engines.base import Device, Engine
from asyncnnfw._engines.forks import claim
from asyncnnfw._engines.isolated import IsolatedModel, IsolatedRunner, guard_empty_axes
from asyncnnfw._engines.limits import TimeLimits
from asyncnnfw._engines.model import Model, Runner
from asyncnnfw._errors import Crash, NotStarted
from asyncnnfw._models.source import ModelSource
from asyncnnfw._opening.background import Background
from asyncnnfw._options import Options

# Bytes. A smaller model loads in no time, and its trials are better timed in this process.
_LARGE = 8 << 20
# A larger one is never in two processes at once.
_HUGE = 256 << 20


@dataclass(frozen=True)
class Hosted:
    model: Model
    """The one that trials run on."""
    preflight: IsolatedRunner | None
    """A runner in a second process, for a model that is loaded in this one."""
    integer_reach: int | None = field(default=None, kw_only=True)
    """See TrialRunner."""
    engine: str = field(default="", kw_only=True)
    """With its kind of device, as in "litert gpu"."""
    unguarded: str | None = field(default=None, kw_only=True)
    """Why an index that is out of range could reach into another request's data."""
    _clean_up: ExitStack
    _own: Background[Model] | None = field(default=None, kw_only=True)
    """Loads the model that will serve, if `model` is only for trials."""
    _may_overlap: bool = field(default=False, kw_only=True)

    def expect_to_serve(self) -> None:
        """The model has survived a load, so this process's own can go on beside the trials."""
        if self._own and self._may_overlap:
            self._own.start()

    def after_trials(self, trial_runner: Runner) -> tuple["Hosted", list[Runner]]:
        """Frees what only trials need. Returns what will serve, and its runners so far."""
        if self.preflight:
            self.preflight.close()
        if self._own is None:
            return self, [trial_runner]
        trial_runner.close()
        self.model.close()
        own = self._clean_up.enter_context(closing(self._own.result()))
        return Hosted(own, None, self._clean_up), []

    def runner(self) -> Runner:
        model = self.model
        made = IsolatedRunner(model) if isinstance(model, IsolatedModel) else Runner(model)
        self._clean_up.callback(made.close)
        return made


@contextmanager
def host(
    engine: Engine,
    source: ModelSource,
    options: Options,
    device: Device,
    settings: Mapping[str, str],
    workers: int,
    clean_up: ExitStack,
    tried: bool = False,
) -> Iterator[Hosted]:
    """The preflight's process ends with the block. A Crash that leaves it becomes our error.

    `clean_up` closes the model, and each runner that no pool has taken by then. A model that
    has been `tried` on this very engine and hardware needs no preflight.
    """
    signature, threads = options.signature or "", int(options.threads or 1)
    limits = TimeLimits.of(source, accelerator=device.kind != "cpu")

    def in_child(runners: int) -> IsolatedModel:
        return IsolatedModel(
            engine.name,
            source,
            settings,
            limits if options.preflight else limits._replace(load=math.inf),
            signature=signature,
            threads=threads,
            runners=runners,
            float_io=options.float_io,
        )

    def here() -> Model:
        model = Model(
            engine.name,
            source,
            settings,
            signature=signature,
            threads=threads,
            runners=workers,
            float_io=options.float_io,
        )
        with ExitStack() as on_failure:
            on_failure.callback(model.close)
            if options.preflight:
                guard_empty_axes(
                    model,
                    engine.name,
                    source,
                    settings,
                    limits,
                    signature=signature,
                    threads=threads,
                    float_io=options.float_io,
                )
            on_failure.pop_all()
        return model

    preflight = None
    try:
        if options.isolation == "process":
            yield Hosted(clean_up.enter_context(closing(in_child(workers))), None, clean_up)
            return
        claim(engine)
        needs_preflight = options.preflight and not tried
        if needs_preflight and device.kind == "cpu" and (size := source.size) > _LARGE:
            own = Background(here)
            clean_up.callback(own.abandon, Model.close)
            child = clean_up.enter_context(closing(in_child(1)))
            yield Hosted(child, None, clean_up, _own=own, _may_overlap=size <= _HUGE)
            return
        preflight = IsolatedRunner(in_child(1)) if needs_preflight else None
        model = clean_up.enter_context(closing(here()))
        yield Hosted(model, preflight, clean_up)
    except Crash as crash:
        way_round = "engine_options={'preflight': False}"
        if isinstance(crash, NotStarted) and options.isolation == "process":
            way_round += " and isolation='thread'"
        raise crash.at_open(way_round) from None
    finally:
        if preflight:
            preflight.close()
