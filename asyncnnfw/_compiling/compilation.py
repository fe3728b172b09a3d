from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Compilation:
    """What `compile_model` wrote.

    Attributes:
        path: The file to give to `open_session`.
        parts: A second file, which must stay beside `path`.
        size: The bytes in both files.
        engine: The engine that compiled it.
        batch_sizes: The sizes that were compiled. Empty if it takes any size, or does not batch.
        lengths: What requests are padded up to. Any other length is compiled when it is needed.
    """

    __module__ = "asyncnnfw"

    path: Path
    parts: Path
    size: int
    engine: str
    batch_sizes: tuple[int, ...]
    lengths: tuple[int, ...]
