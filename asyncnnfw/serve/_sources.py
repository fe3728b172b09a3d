"""Reads and hashes the files that a spec names. Everything here blocks, so call it in a thread."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from asyncnnfw import Error, InputError, ModelError
from asyncnnfw._generation.folder import ModelFolder, read_json
from asyncnnfw._models.blob import Blob, weight_files
from asyncnnfw._models.hub import Repository, is_hub_name
from asyncnnfw._models.parts import find_parts
from asyncnnfw._models.source import mapped, private_copy, read_file, read_model
from asyncnnfw._opening.repositories import resolved
from asyncnnfw._runtime.jobs import Job
from asyncnnfw.serve._functions import Handler
from asyncnnfw.serve._specs import FunctionSpec, SessionSpec

_MANIFEST = "metadata/MANIFEST"
_ENCODER = re.compile("(Classification|MaskedLM|QuestionAnswering|(?<!LMHead)Model)$")
_USED = re.compile(r"\.(json|onnx|safetensors)")  # A log in a model's folder is no part of it.

Hashes = dict[str, str]  # A model's metadata reports these.
IsUnchanged = Callable[[], bool]
"""Hashes a model's files where they lie, and tells whether they are still those that were read."""


def read_session(spec: SessionSpec, job: Job | None = None) -> tuple[Any, Hashes, IsUnchanged]:
    """Reads the model's file, which for a Hugging Face repository may have to be made first."""
    path = Path(resolved(spec.path, job or Job()))
    source, hashes, is_unchanged = _read_session(path, spec.options.get("engine"))
    return source, hashes, lambda: resolved(spec.path, Job()) == path and is_unchanged()


def _read_session(path: Path, engine: str | None) -> tuple[Any, Hashes, IsUnchanged]:
    """Takes the one private copy that a session needs, and hashes that, as it cannot change."""
    if engine == "torch" and not path.is_dir():
        digest = hashlib.sha256(data := read_file(path, repr(str(path)))).hexdigest()
        return data, {"sha256": digest}, lambda: hash_of([path]) == digest
    package, parts = _hash_package(path), find_parts(path)
    parts_stamp = parts and _stamp(parts)
    source = read_model(path)
    model = hash_of([source.parts.first]) if source.parts else _hash_blob(source.blob)
    hashes, others = {"sha256": model}, sorted(set(source.companions))
    if source.parts:
        hashes["weights_sha256"] = hash_of([source.parts.path])
        if _stamp(source.parts.path) != parts_stamp:  # It was unpacked, so no copy could be hashed.
            raise changed_while_loading(source.parts.path)
    elif source.weights:
        hashes["weights_sha256"] = _hash_blob(source.weights)
    elif source.folder:
        hashes["weights_sha256"] = hash_of(sorted(source.folder.path.rglob("*")))

    def is_unchanged() -> bool:
        if package:
            return _hash_package(path) == package
        same_model = find_parts(path) in (None, *others) and hash_of([path]) == model
        return same_model and hash_of(others) == hashes.get("weights_sha256", hash_of([]))

    return source, hashes, is_unchanged


def changed_while_loading(path: Path | str) -> ModelError:
    return ModelError(f"{str(path)!r} changed while it was loading; try again")


def _stamp(file: Path) -> tuple[int, ...]:
    """Returns what changes when the file is written or replaced."""
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _hash_blob(blob: Blob) -> str:
    return hashlib.sha256(mapped(blob)).hexdigest()


def _hash_package(folder: Path) -> str | None:
    """Hashes an nnpackage's own files, which differ from the copy's in names and manifest."""
    with suppress(ModelError, OSError, KeyError, TypeError):  # `read_model` will say what is wrong.
        manifest = read_json(path := folder / _MANIFEST)
        configs = (path.parent / name for name in manifest.get("configs", ()))
        return hash_of([path, *(folder / name for name in manifest["models"]), *configs])
    return None


