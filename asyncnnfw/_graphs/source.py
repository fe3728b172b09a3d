"""Reads a model from a file, a folder or bytes, and tells its format. All of it blocks."""

import json
import os
import re
import shutil
import stat
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from asyncnnfw._errors import InputError, ModelError
from asyncnnfw._graphs.blob import Blob

ModelLike: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

_HEAD = 4096  # Every format shows itself within this many bytes.
_IDENTIFIERS = {b"TFL3": "tflite", b"CIR0": "circle", b"ORTM": "onnx"}
_MARKUP = rb"(?:\xef\xbb\xbf)?\s*<"
_IR = re.compile(rb"(?=%s).*?<net[\s>]" % _MARKUP, re.DOTALL)
# ONNX has no magic number, but it begins with its version, and then another field of ModelProto.
_ONNX = re.compile(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42\x72]")
_MISTAKES = {
    rb"\Z": "is empty; download or export it again",
    rb"version https://git-lfs": "is a Git LFS pointer, not the model; run `git lfs pull`",
    _MARKUP + rb"[!?a-zA-Z]": "is an HTML or XML page, not a model; download the raw file again",
    rb"PK\x03\x04|\x1f\x8b\x08": "is an archive, not a model; unpack it, or export it to ONNX",
}
_EXPECTED = {".tflite": "a TFLite model", ".circle": "a circle model", ".xml": "OpenVINO IR"}


@dataclass(frozen=True)
class ModelSource:
    """A private copy of a model. See ModelSpec in csrc/engines/engine.h.

    For an nnpackage, the folder at ``path`` lasts only as long as this object.
    """

    format: str
    blob: Blob
    path: str
    label: str
    """The model as messages name it: its quoted path, or "the model given as bytes"."""

    @property
    def size(self) -> int:
        """In bytes."""
        return self.blob.size


def read_model(model: ModelLike) -> ModelSource:
    """Raises ModelError for what cannot be read, or is plainly no model."""
    if not isinstance(model, str | os.PathLike):
        return _read_bytes(model)
    name = os.fsdecode(model)
    # Links stay unresolved, because weight files sit beside the link and not beside its target.
    path, label = Path(name).absolute(), repr(name)
    if os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises where it may not look)
        return _read_package(path, label)
    data = read_file(path, label)
    return ModelSource(_format(data[:_HEAD], path.suffix, label), Blob(data), str(path), label)


def _read_bytes(model: bytes | bytearray | memoryview) -> ModelSource:
    try:
        view = memoryview(model)
    except TypeError:
        raise InputError(
            f"model must be a path or the file's bytes, got {type(model).__name__}"
        ) from None
    data = view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()
    label = "the model given as bytes"
    return ModelSource(_format(bytes(data[:_HEAD]), "", label), Blob(data), "", label)


def read_file(path: Path, label: str) -> bytes:
    try:
        # Opening a FIFO would wait for a writer, and a device may never end.
        if not stat.S_ISREG(path.stat().st_mode):
            raise ModelError(f"{label} is not a regular file; give a model's path, or its bytes")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {label}: {getattr(error, 'strerror', error)}") from error


def _format(head: bytes, extension: str, label: str) -> str:
    if head[4:8] in _IDENTIFIERS:
        return _IDENTIFIERS[head[4:8]]
    if _IR.match(head):
        return "ir"
    for pattern, mistake in _MISTAKES.items():
        if re.match(pattern, head):
            raise ModelError(f"{label} {mistake}")
    extension = extension.lower()
    if extension == ".onnx" or (extension not in _EXPECTED and _ONNX.match(head)):
        return "onnx"
    expected = _EXPECTED.get(extension, "a TFLite, circle, ONNX or OpenVINO IR model")
    raise ModelError(
        f"{label} is not {expected}: it begins with {head[:16]!r}; "
        "it is corrupt, or in a format that must be converted first"
    )


def _read_package(folder: Path, label: str) -> ModelSource:
    """Copies what onert will read of an nnpackage, under plain names of our own."""
    manifest = _read_manifest(folder, label)
    files: dict[str, bytes] = {}
    types = []
    for index, name in enumerate(manifest["models"]):
        member = f"{name!r} in {label}"
        data = read_file(folder / name, member)
        # A model compiled for an NPU has no identifier, and onert's plug-in must judge it.
        kind = "tvn" if name.lower().endswith(".tvn") else _format(data[:_HEAD], "", member)
        if kind in ("onnx", "ir"):
            raise ModelError(f"{member} is not TFLite or circle; open that file by its own path")
        files[f"model{index}.{kind}"] = data
        types.append(kind)
    manifest |= {"models": list(files), "model-types": types}
    # onert reads only the first configuration file, and would keep a BOM or CR in a setting.
    if config := next(iter(manifest.pop("configs", [])), ""):
        text = read_file(folder / "metadata" / config, f"{config!r} in {label}")
        files["metadata/config.cfg"] = (
            text.decode("utf-8-sig", "replace").replace("\r", "").encode()
        )
        manifest["configs"] = ["config.cfg"]
    files["metadata/MANIFEST"] = json.dumps(manifest).encode()

    blob = Blob(files[manifest["models"][0]])
    try:
        source = ModelSource("nnpackage", blob, tempfile.mkdtemp(prefix="asyncnnfw-"), label)
        weakref.finalize(source, remove_folder, source.path, os.getpid())
        Path(source.path, "metadata").mkdir()
        for name, data in files.items():
            Path(source.path, name).write_bytes(data)
    except OSError as error:
        raise ModelError(
            f"cannot make a private copy of {label}: {error}; set TMPDIR to a folder with room"
        ) from error
    return source


def _read_manifest(folder: Path, label: str) -> dict[str, Any]:
    path, member = folder / "metadata" / "MANIFEST", f"the MANIFEST of {label}"
    if os.access(folder, os.X_OK) and not os.path.lexists(path):
        raise ModelError(
            f"{label} is a folder with no metadata/MANIFEST, so it is not an nnpackage; "
            "give the path of the model file"
        )
    try:
        manifest = json.loads(read_file(path, member))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{member} is not valid JSON: {error}") from None
    if not isinstance(manifest, dict) or not manifest.get("models"):
        raise ModelError(f'{member} names no model; it needs "models": ["model.tflite"]')
    for key in "models", "configs":
        names = manifest.get(key, [])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ModelError(f"{member} needs a list of file names as {key!r}, got {names!r}")
    return manifest


def remove_folder(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave its parent's copy alone.
        shutil.rmtree(folder, ignore_errors=True)
