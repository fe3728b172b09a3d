"""Native inference behind ``await session.run(inputs)``."""

import importlib as _importlib
import typing as _typing

from asyncnnfw._errors import (
    ClosedError,
    DeadlineError,
    Error,
    InferenceError,
    InputError,
    ModelError,
    QueueFullError,
    StateError,
    UnsupportedError,
)
from asyncnnfw._options import Batching, BatchPolicy
from asyncnnfw._outputs import Outputs
from asyncnnfw._session import Session, SessionOpener, open_session
from asyncnnfw._streaming.pipeline import Stage, pipeline
from asyncnnfw._streaming.sequence import Sequence
from asyncnnfw._tensor import Tensor
from asyncnnfw._tensor_info import TensorInfo

if _typing.TYPE_CHECKING:
    from asyncnnfw._devices import DeviceInfo, devices
    from asyncnnfw._stats import DeviceStats, Histogram, Stats
    from asyncnnfw._tuning import Trial, Tuning, tune
else:
    # Making their dataclasses would be almost half of the time that importing takes.
    def __getattr__(name):
        if name == "nnfw":
            return _importlib.import_module(f"{__name__}.nnfw")
        for module in ("_stats", "_devices", "_tuning") if name in __all__ else ():
            if found := getattr(_importlib.import_module(f"{__name__}.{module}"), name, None):
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return [*{*globals(), *__all__}]


__all__ = [
    "BatchPolicy",
    "Batching",
    "ClosedError",
    "DeadlineError",
    "DeviceInfo",
    "DeviceStats",
    "Error",
    "Histogram",
    "InferenceError",
    "InputError",
    "ModelError",
    "Outputs",
    "QueueFullError",
    "Sequence",
    "Session",
    "SessionOpener",
    "Stage",
    "StateError",
    "Stats",
    "Tensor",
    "TensorInfo",
    "Trial",
    "Tuning",
    "UnsupportedError",
    "devices",
    "open_session",
    "pipeline",
    "tune",
]
