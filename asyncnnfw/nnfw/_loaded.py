"""The loaded model: its private copy, its signatures' tensors, and its current native session.

onert cannot undo a failed prepare, and crashes if some shapes change after a good one. So each
prepare opens a new native session with the recorded settings, and keeps it only on success.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy as copy_of
from functools import partial

from asyncnnfw._models.source import ModelLike
from asyncnnfw._options import require
from asyncnnfw.nnfw._binding import NativeSession
from asyncnnfw.nnfw._io_tensors import IOTensors
from asyncnnfw.nnfw._model import ModelCopy
from asyncnnfw.nnfw._settings import Settings


class LoadedModel:
    """Owns the three fields below, which exist from the first `load` until `release`.

    They always describe the same model, as a load that fails changes none of them. Other parts
    read them afresh in each call and keep none, so that `release` frees them.
    """

    copy: ModelCopy
    native: NativeSession
    tensors: IOTensors
    """Those of the chosen signature."""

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
        """A new, unprepared native session for the chosen signature, with all that has been set."""
        settings, signature = self._settings, self.tensors.signature
        backends, custom = settings.backends(default_backend), signature.custom_operators
        settings.check_backends_cover_operations(backends)
        before_load = partial(settings.replay_before_load, custom_operators=custom)
        native = self.copy.open(signature, before_load, by_path or bool(custom))
        settings.replay_after_load(native, backends)
        self.tensors.configure(native)
        return native

    def replace_native(self, native: NativeSession) -> None:
        """Takes a session from `reopen` that has been prepared, and closes the one before it."""
        self.native = native

    def release(self) -> None:
        # The native session goes first, because it refers to the files and the arrays.
        for name in "native", "copy", "tensors":
            vars(self).pop(name, None)
        self._by_signature = {}
