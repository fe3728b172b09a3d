from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from asyncnnfw._runtime.jobs import Watcher
from asyncnnfw._tensors.dtypes import Array

Sample: TypeAlias = Mapping[str, Array]
"""A request that fits the file as it stands: its inputs in order, and then any optional ones."""
Scheme: TypeAlias = Literal["int8", "uint8", "weights"]
""""uint8" and "weights" are for onert, and so for TFLite alone. "weights" needs no samples."""
Form: TypeAlias = Literal["static", "static-layers", "per-row", "per-row-partial"]
"""From the boldest to the gentlest. `Quantization.form` describes them."""

ONNX_QUANTIZED = ("DequantizeLinear", "QLinear", "MatMulInteger", "ConvInteger", "MatMulNBits")
ALREADY_QUANTIZED = "it is quantized already; give the float model that it was made from"
NOTHING_TO_QUANTIZE = (
    "it has no float operator that the quantizer knows, outside any branches and loops; "
    "serve it as it is"
)


@dataclass(frozen=True)
class Task:
    format: str
    source: Path
    target: Path
    samples: Sequence[Sample]
    scheme: Scheme
    signature: str | None
    form: Form

    def calibration(self, step: Watcher) -> Iterator[Sample]:
        for done, sample in enumerate(self.samples):
            step("Calibrating", done, len(self.samples))
            yield sample
        step("Quantizing", 0, None)
