import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from asyncnnfw._errors import InputError
from asyncnnfw._models.folders import PrivateFolder
from asyncnnfw._models.parts import parts_of, remove_parts
from asyncnnfw._models.source import ModelSource
from asyncnnfw._options import require


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a path with the target's name, in an empty folder beside the target.

    If the block ends well, each file in that folder moves beside the target, and the target itself
    goes last. Otherwise nothing changes. An OSError, here or in the block, becomes an InputError.
    """
    is_path = isinstance(path, str | os.PathLike) and "\0" not in os.fsdecode(path)
    require(is_path, "path", path, "a str or a Path")
    target = Path(os.path.realpath(os.fsdecode(path)))
    try:
        require(_may_replace(target), "path", path, "that of a regular file")
        folder = PrivateFolder(target.parent)
        try:
            yield folder.path / target.name
            others = [file for file in folder.path.iterdir() if file.name != target.name]
            _move([*others, folder.path / target.name], target.parent)
            if parts_of(folder.path / target.name) not in others:
                remove_parts(target)
        finally:
            folder.remove()
    except OSError as error:
        raise InputError(f"cannot write {str(target)!r}: {error.strerror or error}") from error


def refuse_weight_file(source: ModelSource, path: str | os.PathLike[str]) -> None:
    if os.path.realpath(path) in map(os.path.realpath, source.companions):
        raise InputError(f"{source.label} needs {os.fsdecode(path)!r}; write to another path")


def _may_replace(path: Path) -> bool:
    return path.is_file() or not path.exists()


def _move(files: list[Path], folder: Path) -> None:
    """Does everything that can fail before the first file moves."""
    for file in files:
        old = folder / file.name
        require(_may_replace(old), "what goes with the model", str(old), "a regular file")
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
        if old.exists():
            shutil.copymode(old, file)
    for file in files:
        file.replace(folder / file.name)
