"""Writes the body that answers an inference request, and limits its size."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import msgspec
import numpy as np

from asyncnnfw import InputError, Outputs, Session
from asyncnnfw._streaming.endpoint import served_model
from asyncnnfw._tensors.dtypes import Array, is_text
from asyncnnfw.serve._codec import json_data, tensors
from asyncnnfw.serve._codec.pacing import Steps
from asyncnnfw.serve._codec.requests import RequestOptions
from asyncnnfw.serve._errors import TooLargeError
from asyncnnfw.serve._limits import SMALL_BYTES, quoted
from asyncnnfw.serve._models import Model
from asyncnnfw.serve._repository import VERSION

# A session converts text and maps on the event loop, each tensor in one go.
MAX_CHARACTERS = 2**24
MAX_MAPS = 2**17
MAX_MAP_ENTRIES = 2**19


class Reply(NamedTuple):
    pieces: list[bytes | memoryview]
    size: int
    json_size: int | None
    """This is None if there is no binary data."""


class _Output(NamedTuple):
    """Holds what is known of an output's size before a request runs."""

    follows: list[tuple[int, int]]
    """Each axis that is as long as an input's axis has that input's position and axis here."""
    elements: int
    """This is the product of the other axes, with every dynamic size taken as 1."""
    item_bytes: int
    is_text: bool
    keys: int
    """If the rows become maps, each map has this many keys."""


_outputs: WeakKeyDictionary[Model, list[_Output]] = WeakKeyDictionary()


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLargeError(
            f"the reply would be over the limit of {limit} bytes; send fewer rows at once"
        )


def check_expected_size(model: Model, inputs: Mapping[str, Array], limit: int) -> None:
    """Refuses a request before it runs, if it is known to give too much, or has too much text."""
    if not model.session:
        return
    if (outputs := _outputs.get(model)) is None:
        outputs = _outputs[model] = _outputs_of(model.session)
    positions = served_model(model.session).reader.positions
    shapes = {positions.get(name): array.shape for name, array in inputs.items()}
    size = strings = maps = entries = 0
    for output in outputs:
        elements = output.elements
        for position, axis in output.follows:
            if axis < len(shape := shapes.get(position, ())):
                elements *= shape[axis]
        size += elements * output.item_bytes
        if output.keys:
            maps, entries = maps + elements // output.keys, entries + elements
        elif output.is_text:
            strings += elements
    check_size(size, limit)
    if strings > tensors.MAX_STRINGS or maps > MAX_MAPS or entries > MAX_MAP_ENTRIES:
        raise TooLargeError(
            f"a reply may have {tensors.MAX_STRINGS} strings, and {MAX_MAPS} maps with "
            f"{MAX_MAP_ENTRIES} entries in all; send fewer rows at once",
        )
    texts = (array.flat for array in inputs.values() if is_text(array.dtype))
    if sum(sum(map(len, items)) for items in texts) > MAX_CHARACTERS:
        raise TooLargeError(f"a request may have {MAX_CHARACTERS} characters of text")


def _outputs_of(session: Session) -> list[_Output]:
    layout, interface = served_model(session).layout, served_model(session).reader.interface
    axes = enumerate(layout.input_axes[: len(session.inputs)]) if layout.has_rows else ()
    with_rows = [(i, axis) for i, axis in axes if axis is not None and i not in layout.per_row]
    # The steps of a sequence leave out the inputs that its state feeds.
    rows = next((at for at in with_rows if at[0] not in served_model(session).state.values()), None)
    outputs = []
    for i, info in enumerate(layout.outputs[: len(session.outputs)]):
        follows = {at[1]: source for at, source in layout.padding.trims.items() if at[0] == i}
        if rows and (axis := layout.output_axes[i]) is not None:
            follows[axis] = rows
        sizes = [size for axis, size in enumerate(info.shape or ()) if axis not in follows]
        keys = len(interface.map_keys.get(i, ()))
        elements = keys or math.prod(size for size in sizes if size is not None)
        outputs.append(
            _Output([*follows.values()], elements, info.dtype.itemsize, is_text(info.dtype), keys)
        )
    return outputs


def check_wanted(model: Model, options: RequestOptions) -> None:
    if options.outputs:
        names = [tensor.name for tensor in model.outputs]
        for name in options.outputs:
            if name not in names:
                raise InputError(f"the model has no output {quoted(name)}; its outputs are {names}")


class RequestChecker:
    """Checks a request's outputs and reply size, unless it repeats the request before it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._options: RequestOptions | None = None
        self._model: Callable[[], Model | None] = lambda: None

    def check(self, model: Model, inputs: Mapping[str, Array], options: RequestOptions) -> None:
        if options is not self._options or model is not self._model():
            check_wanted(model, options)
            check_expected_size(model, inputs, self._limit)
            self._options, self._model = options, ref(model)


def write_reply(
    model: str, options: RequestOptions, outputs: Outputs, limit: int, charge: Callable[[int], None]
) -> Steps[Reply]:
    """Writes a reply, and yields only if it is large. It calls `charge` with each part's size."""
    wanted = options.outputs or dict.fromkeys(outputs.keys(), options.binary)
    text: list[bytes | memoryview] = [opening(model)]
    binary: list[bytes | memoryview] = []
    size = 0
    for name, as_binary in wanted.items():
        array = outputs[name]
        if len(text) > 1:
            text.append(b",")
        if as_binary:
            data = yield from tensors.to_bytes(array)
            check_size(size := size + len(data), limit)
            charge(len(data))
            text.append(declaration(name, array.dtype, array.shape, len(data)))
            binary.append(data)
            continue
        check_size(size + 2 * array.size, limit)
        charge(array.nbytes)
        text += declaration(name, array.dtype, array.shape, None), b"["
        for piece in json_data.write(array):
            check_size(size := size + len(piece), limit)
            charge(len(piece))
            text.append(piece)
            if size > SMALL_BYTES:
                yield
        text.append(b"]}")
    text.append(closing(options.id))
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
def declaration(
    name: str, dtype: np.dtype[Any], shape: tuple[int, ...], binary_size: int | None
) -> bytes:
    """Returns an output's whole JSON if its data is binary, or else the part before the data."""
    fields = {"name": name, "datatype": tensors.datatype_of(dtype), "shape": shape}
    if binary_size is None:
        return msgspec.json.encode(fields).removesuffix(b"}") + b',"data":'
    return msgspec.json.encode(fields | {"parameters": {"binary_data_size": binary_size}})
