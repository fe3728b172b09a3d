"""The user's cache folder, which keeps the models that we export or quantize. All of it blocks."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from asyncnnfw._errors import ModelError
from asyncnnfw._models.folders import PrivateFolder
from asyncnnfw._models.parts import checksum

_MODEL, _CHECKSUMS = "model.onnx", "checksums.json"
_SMALL = 8 << 20
_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class Progress(Protocol):
    def step(self, description: str) -> None: ...


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "asyncnnfw"
    return Path(os.environ.get("ASYNCNNFW_CACHE") or usual).expanduser().absolute()


def kept(
    files: Sequence[Path],
    recipe: str,
    make: Callable[[Path], object],
    job: Progress,
    makers: Sequence[str] = (),
) -> Path:
    """Returns the model that `make` writes from these files, and calls it only if there is none.

    It may write more files beside the path that it is given. `makers` are the packages that it
    needs. Where those are not installed, what any version of them made will do.
    """
    import importlib.metadata

    folder = cache_folder() / "models" / _digest(recipe, *map(_identity, files))
    try:
        entry = folder / _digest(*map(importlib.metadata.version, ("asyncnnfw", *makers)))
    except importlib.metadata.PackageNotFoundError:
        entry = next(filter(_is_whole, sorted(folder.glob("[0-9a-f]*"))), folder / "0")
    if _is_whole(entry):
        return entry / _MODEL
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder / "lock", job):
            if not _is_whole(entry):
                _make(entry, make)
    except OSError as error:
        raise ModelError(
            f"cannot keep a model in {str(cache_folder())!r}: {error}; "
            "set ASYNCNNFW_CACHE to a folder that can be written and has room"
        ) from error
    return entry / _MODEL


def _make(entry: Path, make: Callable[[Path], object]) -> None:
    private = PrivateFolder(entry.parent)
    try:
        (new := private.path / "entry").mkdir()
        make(new / _MODEL)
        sums = {file.name: checksum(file) for file in new.iterdir()}
        (new / _CHECKSUMS).write_text(json.dumps(sums))
        shutil.rmtree(entry, ignore_errors=True)
        new.rename(entry)
    finally:
        private.remove()


def _is_whole(entry: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sums = json.loads((entry / _CHECKSUMS).read_bytes())
        return _MODEL in sums.keys() and all(checksum(entry / n) == sums[n] for n in sums)  # noqa: SIM118
    return False


def _identity(file: Path) -> str:
    """Hashes a file, unless it is in the hub's cache or in ours, where its name is a hash."""
    real, size = file.resolve(), file.stat().st_size
    # The name of a small one, such as a config, would hide an edit that was made in place.
    if real.parent.name == "blobs" and _HASH.fullmatch(real.name) and size > _SMALL:
        return f"{real.name} {size}"
    if real.is_relative_to(models := cache_folder().resolve() / "models"):
        return str(real.relative_to(models))
    with real.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _digest(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


@contextlib.contextmanager
def _locked(path: Path, job: Progress) -> Iterator[None]:
    """Of several processes that start at once, one makes the model and the others wait for it."""
    with path.open("a") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                job.step("Waiting for another process to make the model")
                time.sleep(0.1)
        yield
