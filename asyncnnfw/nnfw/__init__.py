"""onert's own session API, call for call, with the long calls as coroutines. Start at `Session`."""

from asyncnnfw.nnfw._order import State
from asyncnnfw.nnfw._session import Session
from asyncnnfw.nnfw._values import (
    CodegenPreference,
    ExecuteConfig,
    Layout,
    Loss,
    Optimizer,
    PrepareConfig,
    QuantizationType,
    Reduction,
    TrainInfo,
)

__all__ = [
    "CodegenPreference",
    "ExecuteConfig",
    "Layout",
    "Loss",
    "Optimizer",
    "PrepareConfig",
    "QuantizationType",
    "Reduction",
    "Session",
    "State",
    "TrainInfo",
]
