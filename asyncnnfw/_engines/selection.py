import logging
from collections.abc import Callable, Mapping
from typing import TypeVar

from asyncnnfw._engines.base import Engine
from asyncnnfw._engines.options import COMMON
from asyncnnfw._engines.registry import AUTO, engine_named
from asyncnnfw._errors import CrashOnExample, InputError, ModelError, UnsupportedError
from asyncnnfw._models.source import ModelSource

T = TypeVar("T")
log = logging.getLogger("asyncnnfw")


def first_that_loads(
    name: str, source: ModelSource, options: Mapping[str, object], load: Callable[[Engine], T]
) -> T:
    names = AUTO[source.format] if name == "auto" else [name]
    keys = options.keys() - COMMON
    reasons: dict[str, Exception] = {}
    kind: type[Exception] | None = None
    for engine in map(engine_named, names):
        if not keys <= engine.options:
            continue  # An option is never ignored, so it rules out the engines that lack it.
        installed = False
        try:
            if source.format not in engine.formats:
                able = " or ".join(AUTO[source.format])
                raise ModelError(f"{engine.name} does not read {source.format} models; use {able}")
            engine.locate()
            installed = True
            return load(engine)
        except CrashOnExample as error:
            raise ModelError(*error.args) from None
        except (ModelError, UnsupportedError) as error:
            if name != "auto":
                raise
            log.info("%s cannot run %s: %r", engine.name, source.label, str(error))
            # Without its traceback, which would keep the loaded model alive.
            reasons[engine.name] = type(error)(*error.args)
            kind = kind or (type(error) if installed else None)
    if not reasons:
        known = [f"{n} takes {sorted(engine_named(n).options | COMMON)}" for n in names]
        raise InputError(f"unknown engine_options among {list(options)}: {'; '.join(known)}")
    lines = "".join(f"\n  {engine}: {reason}" for engine, reason in reasons.items())
    raise (kind or UnsupportedError)(f"no engine can run {source.label}:{lines}")
