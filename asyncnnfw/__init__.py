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

__all__ = [
    "ClosedError",
    "DeadlineError",
    "Error",
    "InferenceError",
    "InputError",
    "ModelError",
    "QueueFullError",
    "StateError",
    "UnsupportedError",
]
