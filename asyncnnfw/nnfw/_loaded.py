"""Holds the loaded model's private copy, its tensors, and its current native session.

onert cannot undo a failed prepare, and crashes if some shapes change after a good one. So each
prepare opens a new native session with the recorded settings, and keeps it only on success.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy as copy_of
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from asyncnnfw._engines.base import claim
from asyncnnfw._engines.onert import ENGINE, plug_ins
from asyncnnfw._errors import Crash, Error, ModelError, Overrun, UnsupportedError
from asyncnnfw._models.blob import Blob
from asyncnnfw._models.folders import PrivateFolder
from asyncnnfw._models.source import ModelLike, mapped, read_model
from asyncnnfw._opening.host import host
from asyncnnfw._options import CPU, require
from asyncnnfw._tensors import made_up
from asyncnnfw._tensors.lists import list_tensors
from asyncnnfw.nnfw._binding import NativeSession, open_library
from asyncnnfw.nnfw._io_tensors import IOTensors
from asyncnnfw.nnfw._settings import Settings
from asyncnnfw.nnfw._signature import SignatureInfo


class ModelCopy:
    """Owns the model's bytes and the files made from them, and knows which onert will run them.

    Making one can take long, as can `check` and `open`, so none may run on the event loop.
    """

    def __init__(self, model: ModelLike, preflight: bool) -> None:
        self._source = source = read_model(model)
        if source.format not in ENGINE.formats:
            raise ModelError(f"{source.label} is {source.format}; onert reads TFLite and circle")
        self.library = ENGINE.locate()
        claim(ENGINE)
        self.is_1_31 = open_library(self.library) >= (1, 31)
        self._preflight = preflight
        self._package = source.path if source.format == "nnpackage" else ""
        self._blobs: dict[str, Blob] = {}  # The result of `check`, by the signature's name.
        self.plug_ins = {path.name for path in plug_ins(self.library, "lib*.so")}

    def needs_1_31(self, feature: str, fault: str = "lacks") -> None:
        if not self.is_1_31:
            raise UnsupportedError(
                f"onert 0.1.0 (runtime 1.30) {fault} {feature}; "
                "install 'onert==0.2.0.dev250922' (runtime 1.31)"
            )

    @property
    def tflite(self) -> memoryview | None:
        file = mapped(self._source.blob)
        return file if bytes(file[4:8]) == b"TFL3" and not self.signature().is_chained else None

    def signature(self, name: str = "") -> SignatureInfo:
        return SignatureInfo(self._source.blob, self._package, name)

    def check(self, signature: SignatureInfo) -> Blob:
        """Tries the signature once in another process, and returns a file that has it first."""
        if signature.name not in self._blobs:
            if self._preflight:
                self._try_elsewhere(signature)
            self._blobs[signature.name] = signature.moved_first()
        return self._blobs[signature.name]

    def open(
        self, signature: SignatureInfo, before_load: Callable[[NativeSession], None], by_path: bool
    ) -> NativeSession:
        """Loads a new native session. Unless it loads `by_path`, it shares this copy's weights."""
        blob = self.check(signature)
        native = NativeSession(blob)
        before_load(native)
        if signature.is_chained or signature.is_opaque:
            native.load_model_from_file(os.fsencode(self._package))
        elif by_path:
            file = self._link(blob)
            # onert finds custom kernels only for a package, and signatures only in a lone file.
            path = file.parent if signature.custom_operators else file
            native.load_model_from_file(bytes(path))
        else:
            native.load_circle_from_buffer()
        return native

    @property
    def folder(self) -> Path:
        return self._folder.path

    @cached_property
    def _folder(self) -> PrivateFolder:
        return PrivateFolder()

    def _link(self, blob: Blob) -> Path:
        """Gives the blob a path, in a folder that is also a package of that one model."""
        kind = "circle" if os.pread(blob.fileno(), 4, 4) == b"CIR0" else "tflite"
        try:
            file = self.folder / str(blob.fileno()) / f"model.{kind}"
            if not file.exists():
                (file.parent / "metadata").mkdir(parents=True, exist_ok=True)
                manifest = {"models": [file.name], "model-types": [kind]}
                (file.parent / "metadata" / "MANIFEST").write_text(json.dumps(manifest))
                file.symlink_to(f"/dev/fd/{blob.fileno()}")
        except OSError as error:
            raise ModelError(f"cannot give onert the model: {error}; set TMPDIR") from error
        return file

    def _try_elsewhere(self, signature: SignatureInfo) -> None:
        """Raises only if the worker process dies. This process will meet any other error itself."""
        settings, source = ENGINE.settings(CPU, {}), self._source
        inputs = list_tensors("input", signature.inputs).infos
        can_run = not (
            signature.is_opaque or signature.custom_operators or made_up.too_large(inputs)
        )
        try:
            with ExitStack() as clean_up, suppress(Error):
                model = host(ENGINE, source, CPU, settings, clean_up, signature=signature.name)
                runner = model.runner()
                with suppress(Overrun):
                    if can_run:
                        runner.run([np.ones(made_up.shape_of(x, 0), x.dtype) for x in inputs])
        except Crash as crash:
            raise crash.at_open("Session(preflight=False)") from None