def is_generator_folder(model: Any) -> bool:
    """Tells whether a path or a hub name has a language model's files, and is not an nnpackage."""
    if is_hub_name(model):
        with suppress(Error):  # Opening will say what is wrong.
            if repository := Repository.of(model):
                return _generates(repository.inside((repository.chosen or "").rstrip("/")).file)
        return False
    if not isinstance(model, str | os.PathLike) or os.path.lexists(Path(model, _MANIFEST)):
        return False
    return _generates(
        lambda name: Path(model, name) if os.path.lexists(Path(model, name)) else None
    )


def _generates(file: Callable[[str], Path | None]) -> bool:
    if file("genai_config.json"):
        return True
    if not file("tokenizer.json") or file("modules.json"):
        return False
    with suppress(ModelError, LookupError, TypeError):
        if (config := file("config.json")) and not file("generation_config.json"):
            return not _ENCODER.search(read_json(config)["architectures"][0])
    return True


def default_name(model: str | os.PathLike[str]) -> str:
    """Returns the name of a model that was given none."""
    if is_hub_name(model):
        return re.split("[/@]", str(model).removeprefix("hf://").partition("/")[2])[0]
    path = Path(model).absolute()
    # The names of many folders have a dot, as in "1.5B".
    is_whole = is_generator_folder(path) or os.path.lexists(path / "config.json")
    return path.name if is_whole else path.stem


def read_generator(path: Path | str, job: Job) -> tuple[Hashes, IsUnchanged, Callable[[], bool]]:
    """Hashes a generator's files in place. The last result tells if they are untouched since.

    For a model that has to be exported, they are the files that the export is made from.
    """
    weights: list[Path] = []
    model = ModelFolder.read(path, job).model_file

    def files() -> list[Path]:
        folder = ModelFolder.read(path, Job())
        settings = *folder.path.glob("*.json"), *folder.path.glob("*.jinja")
        own = [folder.model_file] if folder.model_file else folder.originals[::-1]
        return list(filter(Path.is_file, dict.fromkeys([*own, *settings, *weights])))

    def stamps() -> dict[Path, tuple[int, ...]]:
        return {file: _stamp(file) for file in files()}

    def hashes() -> Hashes:
        listed = files()
        return {"sha256": hash_of(listed[:1]), "files_sha256": hash_of(sorted(listed))}

    first_stamps = stamps()
    if model:
        # This reads a copy, as a mapped file that is truncated would kill the server.
        copy = private_copy([read_file(model, repr(str(model)))], "onnx")
        with suppress(ModelError):  # Opening will say what is wrong with the file.
            weights += (model.parent / name for name in weight_files(copy, "onnx"))
    stamped, hashed = stamps() | first_stamps, hashes()
    return hashed, lambda: hashes() == hashed, lambda: stamps() == stamped


def encoder_version(model: Path | str) -> object:
    """Returns what changes along with an embedder's or a reranker's files."""
    if (repository := Repository.of(model)) is None:
        return None  # Opening will say what is wrong.
    if is_hub_name(model):  # The paths of its files name their commit.
        return [repository.file(name) for name in ("config.json", "modules.json")]
    return {name: _stamp(Path(model, name)) for name in filter(_USED.search, repository.names)}


def read_encoder(
    model: Path | str, version: object, files: Sequence[Path]
) -> tuple[Hashes, IsUnchanged]:
    """Hashes the files that were opened. `version` is what `encoder_version` gave before that."""
    graph = [file for file in files if file.suffix not in (".json", ".safetensors")]
    whole = hash_of(everything := sorted(set(files)))
    hashes = {"sha256": hash_of(graph[:1]), "files_sha256": whole}
    if encoder_version(model) != version:
        raise changed_while_loading(model)
    return hashes, lambda: encoder_version(model) == version and hash_of(everything) == whole


def hash_of(paths: Iterable[Path]) -> str:
    """Returns the SHA-256 of the files' joined contents, and skips any that is missing."""
    digest = hashlib.sha256()
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


class Modules:
    """Imports the modules that hold the user's functions, and runs one again if it has changed."""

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
    """Avoids `importlib.reload`, which changes running calls' globals and may use a stale .pyc."""
    old = sys.modules.get(found.name)
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    try:
        exec(compile(code, str(found.origin), "exec"), vars(module))
    except BaseException:
        del sys.modules[found.name]
        if old:
            sys.modules[found.name] = old
        raise
