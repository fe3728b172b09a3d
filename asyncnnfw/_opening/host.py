"""Loads a model into an engine. Sessions, generators and `nnfw` all do that here."""

import importlib.resources
import math
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing

from asyncnnfw._engines.base import Engine, claim
from asyncnnfw._engines.model import Launch, Model
from asyncnnfw._engines.selection import log
from asyncnnfw._errors import UnsupportedError
from asyncnnfw._models.source import ModelSource
from asyncnnfw._options import DefaultLimit, Device, Isolation

# The seconds that a worker process gets to load a model or for a trial run, and more for each byte.
_LEAST_SECONDS, _SECONDS_A_BYTE = 15, 1e-6
_GRACE_SECONDS = 2  # A run may outlast its callers by this much.
_ACCELERATOR = 20  # Compiling for a GPU or NPU can take minutes, and each new shape is compiled.


def host(
    engine: Engine,
    source: ModelSource,
    device: Device,
    settings: Mapping[str, str],
    clean_up: ExitStack,
    *,
    isolation: Isolation = "auto",
    signature: str = "",
    threads: int = 1,
    runners: int = 1,
    float_io: bool = False,
    max_run_seconds: float | None = None,
) -> Model:
    """Loads the model in a worker process, unless `isolation` or the engine rules that out.

    Raises Crash if that process dies. `clean_up` closes the model, and each of its runners that no
    scheduler has taken by then.
    """
    launch = None
    if isolation == "thread" or (isolation == "auto" and not engine.can_be_isolated(settings)):
        refuse_limit_on_runs(max_run_seconds)
        claim(engine)
    else:
        scale = 1 if device.kind == "cpu" else _ACCELERATOR
        launch = Launch(
            os.fsencode(str(importlib.resources.files("asyncnnfw") / "asyncnnfw-worker")),
            step_seconds=(_LEAST_SECONDS + source.size * _SECONDS_A_BYTE) * scale,
            run_seconds=max_run_seconds or math.inf,
            grace_seconds=_GRACE_SECONDS * scale,
        )
    source = engine.fit(source, settings)
    settings = {**settings, **source.settings}
    model = Model(engine.name, source, settings, launch, signature, threads, runners, float_io)
    for note in model.notes:
        log.debug("%s says: %r", engine.name, note)
    return clean_up.enter_context(closing(model))


def refuse_limit_on_runs(max_run_seconds: float | None) -> None:
    if not isinstance(max_run_seconds, DefaultLimit | None):
        raise UnsupportedError(
            "max_run_seconds needs a worker process, because only a process can be ended, and "
            "this model runs in the caller's; leave it out, and give each request a timeout"
        )
