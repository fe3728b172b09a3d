"""The result of `compile_model`."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Compilation:
    """What `compile_model` wrote."""

    __module__ = "asyncnnfw"

    path: Path
    parts: Path
    """The file that must stay beside `path`."""
    size: int
    """The bytes in both."""
    engine: str
    batch_sizes: tuple[int, ...]
    """Empty if the compiled form takes any size, or does not batch."""
    lengths: tuple[int, ...]
    """Those that requests are padded up to. Any other is compiled when a request needs it."""
