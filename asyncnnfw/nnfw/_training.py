"""Training on the device."""

import contextlib
import os
import secrets
import shutil
import struct
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from asyncnnfw._errors import InferenceError, InputError, ModelError, StateError, UnsupportedError
from asyncnnfw._graphs.blob import Blob
from asyncnnfw._graphs.source import read_file
from asyncnnfw._options import require
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.info import TensorInfo
from asyncnnfw.nnfw._binding import Graph, Native
from asyncnnfw.nnfw._order import TRAINING, WITH_MODEL, State, blocking, plain
from asyncnnfw.nnfw._ports import Port, checked_index
from asyncnnfw.nnfw._setup import Setup
from asyncnnfw.nnfw._values import PathLike, TrainInfo, c_path, checked

# Magic number and version; where the optimizer's two sections and the footer begin; tensor count.
_CHECKPOINT_HEADER = struct.Struct("<4s4I")
_CHECKPOINT_FOOTER_BYTES = 8


class Training(Setup):
    _expected: list[Port]
    _losses: list[float]
    _traininfo: dict[str, Any] | None = None  # Kept, as onert cannot report it after a prepare.

    @plain(*WITH_MODEL)
    def train_get_traininfo(self) -> TrainInfo:
        """What was set, or else what a circle+ file holds, or else the defaults."""
        fields = self._traininfo or self._native.train_get_traininfo()
        return TrainInfo(**checked(TrainInfo(**fields))) if fields["loss"] else TrainInfo()

    @plain(State.MODEL_LOADED)
    def train_set_traininfo(self, info: TrainInfo) -> None:
        fields = checked(info)
        self._apply("traininfo", lambda native: native.train_set_traininfo(fields))
        self._traininfo = fields

    @blocking(State.MODEL_LOADED)
    def train_prepare(self) -> None:
        """The backend is `train`, unless others were set."""
        ports = self._ports
        if ports.converted:
            raise UnsupportedError("onert trains only in the model's own layouts and types")
        if ports.graph.custom_operators:  # nnfw_train_prepare crashes on them.
            raise ModelError("onert cannot train a model that has a custom operator")
        native = self._reopen(self._backends or ["train"], by_path=True)
        fields = native.train_get_traininfo()
        if not fields["loss"]:
            raise StateError("train_prepare needs a loss and optimizer; call train_set_traininfo")
        for port in ports.inputs:
            if not port.shape:
                raise ModelError(f"training needs a batch axis, and {port} is a scalar")
            ports.check_shape(port, (fields["batch_size"], *(n or 1 for n in port.shape[1:])))
        native.train_prepare()
        ports.adopt_shapes(native)
        self._expected = [replace(port, kind="expected output") for port in ports.outputs]
        self._native, self._traininfo = native, fields
        self._state = State.PREPARED_FOR_TRAINING

    @plain(*TRAINING, only_reads=True)
    def train_input_tensorinfo(self, index: int) -> TensorInfo:
        return self._ports.input(index).info

    @plain(*TRAINING, only_reads=True)
    def train_expected_tensorinfo(self, index: int) -> TensorInfo:
        return self._ports.output(index).info

    @plain(*TRAINING)
    def train_set_input(self, index: int, array: object) -> None:
        """Binds one batch, with no copy."""
        port = self._ports.input(index)
        port.array = port.view(array)

    @plain(*TRAINING)
    def train_set_expected(self, index: int, array: object) -> None:
        """Binds the batch's targets, with no copy."""
        port = self._expected[checked_index("output", index, len(self._expected))]
        port.array = port.view(array)

    @plain(*TRAINING)
    def train_set_output(self, index: int, array: object) -> None:
        """Binds an array for each step's predictions, or None. They cost a further inference."""
        port = self._ports.output(index)
        port.array = None if array is None else port.view(array, writable=True)

    @blocking(*TRAINING)
    def train_run(self, update_weights: bool = True) -> None:
        """One step on the bound batch. Without `update_weights` it only measures the loss."""
        inputs, expected = self._ports.bound_inputs("train_set_input"), []
        for index, port in enumerate(self._expected):
            if port.array is None:
                raise StateError(f"{port} is not set; call train_set_expected({index}, array)")
            expected.append(port.array.reshape(port.known_shape or ()))
        predictions = self._predict(inputs) if self._wants_predictions() else []
        self._step(inputs, expected, update_weights)
        self._losses = [self._native.train_get_loss(index) for index in range(len(expected))]
        for port, values in zip(self._ports.outputs, predictions, strict=False):
            port.fill(values)
        self._state = State.TRAINED

    train = train_run

    @plain(State.TRAINED)
    def train_get_loss(self, index: int) -> float:
        """The last step's loss, from before it updated the weights."""
        return self._losses[checked_index("output", index, len(self._losses))]

    @blocking(*TRAINING)
    def train_export_circle(self, path: PathLike) -> None:
        self._step_once()
        _export(path, self._native.train_export_circle, _is_whole_model)

    @blocking(*TRAINING)
    def train_export_circleplus(self, path: PathLike) -> None:
        """A circle file that also holds the TrainInfo."""
        _export(path, self._native.train_export_circleplus, _is_whole_model)

    @blocking(*TRAINING)
    def train_export_checkpoint(self, path: PathLike) -> None:
        self._step_once()
        _export(path, self._native.train_export_checkpoint, lambda data: bool(_tables(data)))

    @blocking(*TRAINING)
    def train_import_checkpoint(self, path: PathLike) -> None:
        """Restores the weights, the optimizer's state and the step count."""
        label = repr(os.fsdecode(c_path(path)))
        data = read_file(Path(path), label)
        if not _tables(data):
            raise ModelError(f"{label} is not a checkpoint, or is truncated")
        # onert trusts the file's sizes, and would write past the end of its tensors.
        self._step_once()
        if _tables(data) != _tables(self._written_by(self._native.train_export_checkpoint)):
            raise ModelError(
                f"{label} is a checkpoint of another model, optimizer or trainable_ops"
            )
        copy = Blob(data)
        self._native.train_import_checkpoint(b"/dev/fd/%d" % copy.fileno())

    def _step(self, inputs: list[Array], expected: list[Array], update_weights: bool) -> None:
        for index, array in enumerate(inputs):
            self._native.train_set_input(index, array)
        for index, array in enumerate(expected):
            self._native.train_set_expected(index, array)
            self._native.train_set_output(index, np.empty_like(array))  # Required, but not filled.
        self._native.train(update_weights)

    def _step_once(self) -> None:
        """onert exports only after a step, and one that updates nothing will do."""
        if self._state is not State.TRAINED:
            self._step(_zeros(self._ports.inputs), _zeros(self._expected), update_weights=False)

    def _written_by(self, export: Callable[[bytes], None]) -> bytes:
        file = self._model.folder / "exported"
        export(bytes(file))
        try:
            return read_file(file, "onert's export")
        finally:
            file.unlink(missing_ok=True)

    def _wants_predictions(self) -> bool:
        return any(port.array is not None for port in self._ports.outputs)

    def _predict(self, inputs: list[Array]) -> list[Array]:
        """1.30 and 1.31 never fill a training output, so this runs the weights as they now are."""
        blob = Blob(self._written_by(self._native.train_export_circleplus))
        Graph(blob, "", "")  # A full disk leaves half a file, which would crash onert.
        native, outputs = Native(blob), _zeros(self._expected)
        native.load_circle_from_buffer()
        native.set_available_backends(b"cpu")
        for index, array in enumerate(inputs):
            native.set_input_tensorinfo(index, array)
        native.prepare()
        if [spec.shape for spec in native.specs(False)] != [array.shape for array in outputs]:
            raise UnsupportedError("this model cannot predict a batch; unbind train_set_output")
        for index, array in enumerate(inputs):
            native.set_input(index, array)
        for index, array in enumerate(outputs):
            native.set_output(index, array)
        native.run()
        return outputs


