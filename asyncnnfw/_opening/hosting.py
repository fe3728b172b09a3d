"""Loads a model for one device: in this process, or in a worker process."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from asyncnnfw._engines.base import Device, Engine
from asyncnnfw._engines.isolated import IsolatedModel, IsolatedRunner
from asyncnnfw._engines.limits import TimeLimits
from asyncnnfw._engines.model import Model, Runner
from asyncnnfw._errors import Crash, ModelError
from asyncnnfw._graphs.source import ModelSource
from asyncnnfw._options import Options


@dataclass(frozen=True)
class Hosted:
    model: Model
    preflight: IsolatedRunner | None
    """A runner in a second process, for a model that is loaded in this one."""

    def runner(self) -> Runner:
        model = self.model
        return IsolatedRunner(model) if isinstance(model, IsolatedModel) else Runner(model)


@contextlib.contextmanager
def host(
    engine: Engine,
    source: ModelSource,
    options: Options,
    device: Device,
    settings: Mapping[str, str],
    workers: int,
) -> Iterator[Hosted]:
    """The preflight's process ends with the block. A Crash that leaves it becomes a ModelError."""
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

    preflight = None
    try:
        if options.isolation == "process":
            yield Hosted(in_child(workers), None)
            return
        preflight = IsolatedRunner(in_child(1)) if options.preflight else None
        model = Model(
            engine.name,
            source,
            settings,
            signature=signature,
            threads=threads,
            runners=workers,
            float_io=options.float_io,
        )
        yield Hosted(model, preflight)
    except Crash as crash:
        advice = "; if it is just slow, open it with engine_options={'preflight': False}"
        raise ModelError(f"{crash}{advice * crash.timed_out}") from None
    finally:
        if preflight:
            preflight.close()
