"""Reads an inference request's body, in the protocol's JSON or with Triton's binary extension."""

import codecs
import functools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct

from asyncnnfw import InputError, TensorInfo
from asyncnnfw._tensors.dtypes import Array, is_text
from asyncnnfw.serve._codec import json_data, outline, tensors
from asyncnnfw.serve._codec.pacing import Steps
from asyncnnfw.serve._limits import MAX_NAME, MAX_TENSORS, quoted
from asyncnnfw.serve._sequences import SequenceStep, step_of

_MAX_CACHED_BYTES = 2048

_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Name = Annotated[str, Meta(max_length=MAX_NAME)]
_Scalar = bool | int | float | str | None


class _InputParameters(Struct, gc=False):
    binary_data_size: _Count | None = None


class _Input(Struct, gc=False):
    name: _Name
    shape: Annotated[tuple[_Count, ...], Meta(max_length=tensors.MAX_RANK)]
    datatype: str
    parameters: _InputParameters | None = None
    data: msgspec.Raw = msgspec.Raw()  # It is parsed once its type is known.


class _OutputParameters(Struct, gc=False):
    binary_data: bool | None = None
    classification: _Scalar = None
    shared_memory_region: _Scalar = None


class _Output(Struct, gc=False):
    name: _Name
    parameters: _OutputParameters | None = None


class _Parameters(Struct, gc=False):
    priority: _Count = 0
    timeout: _Count = 0
    binary_data_output: bool = False
    sequence_id: _Scalar = None
    sequence_start: _Scalar = None
    sequence_end: _Scalar = None


class _Message(Struct, gc=False):
    inputs: Annotated[list[_Input], Meta(max_length=MAX_TENSORS)]
    id: _Name | None = None
    parameters: _Parameters | None = None
    outputs: Annotated[list[_Output], Meta(max_length=MAX_TENSORS)] | None = None


_decode = msgspec.json.Decoder(_Message).decode


class RequestOptions(NamedTuple):
    """Holds all of a request but its inputs. Requests with the same outline may share one."""

    id: str | None = None
    priority: int = 0
    timeout: float | None = None
    step: SequenceStep | None = None
    outputs: dict[str, bool] | None = None
    """This maps each wanted output to whether it goes back as binary data. None means all."""
    binary: bool = False
    """If all outputs are wanted, this says whether they go back as binary data."""


def priority_of(level: int) -> int:
    """Converts Triton's level, where 1 is the most urgent and 0 is none, to a session's."""
    return level and max(1, 2**31 - level)


