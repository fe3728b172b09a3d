"""The inputs of past runs, kept to calibrate a quantizer with."""

import numpy as np

from asyncnnfw._tensors.dtypes import Array
from asyncnnfw.nnfw._io_tensors import IOTensors

_MOST_BYTES = 256 << 20
_MOST_REQUESTS = 10_000


class Recording:
    """Owns copies of one signature's inputs. Past its limits it only counts the runs."""

    def __init__(self) -> None:
        self.wanted = False
        """Whether to record even the runs that dump no ranges."""
        self._signature = ""
        self.clear()

    def clear(self) -> None:
        self.runs = 0
        self._requests: list[list[Array]] = []
        self._bytes = 0

    def requests_for(self, tensors: IOTensors) -> list[list[Array]]:
        return self._requests if tensors.signature.name == self._signature else []

    def add(self, tensors: IOTensors) -> None:
        """Keeps the bound inputs, in the model's own layout, unless they would spoil a range."""
        if tensors.signature.name != self._signature:
            self._signature = tensors.signature.name
            self.clear()
        inputs = tensors.bound_inputs("set_input")
        if not all(np.isfinite(array).all() for array in inputs):
            return
        self.runs += 1
        size = sum(array.nbytes for array in inputs)
        full = self._bytes + size > _MOST_BYTES or len(self._requests) == _MOST_REQUESTS
        if not (full and self._requests):
            self._bytes += size
            self._requests.append(
                [
                    (np.moveaxis(array, 1, -1) if tensor.channels_first else array).copy()
                    for tensor, array in zip(tensors.inputs, inputs, strict=True)
                ]
            )
