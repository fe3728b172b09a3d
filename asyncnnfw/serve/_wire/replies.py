"""The body that answers an inference request, and the limit on its size."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from asyncnnfw import InputError, Outputs
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw.serve._limits import SMALL_BYTES, Refusal, brief
from asyncnnfw.serve._models import Model
from asyncnnfw.serve._repository import VERSION
from asyncnnfw.serve._wire import json_data, tensors
from asyncnnfw.serve._wire.pacing import Steps
from asyncnnfw.serve._wire.requests import Terms


class Reply(NamedTuple):
    pieces: list[bytes | memoryview]
    size: int
    json_size: int | None
    """None if there is no binary data."""


class _Rows(NamedTuple):
    axes: dict[str, int]
    """Where each input, by any of its names, has its rows."""
    output_bytes: int
    """For each row, with every dynamic size taken as 1."""


_rows: WeakKeyDictionary[Model, _Rows] = WeakKeyDictionary()


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Refusal(
            413, f"the reply would be over the limit of {limit} bytes; send fewer rows at once"
        )


def check_expected_size(model: Model, inputs: Mapping[str, Array], limit: int) -> None:
    """Refuses a request before it runs, if its rows are known to give too much."""
    rows = _rows.get(model) or _rows.setdefault(model, _rows_of(model))
    for name, array in inputs.items():
        if (axis := rows.axes.get(name, array.ndim)) < array.ndim:
            return check_size(array.shape[axis] * rows.output_bytes, limit)


def _rows_of(model: Model) -> _Rows:
    if not model.session or not model.session._served.layout.splittable:
        return _Rows({}, 0)
    served = model.session._served
    layout = served.layout
    axes = {name: layout.input_axes[i] for name, i in served.reader.positions.items()}
    size = 0
    for info, axis in zip(layout.outputs, layout.output_axes, strict=True):
        if axis is not None:
            sizes = (n for i, n in enumerate(info.shape or ()) if i != axis and n is not None)
            size += math.prod(sizes) * info.dtype.itemsize
    return _Rows({name: axis for name, axis in axes.items() if axis is not None}, size)


def check_wanted(model: Model, terms: Terms) -> None:
    if terms.outputs:
        names = [tensor.name for tensor in model.outputs]
        for name in terms.outputs:
            if name not in names:
                raise InputError(f"the model has no output {brief(name)}; its outputs are {names}")


def write_reply(
    model: str, terms: Terms, outputs: Outputs, limit: int, take: Callable[[int], None]
) -> Steps[Reply]:
    """It yields only for a large reply. `take` is told the size of each part."""
    wanted = terms.outputs or dict.fromkeys(outputs.keys(), terms.binary)
    text: list[bytes | memoryview] = [opening(model)]
    binary: list[bytes | memoryview] = []
    size = 0
    for name, as_binary in wanted.items():
        array = outputs[name]
        if len(text) > 1:
            text.append(b",")
        text.append(declaration(name, array.dtype, array.shape))
        if as_binary:
            data = yield from tensors.to_bytes(array)
            check_size(size := size + len(data), limit)
            take(len(data))
            text.append(b',"parameters":{"binary_data_size":%d}}' % len(data))
            binary.append(data)
            continue
        check_size(size + 2 * array.size, limit)
        text.append(b',"data":[')
        for number, piece in enumerate(json_data.write(array)):
            check_size(size := size + len(piece), limit)
            take(len(piece))
            text += (b",", piece) if number else (piece,)
            if size > SMALL_BYTES:
                yield
        text.append(b"]}")
    text.append(closing(terms.id))
    if size > SMALL_BYTES:
        yield
    json_size = sum(map(len, text))
    if not binary:
        return Reply(text, json_size, None)
    return Reply(text + binary, json_size + sum(map(len, binary)), json_size)


@functools.lru_cache(256)
def opening(model: str) -> bytes:
    fields = {"model_name": model, "model_version": VERSION, "outputs": ()}
    return msgspec.json.encode(fields).removesuffix(b"]}")


def closing(request_id: str | None) -> bytes:
    return b"]}" if request_id is None else b'],"id":%b}' % msgspec.json.encode(request_id)


@functools.lru_cache(1024)
def declaration(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    fields = {"name": name, "datatype": tensors.datatype_of(dtype), "shape": shape}
    return msgspec.json.encode(fields).removesuffix(b"}")
