"""Trains a model, and writes and checks the files that training exports."""

import contextlib
import os
import struct
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from asyncnnfw._compiling.files import atomic_write
from asyncnnfw._errors import InferenceError, ModelError, StateError, UnsupportedError
from asyncnnfw._models.blob import Blob
from asyncnnfw._models.source import read_file
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw.nnfw._binding import NativeSession
from asyncnnfw.nnfw._io_tensors import IOTensor, checked_index
from asyncnnfw.nnfw._loaded import LoadedModel
from asyncnnfw.nnfw._order import CallOrder, State
from asyncnnfw.nnfw._settings import Settings
from asyncnnfw.nnfw._signature import SignatureInfo
from asyncnnfw.nnfw._values import PathLike, TrainInfo, c_path, checked_fields

# The header holds the magic number with the version, the offsets of the optimizer's two sections
# and of the footer, and the number of tensors.
_CHECKPOINT_HEADER = struct.Struct("<4s4I")
_CHECKPOINT_FOOTER_BYTES = 8


class Trainer:
    """Owns the TrainInfo, the expected outputs and the losses.

    There is one expected output for each of the model's from `prepare` on, and one loss from the
    first `run` on. Shapes never change after `prepare`, so the native session is never replaced.
    """

    def __init__(self, order: CallOrder, settings: Settings, model: LoadedModel) -> None:
        self._order, self._settings, self._model = order, settings, model
        self._info: dict[str, Any] | None = None  # onert cannot report it after a prepare.
        self._expected: list[IOTensor] = []
        self._losses: list[float] = []

    def info(self) -> TrainInfo:
        fields = self._info or self._model.native.train_get_traininfo()
        return TrainInfo(**checked_fields(TrainInfo(**fields))) if fields["loss"] else TrainInfo()

    def set_info(self, info: TrainInfo) -> None:
        fields = checked_fields(info)
        self._settings.apply(self._model.native, NativeSession.train_set_traininfo, fields)
        self._info = fields

    def expected(self, index: int) -> IOTensor:
        return self._expected[checked_index("output", index, len(self._expected))]

    def loss(self, index: int) -> float:
        return self._losses[checked_index("output", index, len(self._losses))]

    def prepare(self) -> None:
        tensors = self._model.tensors
        if tensors.converted:
            raise UnsupportedError("onert trains only in the model's own layouts and types")
        if tensors.signature.custom_operators:  # nnfw_train_prepare crashes on them.
            raise ModelError("onert cannot train a model that has a custom operator")
        native = self._model.reopen(by_path=True, default_backend="train")
        fields = native.train_get_traininfo()
        if not fields["loss"]:
            raise StateError("train_prepare needs a loss and optimizer; call train_set_traininfo")
        for tensor in tensors.inputs:
            if not tensor.shape:
                raise ModelError(f"training needs a batch axis, and {tensor} is a scalar")
            tensors.check_shape(tensor, (fields["batch_size"], *(n or 1 for n in tensor.shape[1:])))
        native.train_prepare()
        tensors.adopt_shapes(native)
        self._expected = [replace(tensor, kind="expected output") for tensor in tensors.outputs]
        self._model.native = native
        self._info = fields
        self._order.state = State.PREPARED_FOR_TRAINING

    def run(self, update_weights: bool) -> None:
        model, outputs = self._model, self._model.tensors.outputs
        inputs, expected = model.tensors.bound_inputs("train_set_input"), []
        for index, tensor in enumerate(self._expected):
            if tensor.array is None:
                raise StateError(f"{tensor} is not set; call train_set_expected({index}, array)")
            expected.append(tensor.array.reshape(tensor.known_shape or ()))
        wants_predictions = any(tensor.array is not None for tensor in outputs)
        predictions = self._predict(inputs) if wants_predictions else []
        self._step(inputs, expected, update_weights)
        self._losses = [model.native.train_get_loss(index) for index in range(len(expected))]
        for tensor, values in zip(outputs, predictions, strict=False):
            tensor.fill(values)
        self._order.state = State.TRAINED

    def export_circle(self, path: PathLike) -> None:
        self._allow_export()
        export(path, self._model.native.train_export_circle, is_whole_model)

    def export_circleplus(self, path: PathLike) -> None:
        export(path, self._model.native.train_export_circleplus, is_whole_model)

    def export_checkpoint(self, path: PathLike) -> None:
        self._allow_export()
        export(path, self._model.native.train_export_checkpoint, checkpoint_tables)

    def import_checkpoint(self, path: PathLike) -> None:
        label = repr(os.fsdecode(c_path(path)))
        data = read_file(Path(path), label)
        if not checkpoint_tables(data):
            raise ModelError(f"{label} is not a checkpoint, or is truncated")
        # onert trusts the file's sizes and would write past the end of its tensors, so the sizes
        # are first compared with those in a checkpoint of this session.
        self._allow_export()
        own = self._written_by(self._model.native.train_export_checkpoint)
        if checkpoint_tables(data) != checkpoint_tables(own):
            raise ModelError(
                f"{label} is a checkpoint of another model, optimizer or trainable_ops"
            )
        copy = Blob(data)
        self._model.native.train_import_checkpoint(b"/dev/fd/%d" % copy.fileno())

    def release(self) -> None:
        self._expected = []

    def _step(self, inputs: list[Array], expected: list[Array], update_weights: bool) -> None:
        native = self._model.native
        for index, array in enumerate(inputs):
            native.train_set_input(index, array)
        for index, array in enumerate(expected):
            native.train_set_expected(index, array)
            # onert requires an array for each output, though it never writes to it.
            native.train_set_output(index, np.empty_like(array))
        native.train(update_weights)

    def _allow_export(self) -> None:
        """onert exports only after a step, so this takes one that leaves the weights unchanged."""
        if self._order.state is not State.TRAINED:
            inputs = _zeros(self._model.tensors.inputs)
            self._step(inputs, _zeros(self._expected), update_weights=False)

    def _written_by(self, write: Callable[[bytes], None]) -> bytes:
        file = self._model.copy.folder / "exported"
        write(bytes(file))
        try:
            return read_file(file, "onert's export")
        finally:
            file.unlink(missing_ok=True)

    def _predict(self, inputs: list[Array]) -> list[Array]:
        """Exports the current weights and runs them, as 1.30 and 1.31 fill no training output."""
        blob = Blob(self._written_by(self._model.native.train_export_circleplus))
        SignatureInfo(blob)  # This raises if a full disk left half a file, which would crash onert.
        native, outputs = NativeSession(blob), _zeros(self._expected)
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


