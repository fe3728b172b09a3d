"""Reads a model from a file, a folder or bytes, and tells its format. All of it blocks."""

import json
import mmap
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, Self, TypeAlias

from asyncnnfw._errors import InputError, ModelError
from asyncnnfw._models.blob import Blob, weight_files
from asyncnnfw._models.folders import PrivateFolder
from asyncnnfw._models.foreign import file_advice
from asyncnnfw._models.graph import ModelGraph
from asyncnnfw._models.parts import Parts, find_parts, unpack
from asyncnnfw._tensors.interface import Interface


class _ExportedProgram(Protocol):
    @property
    def graph_signature(self) -> object: ...


ModelFile: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview
ModelLike: TypeAlias = ModelFile | Callable[..., object] | _ExportedProgram

MODEL_FILE = (str, os.PathLike, bytes, bytearray, memoryview)
CODE = "code"  # The format of a function or a PyTorch model, whose source holds no bytes.

_HEAD = 4096  # Every format shows itself within this many bytes.
_LARGE = 8 << 20  # Bytes.
_IDENTIFIERS = {b"TFL3": "tflite", b"CIR0": "circle", b"ORTM": "onnx"}
_MARKUP = rb"(?:\xef\xbb\xbf)?\s*<"
_IR = re.compile(rb"(?=%s).*?<net[\s>]" % _MARKUP, re.DOTALL)
_IR_CONSTANT = b'type="Const"'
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
    """A private copy of all of a model's files. See ModelSpec in csrc/engines/engine.h.

    One that is made from another with ``dataclasses.replace`` shares the other's weight files.
    """

    format: str
    blob: Blob
    label: str
    """The model as messages name it: its quoted path, or "the model given as bytes"."""
    folder: PrivateFolder | None = None
    """Holds the weight files that the model names, or the whole of an nnpackage."""
    weights: Blob | None = None
    """The .bin file of OpenVINO IR."""
    interface: Interface = field(default_factory=Interface)
    parts: Parts | None = None
    """For a compiled model, the fields above describe the model that it was made from."""
    companions: Sequence[Path] = ()
    """The user's other files that were read with the one that they named."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """What the native adapter must be told about a rewritten model."""
    unguarded: str | None = None
    """An operator whose indices the engine does not check, and that could not be given a guard."""
    graphs: dict[str, ModelGraph] = field(default_factory=dict, init=False, compare=False)
    """The graphs that have been read so far, by signature."""

    @property
    def path(self) -> str:
        return str(self.folder.path) if self.folder else ""

    @property
    def file_kind(self) -> str:
        """The format, except that ONNX Runtime's own is ".ort", since it cannot be rewritten."""
        return ".ort" if is_ort(mapped(self.blob)) else self.format

    @property
    def size(self) -> int:
        in_memory = self.blob.size + (self.weights.size if self.weights else 0)
        return in_memory + (self.folder.size() if self.folder else 0)

    def release(self) -> None:
        """Empties the blobs now, whatever still refers to this. Engines keep what they need."""
        for blob in filter(None, (self.blob, self.weights)):
            blob.release()
        self.graphs.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """A traceback may keep this for long. So on failure its folder is removed now too."""
        self.release()
        if kind and self.folder:
            self.folder.remove()


def mapped(blob: Blob | None) -> memoryview:
    return memoryview(
        mmap.mmap(blob.fileno(), 0, prot=mmap.PROT_READ) if blob and blob.size else b""
    )


def is_ort(file: memoryview) -> bool:
    return bytes(file[4:8]) == b"ORTM"


def read_model(model: ModelLike) -> ModelSource:
    if isinstance(model, ModelSource):  # The server reads a model first, in order to hash it.
        return model
    if not isinstance(model, str | os.PathLike):
        return _read_bytes(model)
    name = os.fsdecode(model)
    # Links stay unresolved, because weight files sit beside the link and not beside its target.
    path, label = Path(name).absolute(), repr(name)
    if os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises where it may not look)
        return _read_package(path, label)
    with _reading(path, label), path.open("rb") as file:
        head = file.read(_HEAD)
    if parts := find_parts(path):
        return _read_compiled(path, parts, label)
    if advice := file_advice(head, name):
        raise ModelError(f"{label} {advice}")
    kind = _format(head, path.suffix, label)
    source = ModelSource(kind, _copy_file(path, label, kind), label)
    if kind == "ir" and _IR_CONSTANT in bytes(mapped(source.blob)):
        upper = path.with_suffix(".BIN")
        bin_file = upper if upper.exists() else path.with_suffix(".bin")
        weights = _copy_file(bin_file, repr(str(bin_file)), kind)
        return replace(source, weights=weights, companions=[bin_file])
    if names := _weight_files(source):
        folder = _copy_weights(names, path.parent, label)
        return replace(source, folder=folder, companions=[path.parent / name for name in names])
    return source


