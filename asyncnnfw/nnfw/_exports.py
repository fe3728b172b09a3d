"""Writing and checking the files that training exports."""

import contextlib
import os
import secrets
import shutil
import struct
from collections.abc import Callable
from pathlib import Path

from asyncnnfw._errors import InferenceError, InputError, ModelError
from asyncnnfw._graphs.blob import Blob
from asyncnnfw._options import require
from asyncnnfw.nnfw._signature import SignatureInfo
from asyncnnfw.nnfw._values import PathLike, c_path

# The header holds the magic number with the version, the offsets of the optimizer's two sections
# and of the footer, and the number of tensors.
_CHECKPOINT_HEADER = struct.Struct("<4s4I")
_CHECKPOINT_FOOTER_BYTES = 8


def checkpoint_tables(checkpoint: bytes) -> list[bytes]:
    """The header and each section's offsets, which fix every tensor's size. Empty if damaged."""
    start = _CHECKPOINT_HEADER.size
    if len(checkpoint) < start:
        return []
    _, first, second, footer, count = _CHECKPOINT_HEADER.unpack_from(checkpoint)
    if len(checkpoint) != footer + _CHECKPOINT_FOOTER_BYTES:
        return []
    sections = [offset for offset in (start, first, second) if 0 < offset < footer]
    return [checkpoint[:start], *(checkpoint[offset : offset + 4 * count] for offset in sections)]


def is_whole_checkpoint(data: bytes) -> bool:
    return bool(checkpoint_tables(data))


def is_whole_model(data: bytes) -> bool:
    with contextlib.suppress(ModelError):
        SignatureInfo(Blob(data))
        return True
    return False


def export(
    path: PathLike, write: Callable[[bytes], None], is_whole: Callable[[bytes], bool]
) -> None:
    """Has onert write a file beside the target, and renames it over the target if it is whole.

    Left to itself, onert overwrites the target even when it fails, and ignores a full disk.
    """
    target = Path(os.fsdecode(os.path.realpath(c_path(path))))
    partial = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        require(target.is_file() or not target.exists(), "path", path, "that of a regular file")
        with partial.open("x+b") as file:
            try:
                if target.exists():
                    shutil.copymode(target, partial)
                write(bytes(partial))
                if not is_whole(file.read()):
                    raise InferenceError(f"onert wrote only part of {str(target)!r}; disk full?")
                os.fsync(file.fileno())
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {str(target)!r}: {error.strerror}") from error
