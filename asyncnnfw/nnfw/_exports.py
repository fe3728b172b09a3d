"""Writing and checking the files that training exports."""

import contextlib
import os
import struct
from collections.abc import Callable

from asyncnnfw._compiling.files import whole_files
from asyncnnfw._errors import InferenceError, ModelError
from asyncnnfw._models.blob import Blob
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
    name = os.fsdecode(c_path(path))
    with whole_files(name) as file:
        file.touch()
        write(bytes(file))
        if not is_whole(file.read_bytes()):
            raise InferenceError(f"onert wrote only part of {name!r}; disk full?")
