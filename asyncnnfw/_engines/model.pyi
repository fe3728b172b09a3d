from collections.abc import Mapping, Sequence
from typing import Literal

from asyncnnfw._models.source import ModelSource
from asyncnnfw._tensors.arrays import TensorSpec
from asyncnnfw._tensors.dtypes import Array

def backends(engine: str, settings: Mapping[str, str]) -> list[tuple[str, str]]: ...
def release_free_memory() -> None: ...

class Model:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    optional_inputs: tuple[TensorSpec, ...]
    stored_inputs: tuple[TensorSpec, ...]
    stored_outputs: tuple[TensorSpec, ...]
    signatures: tuple[str, ...]
    notes: tuple[str, ...]
    reshaping: Literal["cheap", "cached", "costly"]
    def __init__(
        self,
        engine: str,
        source: ModelSource,
        settings: Mapping[str, str],
        *,
        signature: str = "",
        threads: int = 1,
        runners: int = 1,
        float_io: bool = False,
    ) -> None: ...
    def close(self) -> None: ...

class Runner:
    seconds: float
    def __init__(self, model: Model) -> None: ...
    def close(self) -> None: ...
    def run(self, arrays: Sequence[Array]) -> list[Array]: ...
