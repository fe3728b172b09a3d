"""Turns a TFLite graph's hidden state into its last inputs and outputs."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from asyncnnfw._errors import UnsupportedError
from asyncnnfw._models.rewrites.adapting.tflite_file import KINDS, EditedGraph, Port, listed
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.interface import Variable, filled

STATEFUL = {
    KINDS.ASSIGN_VARIABLE,
    KINDS.BIDIRECTIONAL_SEQUENCE_LSTM,
    KINDS.BIDIRECTIONAL_SEQUENCE_RNN,
    KINDS.LSTM,
    KINDS.RNN,
    KINDS.SVDF,
    KINDS.UNIDIRECTIONAL_SEQUENCE_LSTM,
    KINDS.UNIDIRECTIONAL_SEQUENCE_RNN,
}
_TYPE_NAMES = {code: name.lower() for name, code in vars(schema.TensorType).items()}

Name = tuple[bytes, bytes]  # A resource variable's container, and its name in that.


def expose_state(edited: EditedGraph) -> list[Variable] | None:
    """None if the graph is left as it was."""
    resources = _replace_resources(edited)
    given = {port.tensor for port in edited.inputs}
    carried = (resources or []) + [
        (i, i, _zeros(tensor))
        for i, tensor in enumerate(edited.tensors)
        if tensor.isVariable and i not in given
    ]
    for number, (before, after, _) in enumerate(carried):
        edited.inputs.append(Port(before, b"hidden state %d" % number))
        edited.outputs.append(Port(after, b"next hidden state %d" % number))
    state = [Variable(initial) for _, _, initial in carried]
    return state if state or resources is not None else None


def _zeros(tensor: Any) -> Array:
    """What LiteRT's interpreter resets a variable tensor to."""
    dtype, scales = np.dtype(_TYPE_NAMES[tensor.type]), tensor.quantization
    points = listed(scales.zeroPoint) if scales and dtype == np.int8 else []
    return filled(listed(tensor.shape), points[0] if points else 0, dtype)


def _handles(edited: EditedGraph, graph: Any) -> dict[int, Name]:
    return {
        int(each.outputs[0]): (each.builtinOptions.container, each.builtinOptions.sharedName)
        for each in graph.operators or ()
        if edited.kind(each) == KINDS.VAR_HANDLE
    }


def _refuse(name: Name, problem: str) -> UnsupportedError:
    return UnsupportedError(
        f"the model keeps state in the variable {(name[1] or b'').decode(errors='replace')!r}, "
        f"which {problem}, so that each caller cannot be given its own; export the state as inputs "
        "and outputs, and carry it with open_session(..., state={output: input})"
    )


def _replace_resources(edited: EditedGraph) -> list[tuple[int, int, Array]] | None:
    """Connects each read of a variable to the last value that was assigned, or else to a new input.

    Returns that input, the last value and the initial value of each variable that needs one.
    """
    graph, handles = edited.graph, _handles(edited, edited.graph)
    assigns = (each for each in graph.operators if edited.kind(each) == KINDS.ASSIGN_VARIABLE)
    changing = {handles[int(each.inputs[0])] for each in assigns}
    if not changing:
        return None
    inner = {name for each in edited.called() for name in _handles(edited, each).values()}
    if shared := changing & inner:
        raise _refuse(shared.pop(), "a loop or a branch uses")
    initial = _initial_values(edited)
    first: dict[Name, int] = {}
    latest: dict[Name, int] = {}
    same: dict[int, int] = {}
    kept: list[Any] = []
    for operator in graph.operators:
        kind = edited.kind(operator)
        operator.inputs = operands = [same.get(i, i) for i in listed(operator.inputs)]
        tensors = [*operands, *listed(operator.outputs)]
        name = next((handles[i] for i in tensors if handles.get(i) in changing), None)
        if name is None:
            kept.append(operator)
        elif kind == KINDS.ASSIGN_VARIABLE:
            latest[name] = operands[1]
        elif kind == KINDS.READ_VARIABLE and name not in latest:
            first[name] = latest[name] = tensors[-1]
        elif kind == KINDS.READ_VARIABLE:
            same[tensors[-1]] = latest[name]
            if _scale(edited.tensors[tensors[-1]]) != _scale(edited.tensors[latest[name]]):
                raise _refuse(name, "is read at another scale than it is written")
        elif kind != KINDS.VAR_HANDLE:
            raise _refuse(name, "a loop or a branch uses")
    for i, port in enumerate(edited.outputs):
        if port.tensor in same:
            edited.outputs[i] = port._replace(tensor=same[port.tensor])
    graph.operators = kept
    everything = [each for body in (graph, *edited.called()) for each in body.operators or ()]
    if not {KINDS.VAR_HANDLE, KINDS.HASHTABLE} & set(map(edited.kind, everything)):
        graph.operators = [each for each in kept if edited.kind(each) != KINDS.CALL_ONCE]
    for name, i in first.items():
        declared = listed(edited.tensors[i].shapeSignature) or listed(edited.tensors[i].shape)
        if (value := initial.get(name)) is None:
            raise _refuse(name, "has no constant initial value")
        pairs = zip(declared, value.shape, strict=False)
        if value.ndim != len(declared) or any(a not in (-1, b) for a, b in pairs):
            raise _refuse(name, "starts with another shape than it is read with")
    return [(i, latest[name], initial[name]) for name, i in first.items()]


def _scale(tensor: Any) -> object:
    scales = tensor.quantization
    quantized = scales and scales.scale is not None and len(scales.scale)
    return (list(scales.scale), listed(scales.zeroPoint)) if quantized else None


def _initial_values(edited: EditedGraph) -> dict[Name, Array]:
    """The constants that the graph's CALL_ONCE operators assign."""
    initial = {}
    for call in edited.graph.operators:
        if edited.kind(call) != KINDS.CALL_ONCE:
            continue
        graph = edited.model.subgraphs[call.builtinOptions.initSubgraphIndex]
        handles, values = _handles(edited, graph), {}
        for i, tensor in enumerate(graph.tensors or ()):
            data = edited.model.buffers[tensor.buffer].data
            if data is not None and len(data) and not tensor.sparsity:
                values[i] = data.view(_TYPE_NAMES[tensor.type]).reshape(listed(tensor.shape))
        for operator in graph.operators or ():
            kind, operands = edited.kind(operator), listed(operator.inputs)
            if not operands or (value := values.get(operands[-1])) is None:
                continue
            if kind == KINDS.DEQUANTIZE and value.dtype == np.float16:
                values[int(operator.outputs[0])] = value.astype(np.float32)
            elif kind == KINDS.FILL and operands[0] in values:
                values[int(operator.outputs[0])] = filled(
                    listed(values[operands[0]]), value, value.dtype
                )
            elif kind == KINDS.ASSIGN_VARIABLE:
                initial[handles[operands[0]]] = value.copy()
    return initial
