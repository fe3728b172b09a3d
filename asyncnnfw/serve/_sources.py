"""Reads what a spec names, and hashes the very bytes that will be loaded. All of it blocks."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from asyncnnfw import InputError, ModelError
from asyncnnfw._generation.folder import ModelFolder
from asyncnnfw._models.blob import weight_files
from asyncnnfw._models.source import mapped, private_copy, read_file, read_model
from asyncnnfw.serve._functions import Handler
from asyncnnfw.serve._specs import FunctionSpec, SessionSpec

Hashes = dict[str, str]


def read_session(spec: SessionSpec) -> tuple[Any, Hashes]:
    """For `open_session`, a private copy that no later change to the files can affect."""
    if spec.options.get("engine") == "torch" and not spec.path.is_dir():
        data = read_file(spec.path, repr(str(spec.path)))
        return data, {"sha256": hashlib.sha256(data).hexdigest()}
    source = read_model(spec.path)
    if source.parts:
        return source, {
            "sha256": hash_of([source.parts.first]),
            "weights_sha256": hash_of([source.parts.path]),
        }
    hashes = {"sha256": hashlib.sha256(mapped(source.blob)).hexdigest()}
    if source.weights:
        hashes["weights_sha256"] = hashlib.sha256(mapped(source.weights)).hexdigest()
    elif source.folder:
        hashes["weights_sha256"] = hash_of(sorted(source.folder.path.rglob("*")))
    return source, hashes


def is_generator_folder(model: Any) -> bool:
    """Whether it has a language model's files, and is no nnpackage."""

    def has(*names: str) -> bool:
        is_path = isinstance(model, str | os.PathLike)
        return is_path and any(os.path.lexists(Path(model, name)) for name in names)

    return has("tokenizer.json", "genai_config.json") and not has("metadata/MANIFEST")


def generator_files(path: Path) -> list[Path]:
    """Each file that a generator may read, with its ONNX file first."""
    folder = ModelFolder.read(path)
    model = folder.model_file
    files = [model, *folder.path.glob("*.json"), *folder.path.glob("*.jinja")]
    # A mapping of the file itself would kill us if it were truncated meanwhile.
    copy = private_copy([read_file(model, repr(str(model)))], "onnx")
    with suppress(ModelError):  # Opening will say what is wrong with it.
        files += (model.parent / name for name in weight_files(copy, "onnx"))
    return list(filter(Path.is_file, dict.fromkeys(files)))


def stamps_of(files: Iterable[Path]) -> list[tuple[int, ...]]:
    """What changes when a file is written or replaced."""
    return [(s.st_ino, s.st_size, s.st_mtime_ns) for s in map(Path.stat, files)]


def hash_generator(files: Sequence[Path]) -> Hashes:
    return {"sha256": hash_of(files[:1]), "files_sha256": hash_of(sorted(files))}


def hash_of(paths: Iterable[Path]) -> str:
    """Of the files' contents, joined."""
    digest = hashlib.sha256()
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


class Modules:
    """The modules that hold the user's functions. One runs again when its file has changed."""

    def __init__(self) -> None:
        self._hashes: dict[str, str] = {}

    def read_function(self, spec: FunctionSpec) -> tuple[Handler, Hashes]:
        try:
            module = self._import(spec)
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [f for f in frames if Path(f.filename).is_relative_to(spec.folder)]
            place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
            raise InputError(
                f"call cannot import {spec.module!r}: {type(error).__name__}: {error}{place}"
            ) from None
        try:
            handler: Handler = functools.reduce(getattr, spec.attribute.split("."), module)  # type: ignore[assignment]
            inspect.signature(handler).bind({}, {})
        except (AttributeError, TypeError, ValueError) as error:
            fault = str(error)
        else:
            if any(map(inspect.iscoroutinefunction, [handler, type(handler).__call__])):
                return handler, {"sha256": self._hashes[spec.module]}
            fault = "this one is not async"
        raise InputError(f"call must name an `async def {spec.attribute}(inputs, models)`: {fault}")

    def _import(self, spec: FunctionSpec) -> ModuleType:
        if str(spec.folder) not in sys.path:
            sys.path.insert(0, str(spec.folder))
        importlib.invalidate_caches()
        found = importlib.util.find_spec(spec.module)
        if not (found and found.origin and found.origin.endswith(".py")):
            raise ModuleNotFoundError(f"no such .py file is installed, or in {str(spec.folder)!r}")
        code = Path(found.origin).read_bytes()
        digest = hashlib.sha256(code).hexdigest()
        changed = self._hashes.get(spec.module, digest) != digest
        if changed or spec.module not in sys.modules:
            _run_module(found, code)
        self._hashes[spec.module] = digest
        return sys.modules[spec.module]


def _run_module(found: ModuleSpec, code: bytes) -> None:
    """`importlib.reload` would change the globals of calls under way, and may use a stale .pyc."""
    old = sys.modules.get(found.name)
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    try:
        exec(compile(code, str(found.origin), "exec"), vars(module))
    except BaseException:
        del sys.modules[found.name]
        if old:
            sys.modules[found.name] = old
        raise
