from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from asyncnnfw._models.source import ModelSource
from asyncnnfw._tensors.arrays import TensorSpec
from asyncnnfw._tensors.dtypes import Array

def backends(engine: str, settings: Mapping[str, str]) -> list[tuple[str, str]]: ...
def release_free_memory() -> None: ...

class Launch(NamedTuple):
    program: bytes
    step_seconds: float
    run_seconds: float
    grace_seconds: float

class Model:
    isolation: Literal["process", "thread"]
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
        launch: Launch | None = None,
        signature: str = "",
        threads: int = 1,
        runners: int = 1,
        float_io: bool = False,
    ) -> None: ...
    def runner(self) -> Runner: ...
    def close(self) -> None: ...

class Runner:
    seconds: float
    isolation: Literal["process", "thread"]
    def close(self) -> None: ...
    def run(self, arrays: Sequence[Array]) -> list[Array]: ...
