from collections.abc import Sequence

from asyncnnfw._models.blob import Blob
from asyncnnfw._tensors.arrays import TensorSpec
from asyncnnfw._tensors.dtypes import Array

class SignatureInfo:
    name: str
    all_names: tuple[str, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    custom_operators: tuple[str, ...]
    is_first: bool
    is_chained: bool
    is_opaque: bool
    shapes_may_follow_data: bool
    has_dense_layer: bool
    has_convolution: bool
    def __init__(self, blob: Blob, package: str = "", name: str = "") -> None: ...
    def moved_first(self) -> Blob: ...
    def check_indices(self, arrays: Sequence[Array]) -> None: ...