def _zeros(ports: list[Port]) -> list[Array]:
    return [np.zeros(port.known_shape or (), port.info.dtype) for port in ports]


def _tables(checkpoint: bytes) -> list[bytes]:
    """The header and each section's offsets, which fix every tensor's size. Empty if damaged."""
    start = _CHECKPOINT_HEADER.size
    if len(checkpoint) < start:
        return []
    _, first, second, footer, count = _CHECKPOINT_HEADER.unpack_from(checkpoint)
    if len(checkpoint) != footer + _CHECKPOINT_FOOTER_BYTES:
        return []
    sections = [offset for offset in (start, first, second) if 0 < offset < footer]
    return [checkpoint[:start], *(checkpoint[offset : offset + 4 * count] for offset in sections)]


def _is_whole_model(data: bytes) -> bool:
    with contextlib.suppress(ModelError):
        return bool(Graph(Blob(data), "", ""))
    return False


def _export(
    path: PathLike, write: Callable[[bytes], None], is_whole: Callable[[bytes], bool]
) -> None:
    """onert writes in place, even when it has failed, and ignores a full disk."""
    target = Path(os.fsdecode(os.path.realpath(c_path(path))))
    draft = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        require(target.is_file() or not target.exists(), "path", path, "that of a regular file")
        with draft.open("x+b") as file:
            try:
                if target.exists():
                    shutil.copymode(target, draft)
                write(bytes(draft))
                if not is_whole(file.read()):
                    raise InferenceError(f"onert wrote only part of {str(target)!r}; disk full?")
                os.fsync(file.fileno())
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {str(target)!r}: {error.strerror}") from error
