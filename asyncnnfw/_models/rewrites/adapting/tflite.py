from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from asyncnnfw._errors import InputError, UnsupportedError
from asyncnnfw._models.rewrites.adapting.options import (
    Adapted,
    NewShapes,
    changes_tensors,
    chosen_outputs,
    new_shapes,
    unexposable,
)
from asyncnnfw._models.rewrites.adapting.tflite_file import (
    KINDS,
    EditedGraph,
    Port,
    kind_of,
    listed,
)
from asyncnnfw._options import Options
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.interface import Interface, Sizes, Variable, filled

_DETECTION = b"TFLite_Detection_PostProcess"
# These have no result that tells whether they are needed.
_EFFECTS = {KINDS.CALL_ONCE, KINDS.ASSIGN_VARIABLE, KINDS.HASHTABLE_IMPORT}
_STATEFUL = {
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


def adapt(file: memoryview, _: memoryview, options: Options) -> Adapted:
    root = schema.Model.GetRootAs(file)
    codes = [
        schema.OperatorCodeT.InitFromObj(root.OperatorCodes(i))
        for i in range(root.OperatorCodesLength())
    ]
    asked = changes_tensors(options)
    if not (asked or any(kind_of(c) in _STATEFUL or c.customCode == _DETECTION for c in codes)):
        return Adapted(None, Interface())
    edited = EditedGraph.of(file, options.signature or "")
    if edited is None:
        return Adapted(None, Interface())  # The engine lists the signatures that there are.
    outputs = edited.outputs
    edited.outputs = [outputs[i] for i in chosen_outputs(options.outputs, edited.names("output"))]
    new = _set_shapes(edited, options)
    shapes = _detection_shapes(edited)
    state = _expose_state(edited)
    if options.outputs:
        _drop_unused_operators(edited)
    changed = asked or state is not None
    interface = Interface(
        state or (), output_shapes=shapes, bounds=new.bounds, resized=not new.only_narrow
    )
    return Adapted(edited.pack() if changed else None, interface)


def _set_shapes(edited: EditedGraph, options: Options) -> NewShapes:
    inputs = [edited.tensors[port.tensor] for port in edited.inputs]
    new = new_shapes(options.input_shapes, edited.names("input"), list(map(_declared, inputs)))
    for i, shape in new.shapes.items():
        # An engine prepares the model at the stored sizes, so those that stay dynamic are kept.
        stored = listed(inputs[i].shape) or [1] * len(shape)
        if max(filter(None, shape), default=0) >= 1 << 31:
            raise InputError(f"a TFLite model's sizes must be under 2**31, got {shape}")
        inputs[i].shape = [a if b is None else b for a, b in zip(stored, shape, strict=True)]
        inputs[i].shapeSignature = [-1 if size is None else size for size in shape]
        inputs[i].hasRank |= not shape
    if not new.only_narrow:
        for operator in edited.graph.operators:
            for tensor in (edited.tensors[i] for i in listed(operator.outputs) if i >= 0):
                tensor.shapeSignature = [-1] * len(listed(tensor.shape))
    return new


def _declared(tensor: Any) -> Sizes | None:
    sizes = listed(tensor.shapeSignature) or listed(tensor.shape)
    return tuple(size if size >= 0 else None for size in sizes) if sizes or tensor.hasRank else None


def _detection_shapes(edited: EditedGraph) -> dict[int, Sizes | None]:
    """Converters know nothing of this operator, and store no shapes for its results."""
    shapes: dict[int, Sizes | None] = {}
    for operator in edited.graph.operators:
        if edited.model.operatorCodes[operator.opcodeIndex].customCode == _DETECTION:
            options = flexbuffers.Loads(np.asarray(operator.customOptions).tobytes())
            boxes = options["max_detections"] * options["max_classes_per_detection"]
            known = (1, boxes, 4), (1, boxes), (1, boxes), (1,)
            shapes |= zip(listed(operator.outputs), known, strict=True)
    return {
        i: shapes[port.tensor] for i, port in enumerate(edited.outputs) if port.tensor in shapes
    }


def _drop_unused_operators(edited: EditedGraph) -> None:
    needed, kept = {port.tensor for port in edited.outputs}, []
    for operator in reversed(edited.graph.operators):
        operands = [i for i in listed(operator.inputs) if i >= 0]
        if (
            needed.intersection(listed(operator.outputs))
            or edited.kind(operator) in _EFFECTS
            or any(edited.tensors[i].isVariable for i in operands)
        ):
            kept.append(operator)
            needed.update(operands)
    edited.graph.operators = kept[::-1]


def _expose_state(edited: EditedGraph) -> list[Variable] | None:
    """Turns hidden state into the last inputs and outputs. Returns None if nothing changes."""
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
    """Makes the value that LiteRT's interpreter resets a variable tensor to."""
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
    return unexposable((name[1] or b"").decode(errors="replace"), f"which {problem}")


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
