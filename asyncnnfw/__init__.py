"""Native inference behind ``await session.run(inputs)``."""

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
from asyncnnfw._tensor_info import TensorInfo

__all__ = [
    "ClosedError",
    "DeadlineError",
    "Error",
    "InferenceError",
    "InputError",
    "ModelError",
    "QueueFullError",
    "StateError",
    "TensorInfo",
    "UnsupportedError",
]
