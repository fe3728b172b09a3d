"""The constants and records that the calls take, with onert's numbers.

Pickles of version 0.1.0 name this module, so its public classes must stay importable from it.
"""

import numbers
import os
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, Self, TypeAlias

from asyncnnfw._errors import InputError
from asyncnnfw._options import require, whole

PathLike: TypeAlias = str | os.PathLike[str]


class _Choice(IntEnum):
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.__module__ = "asyncnnfw.nnfw"

    @classmethod
    def parse(cls, value: object) -> Self:
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        for member in cls:
            if type(value) in (cls, int) and value == member:
                return member
        names = ", ".join(repr(name.lower()) for name in cls.__members__)
        raise InputError(f"{cls.__name__} must be one of {names}, got {value!r}")


class Layout(_Choice):
    NONE = 0
    CHANNELS_LAST = NHWC = 1
    CHANNELS_FIRST = NCHW = 2


class PrepareConfig(_Choice):
    PROFILE = 0
    ENABLE_INTERNAL_OUTPUT_ALLOC = 1


class ExecuteConfig(_Choice):
    DUMP_MINMAX = 0
    TRACE = 1
    PROFILE = 2


class QuantizationType(_Choice):
    U8_ASYM = 1
    I16_SYM = 2
    WO_I8_SYM = 3
    WO_I16_SYM = 4


class CodegenPreference(_Choice):
    DEFAULT = 0
    PERFORMANCE_FIRST = 1
    MEMORY_FIRST = 2
    COMPILE_TIME_FIRST = 3


class Loss(_Choice):
    MEAN_SQUARED_ERROR = MSE = 1
    CATEGORICAL_CROSSENTROPY = 2


class Reduction(_Choice):
    SUM_OVER_BATCH_SIZE = MEAN = 1
    SUM = 2


class Optimizer(_Choice):
    SGD = 1
    ADAM = 2


AnyLayout = Layout | Literal["none", "channels_last", "nhwc", "channels_first", "nchw"]
AnyPrepareConfig = PrepareConfig | Literal["profile", "enable_internal_output_alloc"]
AnyExecuteConfig = ExecuteConfig | Literal["dump_minmax", "trace", "profile"]
AnyQuantizationType = QuantizationType | Literal["u8_asym", "i16_sym", "wo_i8_sym", "wo_i16_sym"]
AnyCodegenPreference = (
    CodegenPreference
    | Literal["default", "performance_first", "memory_first", "compile_time_first"]
)
ConfigKey = Literal["EXECUTOR", "GRAPH_DOT_DUMP", "NUM_THREADS", "PROFILING_MODE", "USE_SCHEDULER"]


@dataclass(slots=True)
class TrainInfo:
    """How to train.

    Attributes:
        learning_rate, batch_size: The size of each step, and the rows that it takes.
        loss, reduction: What to minimize, and how a batch's losses are combined.
        optimizer: How the weights are updated.
        trainable_ops: How many operators to train, from the model's end. -1 is all of them.
    """

    __module__ = "asyncnnfw.nnfw"

    learning_rate: float = 0.001
    batch_size: int = 1
    loss: Loss | Literal["mean_squared_error", "mse", "categorical_crossentropy"] = Loss.MSE
    reduction: Reduction | Literal["sum_over_batch_size", "mean", "sum"] = Reduction.MEAN
    optimizer: Optimizer | Literal["sgd", "adam"] = Optimizer.SGD
    trainable_ops: int = -1


def checked_fields(info: TrainInfo) -> dict[str, Any]:
    require(isinstance(info, TrainInfo), "info", info, "a TrainInfo")
    rate, count = info.learning_rate, info.trainable_ops
    is_rate = isinstance(rate, numbers.Real) and 1e-37 < float(rate) < 1e37
    require(is_rate, "learning_rate", rate, "a positive number")
    is_count = isinstance(count, numbers.Integral) and -1 <= int(count) < 2**31
    require(is_count, "trainable_ops", count, "-1 for all, or a number of last operators")
    return {
        "learning_rate": float(rate),
        "batch_size": count_of("batch_size", info.batch_size),
        "loss": Loss.parse(info.loss),
        "reduction": Reduction.parse(info.reduction),
        "optimizer": Optimizer.parse(info.optimizer),
        "trainable_ops": int(count),
    }


def count_of(name: str, value: object) -> int:
    require(whole(name, value) < 2**31, name, value, "under 2**31")
    return whole(name, value)


def c_string(name: str, value: object) -> bytes:
    if not isinstance(value, str | os.PathLike) or b"\0" in (encoded := os.fsencode(value)):
        raise InputError(f"{name} must be a string with no NUL in it, got {value!r}")
    require(bool(encoded), name, value, "a string that is not empty")
    return encoded


def c_path(path: object) -> bytes:
    """Makes it absolute, because onert may use it after the working directory has changed."""
    return os.path.abspath(c_string("path", path))  # noqa: PTH100 (it is bytes)
