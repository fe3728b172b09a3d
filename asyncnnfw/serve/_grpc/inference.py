"""Reads a ModelInferRequest as arrays, and writes arrays as a ModelInferResponse."""

import io
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from asyncnnfw import InputError, Outputs
from asyncnnfw._models.encoding import Part, field
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw.serve._codec import replies, tensors
from asyncnnfw.serve._codec.pacing import Steps
from asyncnnfw.serve._codec.requests import RequestOptions, priority_of, unsupported_output
from asyncnnfw.serve._grpc.messages import MESSAGES
from asyncnnfw.serve._grpc.sizes import MAX_OUTLINE_BYTES, damaged, measure
from asyncnnfw.serve._limits import MAX_NAME, MAX_TENSORS, SMALL_BYTES, quoted
from asyncnnfw.serve._repository import VERSION
from asyncnnfw.serve._sequences import step_of

# Each datatype uses one field of an input's contents. Floats of 16 bits have none.
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}
_VALUES_IN_A_STEP = 2**14
_BYTES_IN_A_STEP = 2**20
_RAW_OUTPUT_CONTENTS = 6  # This is a field's number in the response.


def decode(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise damaged() from None


def parse(data: bytes, charge: Callable[[int], None]) -> Steps[tuple[Any, Sequence[Part]]]:
    """Returns the request and its raw contents, and calls `charge` with the bytes they need."""
    charge(len(data))
    raw: Sequence[Part] = ()
    if len(data) > MAX_OUTLINE_BYTES:
        data, raw, integer_bytes = yield from measure(data)
        charge(integer_bytes)
    request = decode(MESSAGES.ModelInferRequest, data)
    if len(data) > SMALL_BYTES:
        yield
    if max(len(request.inputs), len(request.outputs)) > MAX_TENSORS:
        raise InputError(f"a request may have {MAX_TENSORS} inputs, and name as many outputs")
    if len(request.id) > MAX_NAME:
        raise InputError(f"a request's id may have {MAX_NAME} characters")
    return request, raw or request.raw_input_contents


def read_options(request: Any) -> RequestOptions:
    for output in request.outputs:
        asked = output.parameters
        if asked and (_value(asked, "classification") or "shared_memory_region" in asked):
            raise unsupported_output(output.name)
    wanted = {output.name: True for output in request.outputs} or None
    if not (given := request.parameters):
        return RequestOptions(request.id, outputs=wanted)
    step = step_of(*(_value(given, f"sequence_{part}") for part in ("id", "start", "end")))
    priority, microseconds = priority_of(_count(given, "priority")), _count(given, "timeout")
    return RequestOptions(request.id, priority, microseconds / 1e6 or None, step, wanted)


def _value(parameters: Any, key: str) -> object:
    choice = key in parameters and parameters[key].WhichOneof("choice")
    return getattr(parameters[key], choice) if choice else None


def _count(parameters: Any, key: str) -> int:
    value = _value(parameters, key) or 0
    if type(value) is not int or value < 0:
        raise InputError(f"{key} must be an integer from 0 up, got {quoted(value)}")
    return value


def read_inputs(request: Any, raw: Sequence[Part]) -> Steps[dict[str, Array]]:
    if raw and len(raw) != len(request.inputs):
        raise InputError(
            f"raw_input_contents needs one item for each of the {len(request.inputs)} inputs, "
            f"got {len(raw)}"
        )
    arrays: dict[str, Array] = {}
    strings = 0
    for position, tensor in enumerate(request.inputs):
        name, datatype = tensor.name, tensor.datatype
        try:
            if len(name) > MAX_NAME:
                raise InputError(f"a name may have {MAX_NAME} characters")
            if name in arrays:
                raise InputError("it is given twice")
            if "shared_memory_region" in tensor.parameters:
                raise InputError("shared memory is not supported; send the tensor itself")
            dtype = tensors.checked_dtype(datatype, shape := list(tensor.shape))
            if datatype == "BYTES":
                tensors.check_strings(strings := strings + math.prod(shape))
            if not raw:
                arrays[name] = yield from _from_contents(tensor, dtype, shape)
            elif tensor.HasField("contents") and tensor.contents.ListFields():
                raise InputError("it has both contents and raw_input_contents")
            else:
                arrays[name] = yield from tensors.from_bytes(
                    dtype, shape, memoryview(raw[position])
                )
        except ValueError as error:
            raise InputError(f"input {quoted(name)}: {error}") from None
        yield
    return arrays


def _from_contents(tensor: Any, dtype: np.dtype[Any], shape: Sequence[int]) -> Steps[Array]:
    if tensor.datatype not in _CONTENTS:
        raise InputError(f"{tensor.datatype} data must be sent as raw_input_contents")
    values = getattr(tensor.contents, key := _CONTENTS[tensor.datatype])
    if len(values) != math.prod(shape):
        raise InputError(
            f"shape {shape} needs {math.prod(shape)} values in {key}, got {len(values)}"
        )
    array = np.empty(len(values), dtype)
    for start in range(0, len(values), _VALUES_IN_A_STEP):
        piece = values[start : start + _VALUES_IN_A_STEP]
        if dtype.kind in "iu" and dtype.itemsize < 4:
            limits = np.iinfo(dtype)
            if min(piece) < limits.min or max(piece) > limits.max:
                raise InputError(f"each value must be from {limits.min} to {limits.max}")
        array[start : start + len(piece)] = piece
        yield
    return array.reshape(shape)


def write_response(
    head: Any, options: RequestOptions, outputs: Outputs, limit: int, charge: Callable[[int], None]
) -> Steps[list[Part]]:
    """Encodes the response in parts, since setting a field would copy a tensor three times."""
    head.model_version = VERSION
    parts: list[Part] = []
    size = 0
    for name in options.outputs or outputs.keys():
        array = outputs[name]
        head.outputs.add(name=name, datatype=tensors.datatype_of(array.dtype), shape=array.shape)
        data = yield from tensors.to_bytes(array)
        replies.check_size(size := size + len(data), limit)
        charge(len(data))
        parts += field(_RAW_OUTPUT_CONTENTS, [data])
    return [head.SerializeToString(), *parts]


def join(parts: Sequence[Part]) -> Steps[bytes]:
    if sum(map(len, parts)) <= _BYTES_IN_A_STEP:
        return b"".join(parts)
    whole = io.BytesIO()  # Its `getvalue` makes no copy.
    for part in parts:
        for start in range(0, len(part), _BYTES_IN_A_STEP):
            whole.write(part[start : start + _BYTES_IN_A_STEP])
            yield
    return whole.getvalue()
