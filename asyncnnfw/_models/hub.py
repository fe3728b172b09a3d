"""A Hugging Face repository: an `hf://` name, or a local folder like one. All of it blocks."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from asyncnnfw._errors import InputError, ModelError, UnsupportedError, needs_extra
from asyncnnfw._models.cache import cache_folder

_SCHEME = "hf://"
_ID = r"\w[\w.-]*/\w[\w.-]*"
_NAME = re.compile(rf"{_SCHEME}({_ID})(?:@([^/]+))?(?:/(.*))?")
_FILE_ENDINGS = (".blob", ".circle", ".onnx", ".ort", ".pt", ".pt2", ".tflite", ".xml")


def is_hub_name(model: object) -> bool:
    return isinstance(model, str) and model.startswith(_SCHEME)


class Repository:
    """A local folder. `_Remote` is one on the hub."""

    chosen: str | None = None
    """The file that an `hf://` name ends with."""

    def __init__(self, folder: Path, label: str) -> None:
        self._folder, self.label = folder, label

    @staticmethod
    def of(model: object) -> "Repository | None":
        """Returns None for any other kind of model."""
        if not isinstance(model, str | os.PathLike):
            return None
        name = os.fsdecode(model)
        if name.startswith("hf:/"):
            if not (match := _NAME.fullmatch(name)):
                raise InputError(
                    f"a hub name is a str like 'hf://owner/name[@revision][/file]', got {model!r}"
                )
            return _Remote(match[1], match[2] and unquote(match[2]), match[3] or None, repr(name))
        if re.fullmatch(_ID, name) and not (os.path.lexists(name) or name.endswith(_FILE_ENDINGS)):
            raise ModelError(
                f"cannot read {name!r}: No such file or directory; "
                f"for the model on the Hugging Face hub, write {_SCHEME + name!r}"
            )
        folder = Path(name).absolute()
        described = any(os.path.lexists(folder / each) for each in ("config.json", "modules.json"))
        is_package = os.path.lexists(folder / "metadata" / "MANIFEST")
        return Repository(folder, repr(name)) if described and not is_package else None

    @functools.cached_property
    def names(self) -> list[str]:
        return _files_in(self._folder)

    def file(self, name: str) -> Path | None:
        """Returns None if the repository has no such file."""
        name = str(PurePosixPath(name))
        return self._fetch(name) if name in self.names else None

    def inside(self, folder: str) -> "Repository":
        return self if folder in ("", ".") else _Subfolder(self, folder)

    def _fetch(self, name: str) -> Path:
        return self._folder / name


class _Subfolder(Repository):
    def __init__(self, whole: Repository, folder: str) -> None:
        self._whole, self._prefix, self.label = whole, f"{folder}/", whole.label
        inside = (name for name in whole.names if name.startswith(self._prefix))
        self.names = [name.removeprefix(self._prefix) for name in inside]

    def file(self, name: str) -> Path | None:
        return self._whole.file(self._prefix + name)


class _Remote(Repository):
    """It keeps to the commit that the hub's cache has, so a second start needs no network."""

    _unlisted: str | None = None
    """Why only the files in the cache are known."""

    def __init__(self, name: str, revision: str | None, chosen: str | None, label: str) -> None:
        try:
            with needs_extra("text"):
                import huggingface_hub.constants
        except ImportError as error:
            raise UnsupportedError(f"cannot fetch {label}: {error}") from None
        self._hub: Any = huggingface_hub
        self._name, self._revision, self.chosen, self.label = name, revision, chosen, label
        home = Path(self._hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        self._snapshots, self._commit = home / "snapshots", revision or "main"
        with contextlib.suppress(OSError, ValueError):
            self._commit = (home / "refs" / self._commit).read_text()

    @property
    def _cached(self) -> Path | None:
        folder = self._snapshots / self._commit
        return folder if re.fullmatch("[0-9a-f]{40}", self._commit) and folder.is_dir() else None

    @functools.cached_property
    def names(self) -> list[str]:
        with contextlib.suppress(OSError, ValueError):
            return list(json.loads(self._listing().read_bytes()))
        with contextlib.suppress(OSError, ValueError, KeyError):  # `hf download` may have left one.
            tree = self._snapshots.with_name("trees") / f"{self._commit}.json"
            return list(json.loads(tree.read_bytes())["files"])
        try:
            with self._asking():
                info = self._hub.model_info(self._name, revision=self._wanted(), timeout=20)
        except ModelError as error:
            if not (cached := self._cached):
                raise
            self._unlisted = str(error)
            return _files_in(cached)
        names = [each.rfilename for each in info.siblings]
        with contextlib.suppress(OSError):  # A torn file is not JSON, and is written again.
            (path := self._listing(info.sha)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(names))
        return names

    def file(self, name: str) -> Path | None:
        path = super().file(name)
        lacks = self._snapshots.with_name(".no_exist") / self._commit / name
        # Without this file a model would still run, but might be pooled in the wrong way.
        if not path and self._unlisted and name == "modules.json" and not lacks.exists():
            raise ModelError(f"the cache does not say whether it has {name}, and {self._unlisted}")
        return path

    def _listing(self, commit: str | None = None) -> Path:
        name = f"{self._name}/{commit or self._commit}".replace("/", "--")
        return cache_folder() / "listings" / f"{name}.json"

    def _wanted(self) -> str | None:
        return self._commit if self._cached else self._revision

    def _fetch(self, name: str) -> Path:
        if (cached := self._cached) and (cached / name).is_file():
            return cached / name
        with self._asking():
            path = Path(self._hub.hf_hub_download(self._name, name, revision=self._wanted()))
        self._commit = path.parents[name.count("/")].name  # Later files come from the same commit.
        return path

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Its errors, and its HTTP client's, have no common base.
            cause = " ".join(str(error).split())[:400]
            raise ModelError(f"cannot fetch {self.label}: {cause}") from error


def _files_in(folder: Path) -> list[str]:
    paths = (path for pattern in ("*", "*/*", "*/*/*") for path in folder.glob(pattern))
    names = (str(path.relative_to(folder)) for path in paths if not path.is_dir())
    return sorted(name for name in names if not name.startswith("."))
