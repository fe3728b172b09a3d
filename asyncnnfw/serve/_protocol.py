"""The Open Inference Protocol's messages, to and from arrays. Nothing here knows of HTTP.

It follows the protocol's REST text, and Triton's binary tensor and schedule policy extensions.
"""

import functools
import json
import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from asyncnnfw import InputError, Outputs, TensorInfo
from asyncnnfw._tensors.dtypes import (
    DATATYPES,
    OTHER_DATATYPES,
    Array,
    dtype_named,
    is_bfloat16,
    is_text,
)
from asyncnnfw._tensors.text import as_strings

EXTENSIONS = ["binary_tensor_data", "schedule_policy"]
VERSION = "1"  # A name stands for one model, but many clients always ask for a version.

_NUMPY_NAMES = {name: dtype.name for name, dtype in DATATYPES.items()} | OTHER_DATATYPES
_DATATYPE_NAMES = {own: name for name, own in _NUMPY_NAMES.items()}
_LENGTH = struct.Struct("<I")  # Before each element of binary BYTES data.
_TOP_PRIORITY = 2**31 - 1
# No data vouches for an empty tensor's sizes, yet a model may be run once for each of its rows.
_MAX_EMPTY_SPAN = 2**20
_OPENING_BRACKETS = re.compile(rb"[\[\s]*")

_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class _InputParameters(Struct):
    binary_data_size: _Count | None = None


class _Input(Struct):
    name: str
    shape: Annotated[list[_Count], Meta(max_length=32)]
    datatype: str
    parameters: _InputParameters | None = None
    data: msgspec.Raw = msgspec.Raw()  # Parsed once its type is known.


class _OutputParameters(Struct):
    binary_data: bool | None = None
    classification: Any = None
    shared_memory_region: Any = None


class _Output(Struct):
    name: str
    parameters: _OutputParameters | None = None


class _Parameters(Struct):
    priority: _Count = 0
    timeout: _Count = 0
    binary_data_output: bool = False
    sequence_id: Any = None


class _Message(Struct):
    inputs: list[_Input]
    id: str | None = None
    parameters: _Parameters | None = None
    outputs: list[_Output] | None = None


@dataclass(frozen=True)
class Inference:
    """A request, in the terms of ``Session.run``."""

    id: str | None
    inputs: dict[str, Array]
    priority: int
    timeout: float | None
    outputs: dict[str, bool]  # each wanted output, and whether it goes back as binary data


def describe(tensor: TensorInfo) -> dict[str, object]:
    # The protocol has no way to say that a rank is unknown.
    shape = [-1] if tensor.shape is None else [-1 if n is None else n for n in tensor.shape]
    return {"name": tensor.name, "datatype": _datatype(tensor.dtype), "shape": shape}


@functools.cache
def _datatype(dtype: np.dtype[Any]) -> str:
    return _DATATYPE_NAMES[dtype.name]


@functools.cache
def _dtype(datatype: str) -> np.dtype[Any]:
    return dtype_named(_NUMPY_NAMES[datatype])


def read_request(text: memoryview, binary: memoryview, outputs: Sequence[TensorInfo]) -> Inference:
    """Parse the JSON part of a body, and the binary data after it, for a model's outputs."""
    try:
        message = msgspec.json.decode(text, type=_Message)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise InputError(f"the body is not an inference request: {error}") from None
    parameters = message.parameters or _Parameters()
    if parameters.sequence_id:
        raise InputError("sequences are not supported; send the model's state as an input")
    return Inference(
        id=message.id,
        inputs=_inputs(message.inputs, binary),
        # On the wire, 1 is the most urgent level and 0 means none.
        priority=parameters.priority and max(1, _TOP_PRIORITY + 1 - parameters.priority),
        timeout=parameters.timeout / 1e6 or None,
        outputs=_wanted(message.outputs, parameters.binary_data_output, outputs),
    )


def _inputs(tensors: list[_Input], binary: memoryview) -> dict[str, Array]:
    arrays = {}
    for tensor in tensors:
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        try:
            if tensor.name in arrays:
                raise ValueError("it is given twice")
            if tensor.datatype not in _NUMPY_NAMES:
                raise ValueError(
                    f"datatype must be one of {', '.join(_NUMPY_NAMES)}, got {tensor.datatype!r}"
                )
            if 0 in tensor.shape and math.prod(filter(None, tensor.shape)) > _MAX_EMPTY_SPAN:
                raise ValueError(
                    "the other sizes of an empty tensor must multiply to at most "
                    f"{_MAX_EMPTY_SPAN}, got shape {tensor.shape}"
                )
            if (size is None) == (len(tensor.data) == 0):
                raise ValueError("it needs either data or a binary_data_size parameter")
            if size is None:
                arrays[tensor.name] = _from_json(tensor)
            else:
                arrays[tensor.name] = _from_binary(tensor, size, binary)
                binary = binary[size:]
        except (msgspec.MsgspecError, ValueError, ArithmeticError) as error:
            raise InputError(f"input {tensor.name!r}: {error}") from None
    if binary:
        raise InputError(f"the body has {len(binary)} bytes of binary data that no input claims")
    return arrays


