"""How long a worker process is given for each kind of step."""

from typing import NamedTuple, Self

from asyncnnfw._models.source import ModelSource

_LEAST = 15  # Seconds.
_BYTES_A_SECOND = 1e6
_GRACE = 2  # Seconds.
_ACCELERATOR = 20  # Compiling for a GPU or NPU can take minutes, and each new shape is compiled.


class TimeLimits(NamedTuple):
    """In seconds. See Launch in csrc/worker/supervisor.h."""

    load: float
    trial: float
    grace: float

    @classmethod
    def of(cls, source: ModelSource, accelerator: bool = False) -> Self:
        scale = _ACCELERATOR if accelerator else 1
        step = (_LEAST + source.size / _BYTES_A_SECOND) * scale
        return cls(load=step, trial=step, grace=_GRACE * scale)