def _zeros(tensors: list[IOTensor]) -> list[Array]:
    return [np.zeros(tensor.known_shape or (), tensor.info.dtype) for tensor in tensors]


def checkpoint_tables(checkpoint: bytes) -> list[bytes]:
    """Returns the header and the offsets, which fix every tensor's size, or nothing if damaged."""
    start = _CHECKPOINT_HEADER.size
    if len(checkpoint) < start:
        return []
    _, first, second, footer, count = _CHECKPOINT_HEADER.unpack_from(checkpoint)
    if len(checkpoint) != footer + _CHECKPOINT_FOOTER_BYTES:
        return []
    sections = [offset for offset in (start, first, second) if 0 < offset < footer]
    return [checkpoint[:start], *(checkpoint[offset : offset + 4 * count] for offset in sections)]


def is_whole_model(data: bytes) -> bool:
    with contextlib.suppress(ModelError):
        SignatureInfo(Blob(data))
        return True
    return False


def export(
    path: PathLike, write: Callable[[bytes], None], is_whole: Callable[[bytes], object]
) -> None:
    """Has onert write a file beside the target, and renames it over the target if it is whole.

    Left to itself, onert overwrites the target even when it fails, and ignores a full disk.
    """
    name = os.fsdecode(c_path(path))
    with atomic_write(name) as file:
        file.touch()
        write(bytes(file))
        if not is_whole(file.read_bytes()):
            raise InferenceError(f"onert wrote only part of {name!r}; disk full?")
