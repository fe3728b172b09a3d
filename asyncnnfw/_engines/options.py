import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from asyncnnfw._errors import InputError

COMMON = frozenset({"accept_mismatch"})
"""The keys that every engine takes. They are for the code that opens a session."""
FOR_NPUS = frozenset({"lengths", "software_npu"})
"""The keys of each engine that compiles for an NPU, whether or not it has a simulator."""


def own_options(options: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in options.items() if key not in COMMON}


def choice(options: Mapping[str, object], key: str, default: str, *others: str) -> str:
    value, allowed = options.get(key, default), (default, *others)
    if not isinstance(value, str) or value not in allowed:
        raise InputError(f"{key} must be one of {', '.join(map(repr, allowed))}, got {value!r}")
    return value


def flag(options: Mapping[str, object], key: str) -> bool:
    value = options.get(key, False)
    if not isinstance(value, bool):
        raise InputError(f"{key} must be True or False, got {value!r}")
    return value


def files(options: Mapping[str, object], key: str) -> list[Path]:
    value = options.get(key, ())
    listed: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    for path in listed:
        if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):  # noqa: PTH113
            raise InputError(f"{key} must be a list of files' paths, but {path!r} is not a file")
    return [Path(path).absolute() for path in listed]


def entries(options: Mapping[str, object], key: str) -> dict[str, str]:
    """Reads settings that are handed on to the engine as text."""
    value = options.get(key, {})
    if not isinstance(value, Mapping) or not all(
        isinstance(name, str) and isinstance(item, str | int) and "\0" not in f"{name}{item}"
        for name, item in value.items()
    ):
        raise InputError(f"{key} must map names to strings or integers, got {value!r}")
    return {name: item if isinstance(item, str) else f"{item:d}" for name, item in value.items()}