class _Declared(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    binary_size: int | None
    data: int | memoryview
    """This is the number of an array that was taken out of the outline, or the JSON itself."""


def read_request(
    body: bytes | bytearray, json_size: int, charge: Callable[[int], None]
) -> Steps[tuple[dict[str, Array], RequestOptions]]:
    """Reads the JSON and any binary data after it. It calls `charge` with each new array's size."""
    text, arrays = yield from outline.split(body, json_size)
    declared, options = parse_outline(text)
    yield
    inputs = {}
    binary = memoryview(body)[json_size:]
    for name, dtype, shape, size, data in declared:
        try:
            if size is None:
                source = arrays[data] if isinstance(data, int) else data
                inputs[name] = yield from json_data.read(source, dtype, shape, charge)
                yield
            elif size > len(binary):
                raise InputError(
                    f"binary_data_size is {size}, but the body has {len(binary)} bytes left"
                )
            else:
                inputs[name] = yield from tensors.from_bytes(dtype, shape, binary[:size])
                binary = binary[size:]
        except (msgspec.MsgspecError, ValueError, ArithmeticError, RecursionError) as error:
            raise InputError(f"input {quoted(name)}: {error}") from None
    if binary:
        raise InputError(f"the body has {len(binary)} bytes of binary data that no input claims")
    return inputs, options


def parse_outline(text: bytes) -> tuple[list[_Declared], RequestOptions]:
    return _parse_cached(text) if len(text) <= _MAX_CACHED_BYTES else _parse(text)


def _parse(text: bytes) -> tuple[list[_Declared], RequestOptions]:
    try:
        message = _decode(text.removeprefix(codecs.BOM_UTF8))
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise InputError(f"the body is not an inference request: {error}") from None
    declared: dict[str, _Declared] = {}
    strings = 0
    for tensor in message.inputs:
        try:
            if tensor.name in declared:
                raise InputError("it is given twice")
            declared[tensor.name] = _declare(tensor)
            if tensor.datatype == "BYTES":
                tensors.check_strings(strings := strings + math.prod(tensor.shape))
        except InputError as error:
            raise InputError(f"input {quoted(tensor.name)}: {error}") from None
    parameters = message.parameters or _Parameters()
    binary = parameters.binary_data_output
    return list(declared.values()), RequestOptions(
        message.id,
        priority_of(parameters.priority),
        parameters.timeout / 1e6 or None,
        step_of(parameters.sequence_id, parameters.sequence_start, parameters.sequence_end),
        {each.name: _as_binary(each, binary) for each in message.outputs or ()} or None,
        binary,
    )


_parse_cached = functools.lru_cache(256)(_parse)


def _declare(tensor: _Input) -> _Declared:
    dtype = tensors.checked_dtype(tensor.datatype, tensor.shape)
    size = tensor.parameters.binary_data_size if tensor.parameters else None
    data = memoryview(tensor.data)
    if (size is None) == (len(data) == 0):
        raise InputError("it needs either data or a binary_data_size parameter")
    if size is not None:
        tensors.check_byte_size(dtype, tensor.shape, size)
    number = outline.number_of(data)
    return _Declared(tensor.name, dtype, tensor.shape, size, data if number is None else number)


def _as_binary(output: _Output, default: bool) -> bool:
    parameters = output.parameters or _OutputParameters()
    if parameters.classification or parameters.shared_memory_region:
        raise unsupported_output(output.name)
    return default if parameters.binary_data is None else parameters.binary_data


def unsupported_output(name: str) -> InputError:
    fault = "classification and shared memory are not supported; ask for the tensor itself"
    return InputError(f"output {quoted(name)}: {fault}")


def read_bare_tensor(
    body: bytes | bytearray, inputs: Sequence[TensorInfo]
) -> Steps[tuple[dict[str, Array], RequestOptions]]:
    """Reads a body with no JSON as the model's one input. All outputs go back as binary data."""
    if len(inputs) != 1:
        names = [tensor.name for tensor in inputs]
        raise InputError(f"a body that is only a tensor needs a model of one input, not {names}")
    (info,) = inputs
    try:
        if is_text(info.dtype):
            array = np.array([bytes(body)], object).reshape(_shape_for(info, 1))
        else:
            count, rest = divmod(len(body), info.dtype.itemsize)
            if rest or not count:
                raise InputError(f"{len(body)} bytes are not one or more {info.dtype} values")
            shape = _shape_for(info, count)
            array = yield from tensors.from_bytes(info.dtype, shape, memoryview(body))
    except InputError as error:
        raise InputError(f"input {info.name!r}: {error}") from None
    return {info.name: array}, RequestOptions(binary=True)


def _shape_for(info: TensorInfo, count: int) -> list[int]:
    """Finds one size from the count. If two are dynamic, the first is taken as a batch of 1."""
    shape = tensors.sizes_of(info)
    if shape[:1] == [-1] and -1 in shape[1:]:
        shape[0] = 1
    elif shape[:1] == [1] and -1 not in shape:
        shape[0] = -1  # The session says whether this model takes more rows.
    if shape.count(-1) > 1 and count > 1:
        raise InputError(
            f"the body's size cannot settle shape {tensors.sizes_of(info)}; send JSON that gives it"
        )
    others = abs(math.prod(shape))
    shape = [count // max(others, 1) if size == -1 else size for size in shape]
    if math.prod(shape) != count:
        raise InputError(f"{count} elements do not fill shape {tensors.sizes_of(info)}")
    return shape
