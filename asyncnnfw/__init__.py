"""Native inference behind ``await session.run(inputs)``."""

from asyncnnfw._devices import DeviceInfo, devices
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
from asyncnnfw._stats import DeviceStats, Histogram, Stats
from asyncnnfw._streaming.pipeline import Stage, pipeline
from asyncnnfw._streaming.sequence import Sequence
from asyncnnfw._tensor import Tensor
from asyncnnfw._tensor_info import TensorInfo
from asyncnnfw._tuning import Trial, Tuning, tune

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