class LoadedModel:
    """Owns the three fields below, which exist from the first `load` until `release`.

    They always describe the same model, as a load that fails changes none of them. Other parts
    read them afresh in each call and keep none, so that `release` frees them.
    """

    copy: ModelCopy
    native: NativeSession
    tensors: IOTensors  # They belong to the chosen signature.

    def __init__(self, settings: Settings, preflight: bool) -> None:
        self._settings = settings
        self._preflight = preflight
        self._by_signature: dict[str, IOTensors] = {}

    def load(self, source: ModelLike) -> None:
        settings, copy = self._settings, ModelCopy(source, self._preflight)
        signature = copy.signature()
        native = copy.open(signature, settings.replay_before_load, by_path=False)
        specs = native.specs(True), native.specs(False)  # These raise for a type that onert lacks.
        settings.replay_after_load(native, settings.backends())
        inputs, outputs = specs if signature.is_opaque else (signature.inputs, signature.outputs)
        self.tensors = IOTensors(signature, inputs, outputs)
        self.copy, self.native = copy, native
        self._by_signature = {signature.name: self.tensors}

    @contextmanager
    def replaced(self, source: ModelLike) -> Iterator[None]:
        """Loads a model with the same inputs and outputs, which keep their shapes and arrays.

        If the block fails, the old model comes back.
        """
        before = self.copy, self.native, self.tensors, self._by_signature
        chosen, signatures = self.tensors.signature.name, self._by_signature
        try:
            self.load(source)
            for name, old in signatures.items():
                self._by_signature[name] = copy_of(old)
                self._by_signature[name].signature = self.copy.signature(name)
            self.tensors = self._by_signature[chosen]
            yield
        except BaseException:
            self.copy, self.native, self.tensors, self._by_signature = before
            raise

    def choose_signature(self, name: str) -> bool:
        """Returns whether the choice has changed."""
        before, names = self.tensors, self.tensors.signature.all_names
        known = isinstance(name, str) and name in names
        require(known, "signature", name, f"one of the model's, {list(names)}")
        if name not in self._by_signature:
            signature = self.copy.signature(name)
            self._by_signature[name] = IOTensors(signature, signature.inputs, signature.outputs)
        self.tensors = self._by_signature[name]
        return self.tensors is not before

    def reopen(self, by_path: bool, default_backend: str = "cpu") -> NativeSession:
        """Opens an unprepared native session for the chosen signature, with all that was set."""
        settings, signature = self._settings, self.tensors.signature
        backends, custom = settings.backends(default_backend), signature.custom_operators
        settings.check_backends_cover_operations(backends)
        before_load = partial(settings.replay_before_load, custom_operators=custom)
        native = self.copy.open(signature, before_load, by_path or bool(custom))
        settings.replay_after_load(native, backends)
        self.tensors.configure(native)
        return native

    def release(self) -> None:
        # The native session goes first, because it refers to the files and the arrays.
        for name in "native", "copy", "tensors":
            vars(self).pop(name, None)
        self._by_signature = {}
