from collections.abc import Callable, Sequence

from asyncnnfw._engines.model import Model
from asyncnnfw._tensors.arrays import TensorSpec
from asyncnnfw._tensors.dtypes import Array

class RunningCode:
    def __enter__(self) -> None: ...
    def __exit__(self, *_error: object) -> None: ...

class FunctionModel(Model):
    def __init__(
        self,
        function: Callable[[Sequence[Array]], Sequence[Array]],
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
    ) -> None: ...
