"""Shapes as `inspect` shows them, with the names that a file gives its dynamic axes."""

import contextlib
import mmap
from collections.abc import Callable
from pathlib import Path

from asyncnnfw import TensorInfo
from asyncnnfw._models.graph import Declared
from asyncnnfw._models.readers import onnx, ort
from asyncnnfw._models.source import is_ort


def declarations(path: str) -> Callable[[str], Declared | None]:
    """From a tensor's name to its declared shape. Only ONNX files name their axes."""
    # Any other file raises errors of a dozen unrelated types.
    with contextlib.suppress(Exception), Path(path).open("rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        read = ort.read if is_ort(data) else onnx.read
        return read(data).main.declared
    return lambda _: None


def shape_text(tensor: TensorInfo, declared: Declared | None) -> str:
    if tensor.shape is None:
        return "any"
    if not tensor.shape or declared is None or len(declared) != len(tensor.shape):
        return str(tensor.shape)
    pairs = zip(tensor.shape, declared, strict=True)
    sizes = [name if size is None and isinstance(name, str) else str(size) for size, name in pairs]
    return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"
