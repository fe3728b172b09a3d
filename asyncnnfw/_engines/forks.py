"""Which engines a forked child must not enter, because their threads stayed with its parent."""

import os

from asyncnnfw._engines.base import Engine
from asyncnnfw._errors import UnsupportedError

_first_used_in: dict[str, int] = {}  # The process id, by engine.


def claim(engine: Engine) -> None:
    """Notes that the engine runs in this process. Raises in a forked child, where it would hang."""
    _first_used_in.setdefault(engine.name, os.getpid())
    refuse_after_fork(engine)


def refuse_after_fork(engine: Engine) -> None:
    forked = _first_used_in.get(engine.name, os.getpid()) != os.getpid()
    if forked and not engine.survives_fork:
        raise UnsupportedError(
            f"{engine.name} was used before this process was forked, and would hang here; "
            "open sessions only after forking, or use the 'spawn' start method"
        )
