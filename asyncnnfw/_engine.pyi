from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from asyncnnfw._dtypes import Array

class TensorSpec(NamedTuple):
    name: str
    alias: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    scale: float
    zero_point: int

def backends(engine: str, settings: Mapping[str, str]) -> list[tuple[str, str]]: ...
def survey_onnx(blob: Blob) -> tuple[bool, dict[str, list[str] | None]]: ...

class Blob:
    size: int
    def __init__(self, data: bytes | bytearray | memoryview) -> None: ...
    def fileno(self) -> int: ...

class Model:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    stored_inputs: tuple[TensorSpec, ...]
    stored_outputs: tuple[TensorSpec, ...]
    signatures: tuple[str, ...]
    notes: tuple[str, ...]
    reshaping: Literal["cheap", "cached", "costly"]
    def __init__(
        self,
        engine: str,
        blob: Blob,
        format: str,
        settings: Mapping[str, str],
        *,
        path: str = "",
        signature: str = "",
        threads: int = 1,
        runners: int = 1,
        float_io: bool = False,
    ) -> None: ...

class Runner:
    seconds: float
    def __init__(self, model: Model) -> None: ...
    def run(self, arrays: Sequence[Array]) -> list[Array]: ...
