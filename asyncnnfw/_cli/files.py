"""Requests from, and outputs to, NumPy's files. Pickle is never read or written."""

import io
import os
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from asyncnnfw import InputError, Outputs
from asyncnnfw._tensors.dtypes import Array, is_bfloat16, is_text
from asyncnnfw._tensors.text import as_strings

Request = list[Array] | dict[str, Array]


def split_name(argument: str) -> tuple[str | None, Path]:
    """Reads NAME=PATH or PATH. A file that exists wins, because a path can hold `=` too."""
    name, equals, path = argument.partition("=")
    if not equals or Path(argument).exists():
        return None, Path(argument)
    # A shell may leave the ~ after `=` unexpanded.
    return name, Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises for an unknown user)


def read_request(arguments: Sequence[str]) -> Request:
    pairs = [pair for argument in arguments for pair in _read(*split_name(argument))]
    named = {name: array for name, array in pairs if name is not None}
    if not named:
        return [array for _, array in pairs]
    if len(named) < len(pairs):
        names = [name or "(no name)" for name, _ in pairs]
        raise InputError(f"name every input once, or none of them; got {', '.join(names)}")
    return named


def _seekable(path: Path) -> BinaryIO:
    """NumPy and zipfile both seek, which a pipe cannot do."""
    if path.is_file() and str(path) != "-":
        return path.open("rb")
    return io.BytesIO(sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes())


def _read(name: str | None, path: Path) -> list[tuple[str | None, Array]]:
    with _seekable(path) as file:
        try:
            head = file.read(len(np.lib.format.MAGIC_PREFIX))
            file.seek(0)
            if head == np.lib.format.MAGIC_PREFIX:
                return [(name, np.lib.format.read_array(file, allow_pickle=False))]
            with zipfile.ZipFile(file) as archive:
                arrays = {
                    member.removesuffix(".npy"): np.lib.format.read_array(
                        archive.open(member), allow_pickle=False
                    )
                    for member in archive.namelist()
                }
        except Exception as error:  # A damaged file raises errors of a dozen unrelated types.
            raise InputError(
                f"{str(path)!r} is not a .npy or .npz of numbers or str: {error}"
            ) from None
    if name is not None:
        raise InputError(f"{str(path)!r} names its own arrays; leave out '{name}='")
    unnamed = list(arrays) == [f"arr_{i}" for i in range(len(arrays))]  # as np.savez(f, a, b) does
    return [(None if unnamed else key, array) for key, array in arrays.items()]


def check_destination(path: Path, outputs: int) -> None:
    if path.suffix not in (".npy", ".npz"):
        raise InputError(f"--output must end in .npy or .npz, got {str(path)!r}")
    if path.suffix == ".npy" and outputs != 1:
        raise InputError(f"a .npy file holds one array, and the model has {outputs}; use .npz")


def _storable(array: Array) -> Array:
    """Without pickle, the format holds neither objects nor bfloat16."""
    if is_text(array.dtype):
        return np.array(as_strings(array), str).reshape(array.shape)
    return array.astype(np.float32) if is_bfloat16(array.dtype) else array


def write_outputs(path: Path, outputs: Outputs) -> None:
    if path.suffix == ".npy":
        np.save(path, _storable(outputs[0]), allow_pickle=False)
        return
    # np.savez takes names as keywords, so an output called "file" would clash with its own.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _storable(array), allow_pickle=False)
