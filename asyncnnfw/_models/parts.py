"""The two files that `compile_model` writes.

The first is the engine's own, for one shape. The second, its *parts*, is a zip archive with the
other shapes, the model that they were made from, and a record of what the trials found. The model
describes the inputs and outputs, serves on the CPU, and is compiled for any shape that is lacking.
"""

import json
import os
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncnnfw._errors import ModelError

SHAPES = "asyncnnfw-shapes"
"""The folder, among the model's own files, that holds the engine's file for each shape."""

_VERSION = 1
_RECORD, _MODEL, _WEIGHTS, _FILES = "record.json", "model", "weights", "files/"


@dataclass(frozen=True)
class Parts:
    path: Path
    record: Mapping[str, Any]
    first: Path
    """A private copy of the file that the user named."""


def parts_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.parts")


def find_parts(path: Path) -> Path | None:
    beside = (parts_of(each) for each in (path, Path(os.path.realpath(path))))
    return next(filter(os.path.isfile, beside), None)


def remove_parts(path: Path) -> None:
    """Removes the parts of a file that was replaced, as the new model would not open by them."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(parts_of(path)) as archive:
        if {_RECORD, _MODEL} <= set(archive.namelist()):
            parts_of(path).unlink()


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while piece := file.read(1 << 18):
            total = zlib.crc32(piece, total)
    return total


class PartsWriter(zipfile.ZipFile):
    def __init__(self, path: Path) -> None:
        super().__init__(parts_of(path), "w", strict_timestamps=False)
        self._path = path

    def add_model(self, model: memoryview, weights: memoryview, folder: Path | None) -> None:
        self.writestr(_MODEL, model)
        self.writestr(_WEIGHTS, weights)
        for file in folder.rglob("*") if folder else ():
            if (name := file.relative_to(folder or "")).parts[0] != SHAPES:
                self.write(file, f"{_FILES}{name}")

    def finish(self, forms: Sequence[Path], record: Mapping[str, Any]) -> None:
        """The first of the engine's files becomes the one that the user names."""
        for form in forms[1:]:
            self.write(form, f"{_FILES}{SHAPES}/{form.name}")
        forms[0].rename(self._path)
        own = {"version": _VERSION, "first": int(forms[0].name), "checksum": checksum(self._path)}
        self.writestr(_RECORD, json.dumps({**record, **own}))


@contextmanager
def reading_parts(path: Path) -> Iterator[None]:
    """A damaged file raises errors of a dozen unrelated types, which become a ModelError."""
    try:
        yield
    except (ModelError, MemoryError, OSError):
        raise
    except Exception as error:
        raise ModelError(f"{str(path)!r} is damaged ({error!r:.200}); compile it again") from None


def unpack(path: Path, first: Path, folder: Path, label: str) -> tuple[Parts, bytes, bytes]:
    """Puts the files in the folder. Also returns the model, and its weights if it is IR."""
    with reading_parts(path), zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > path.stat().st_size:
            raise ValueError("it claims to hold more than its own size")
        record = json.loads(archive.read(_RECORD))
        if record["version"] != _VERSION:
            raise ModelError(f"{label} was compiled by a later asyncnnfw; compile it again")
        (folder / SHAPES).mkdir()
        shutil.copyfile(first, copy := folder / SHAPES / f"{record['first']:d}")
        if checksum(copy) != record["checksum"]:
            raise ModelError(
                f"{label} is damaged, or is not the file that {str(path)!r} was written with; "
                "compile it again, or if it is another model, delete that file"
            )
        for member in archive.infolist():
            if member.filename.startswith(_FILES):
                member.filename = member.filename.removeprefix(_FILES)
                archive.extract(member, folder)
        return Parts(path, record, copy), archive.read(_MODEL), archive.read(_WEIGHTS)