def _from_binary(tensor: _Input, size: int, binary: memoryview) -> Array:
    dtype = _dtype(tensor.datatype)
    needed = size if is_text(dtype) else math.prod(tensor.shape) * dtype.itemsize
    if size != needed:
        raise ValueError(f"shape {tensor.shape} needs {needed} bytes, got binary_data_size {size}")
    if size > len(binary):
        raise ValueError(f"binary_data_size is {size}, but the body has {len(binary)} bytes left")
    if is_text(dtype):
        return _split_bytes(binary[:size], tensor.shape)
    array = np.frombuffer(binary[:size], dtype)  # The native code runs only little-endian.
    if dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
        raise ValueError("each byte of BOOL data must be 0 or 1")
    return array.reshape(tensor.shape)


def _split_bytes(data: memoryview, shape: list[int]) -> Array:
    items, end = [], 0
    while end + _LENGTH.size <= len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        items.append(bytes(data[start:end]))
    if end != len(data) or len(items) != math.prod(shape):
        raise ValueError(
            f"shape {shape} needs {math.prod(shape)} elements of BYTES data, "
            "each after its length in 4 bytes, and nothing else"
        )
    return np.array(items, object).reshape(shape)


def _from_json(tensor: _Input) -> Array:
    """The array is sized by the data that came, never by the shape that was declared."""
    dtype, shape = _dtype(tensor.datatype), tuple(tensor.shape)
    opening = _OPENING_BRACKETS.match(memoryview(tensor.data))
    depth = opening[0].count(b"[") if opening else 0
    if depth not in (1, len(shape)):
        raise ValueError(f"data must be a flat array, or nested as shape {tensor.shape} is")
    with np.errstate(over="raise"):
        # The session rounds to bfloat16, because it checks for overflow.
        read_as = np.float64 if is_bfloat16(dtype) else dtype
        array = np.array(_data_decoder(dtype, depth).decode(tensor.data), read_as)
    if array.shape not in (shape, (math.prod(shape),)):
        raise ValueError(f"data of shape {list(array.shape)} does not fill shape {tensor.shape}")
    return array.reshape(shape)


@functools.cache
def _data_decoder(dtype: np.dtype[Any], depth: int) -> msgspec.json.Decoder[Any]:
    """It refuses what NumPy would convert in silence: fractions, strings, null, and wrap-around."""
    kind: Any = {"b": bool, "O": str}.get(dtype.kind, float)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        # msgspec takes no bound past int64, where NumPy raises by itself.
        kind = Annotated[int, Meta(ge=limits.min, le=limits.max if limits.bits < 64 else None)]
    for _ in range(depth):
        kind = list[kind]
    return msgspec.json.Decoder(kind)


def _wanted(
    asked: list[_Output] | None, binary: bool, outputs: Sequence[TensorInfo]
) -> dict[str, bool]:
    names = [tensor.name for tensor in outputs]
    wanted = {}
    for output in asked or map(_Output, names):
        parameters = output.parameters or _OutputParameters()
        if output.name not in names:
            raise InputError(f"the model has no output {output.name!r}; its outputs are {names}")
        if parameters.classification or parameters.shared_memory_region:
            raise InputError(
                f"output {output.name!r}: classification and shared memory are not supported; "
                "ask for the tensor itself"
            )
        wanted[output.name] = binary if parameters.binary_data is None else parameters.binary_data
    return wanted


def _join_bytes(array: Array) -> bytes:
    items = (text.encode("utf-8", "surrogateescape") for text in as_strings(array))
    return b"".join(_LENGTH.pack(len(item)) + item for item in items)


def write_response(model: str, request: Inference, outputs: Outputs) -> tuple[bytes, list[bytes]]:
    """The JSON part of the body, and the binary data of each output that has some."""
    tensors, binary = [], []
    for name, as_binary in request.outputs.items():
        array = outputs[name]
        tensor: dict[str, object] = {
            "name": name,
            "datatype": _datatype(array.dtype),
            "shape": array.shape,
        }
        if as_binary:
            binary.append(_join_bytes(array) if is_text(array.dtype) else array.tobytes())
            tensor["parameters"] = {"binary_data_size": len(binary[-1])}
        elif is_text(array.dtype):  # msgspec would refuse text that was not UTF-8.
            tensor["data"] = msgspec.Raw(json.dumps(as_strings(array)))
        elif np.isfinite(array).all():
            tensor["data"] = array.ravel().tolist()
        else:  # msgspec would write null for NaN and both infinities alike.
            tensor["data"] = msgspec.Raw(json.dumps(array.ravel().tolist()))
        tensors.append(tensor)
    message = {"model_name": model, "model_version": VERSION, "outputs": tensors}
    if request.id is not None:
        message["id"] = request.id
    return msgspec.json.encode(message), binary