def _read_compiled(path: Path, beside: Path, label: str) -> ModelSource:
    with _reading(beside, repr(str(beside))):
        beside.open("rb").close()
    with _copying(label) as folder:
        try:
            parts, model, weights = unpack(beside, path, folder.path, label)
        except BaseException:
            folder.remove()
            raise
    kind = _format(model[:_HEAD], ".onnx", label)
    own_weights = private_copy([weights], kind) if weights else None
    blob = private_copy([model], kind)
    return ModelSource(kind, blob, label, folder, own_weights, parts=parts, companions=[beside])


def _read_bytes(model: Any) -> ModelSource:
    try:
        view = memoryview(model)
    except TypeError:
        raise InputError(
            f"model must be a path or the file's bytes, got {type(model).__name__}; a PyTorch "
            "model or a function will do too, such as an estimator's method model.predict"
        ) from None
    data = view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()
    label = "the model given as bytes"
    if advice := file_advice(bytes(data[:_HEAD]), None):
        raise ModelError(f"{label} {advice}")
    kind = _format(bytes(data[:_HEAD]), "", label)
    source = ModelSource(kind, private_copy([data], kind), label)
    if _weight_files(source) or (source.format == "ir" and _IR_CONSTANT in bytes(data)):
        raise ModelError(f"{label} keeps its weights in other files; open it by its path")
    return source


def private_copy(parts: Sequence[bytes | bytearray | memoryview], kind: str) -> Blob:
    """Joins the parts of a model's file.

    Engines copy an ONNX model's weights, and from then on its file is needed only to start a worker
    process. So a large one goes in the temporary folder if that has room, where it takes no memory.
    """
    if kind == "onnx" and sum(map(len, parts)) > _LARGE:
        with suppress(OSError), tempfile.TemporaryFile() as file:
            file.writelines(parts)
            file.flush()
            return Blob.of_file(file.fileno())
    return Blob(parts[0] if len(parts) == 1 else b"".join(parts))


def _copy_file(path: Path, label: str, kind: str) -> Blob:
    with _reading(path, label), path.open("rb") as file:
        if os.fstat(file.fileno()).st_size <= _LARGE:
            return Blob(file.read())
        if kind == "onnx":  # See `private_copy`. Copying in the kernel takes half the time.
            with suppress(OSError), tempfile.TemporaryFile() as copy:
                while os.sendfile(copy.fileno(), file.fileno(), None, 1 << 30):
                    pass
                return Blob.of_file(copy.fileno())
        # Only the system reads this mapping, so a file that shrinks is an error and not SIGBUS.
        # It is private because some FUSE mounts refuse shared ones.
        return Blob(memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)))


def read_file(path: Path, label: str) -> bytes:
    with _reading(path, label):
        return path.read_bytes()


@contextmanager
def _reading(path: Path, label: str) -> Iterator[None]:
    try:
        # Opening a FIFO would wait for a writer, and a device may never end.
        if not stat.S_ISREG(path.stat().st_mode):
            raise ModelError(f"{label} is not a regular file; give a model's path, or its bytes")
        yield
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {label}: {getattr(error, 'strerror', error)}") from error


@contextmanager
def _copying(label: str) -> Iterator[PrivateFolder]:
    try:
        yield PrivateFolder()
    except OSError as error:
        raise ModelError(
            f"cannot make a private copy of {label}: {error}; set TMPDIR to a folder with room"
        ) from error


def _weight_files(source: ModelSource) -> list[str]:
    """Returns none for a damaged file, so that the engine says what is wrong with it."""
    try:
        return weight_files(source.blob, source.format)
    except ModelError:
        return []


def _copy_weights(names: list[str], home: Path, label: str) -> PrivateFolder:
    """Engines map weight files, and would see any later change. Some also refuse links."""
    for name in names:
        member = f"the weight file {name!r} of {label}"
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ModelError(f"{member} is outside the model's folder; export the model again")
        with _reading(home / name, member):
            (home / name).open("rb").close()
    with _copying(label) as folder:
        for name in names:
            (folder.path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(home / name, folder.path / name)
        return folder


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
    if extension == ".blob":
        raise ModelError(f"{label} needs the .parts file that compile_model writes beside it")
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

    with _copying(label) as copy:
        (copy.path / "metadata").mkdir()
        for name, data in files.items():
            (copy.path / name).write_bytes(data)
    return ModelSource("nnpackage", Blob(files[manifest["models"][0]]), label, copy)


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
