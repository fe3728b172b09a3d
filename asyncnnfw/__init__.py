"""Native inference behind ``await session.run(inputs)``."""

import importlib as _importlib
import typing as _typing

from asyncnnfw import _old_pickles as _old_pickles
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
from asyncnnfw._session import Session, SessionOpener, open_session
from asyncnnfw._streaming.pipeline import pipeline
from asyncnnfw._streaming.sequence import Sequence
from asyncnnfw._streaming.stage import Stage
from asyncnnfw._tensors.info import TensorInfo
from asyncnnfw._tensors.outputs import Outputs
from asyncnnfw._tensors.tensor import Tensor
from asyncnnfw._tensors.timing import Timing

if _typing.TYPE_CHECKING:
    from asyncnnfw._compiling.compilation import Compilation
    from asyncnnfw._compiling.compile import compile_model
    from asyncnnfw._compiling.export import export
    from asyncnnfw._compiling.quantizing.quantize import Quantization, quantize
    from asyncnnfw._engines.devices import DeviceInfo, devices
    from asyncnnfw._generation.generator import Generator, GeneratorOpener, open_generator
    from asyncnnfw._generation.stream import TokenStream
    from asyncnnfw._generation.values import Generation, GeneratorStats, Token
    from asyncnnfw._runtime.stats import DeviceStats, Histogram, Stats
    from asyncnnfw._text.embedder import Embedder, EmbedderOpener, open_embedder
    from asyncnnfw._text.reranker import Reranker, RerankerOpener, open_reranker
    from asyncnnfw._tuning.race import tune
    from asyncnnfw._tuning.results import Trial, Tuning

    __version__: str
else:
    # These are imported on first use, because together they would make importing much slower.
    _LATER = {
        "_compiling.quantizing.quantize": ("Quantization", "quantize"),
        "_compiling.compilation": ("Compilation",),
        "_compiling.compile": ("compile_model",),
        "_compiling.export": ("export",),
        "_engines.devices": ("DeviceInfo", "devices"),
        "_generation.generator": ("Generator", "GeneratorOpener", "open_generator"),
        "_generation.stream": ("TokenStream",),
        "_generation.values": ("Generation", "GeneratorStats", "Token"),
        "_runtime.stats": ("DeviceStats", "Histogram", "Stats"),
        "_text.embedder": ("Embedder", "EmbedderOpener", "open_embedder"),
        "_text.reranker": ("Reranker", "RerankerOpener", "open_reranker"),
        "_tuning.race": ("tune",),
        "_tuning.results": ("Trial", "Tuning"),
    }

    def __getattr__(name):
        if name in ("nnfw", "sync"):
            return _importlib.import_module(f"{__name__}.{name}")
        if name == "__version__":
            return _importlib.import_module("importlib.metadata").version(__name__)
        for module, names in _LATER.items():
            if name in names:
                return getattr(_importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return [*{*globals(), *__all__}]


__all__ = [
    "BatchPolicy",
    "Batching",
    "ClosedError",
    "Compilation",
    "DeadlineError",
    "DeviceInfo",
    "DeviceStats",
    "Embedder",
    "EmbedderOpener",
    "Error",
    "Generation",
    "Generator",
    "GeneratorOpener",
    "GeneratorStats",
    "Histogram",
    "InferenceError",
    "InputError",
    "ModelError",
    "Outputs",
    "Quantization",
    "QueueFullError",
    "Reranker",
    "RerankerOpener",
    "Sequence",
    "Session",
    "SessionOpener",
    "Stage",
    "StateError",
    "Stats",
    "Tensor",
    "TensorInfo",
    "Timing",
    "Token",
    "TokenStream",
    "Trial",
    "Tuning",
    "UnsupportedError",
    "compile_model",
    "devices",
    "export",
    "open_embedder",
    "open_generator",
    "open_reranker",
    "open_session",
    "pipeline",
    "quantize",
    "tune",
]
