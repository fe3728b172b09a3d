"""Adapts a TFLite file."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from asyncnnfw._errors import InputError
from asyncnnfw._models.rewrites.adapting.tflite_file import KINDS, EditedGraph, kind_of, listed
from asyncnnfw._models.rewrites.adapting.tflite_state import STATEFUL, expose_state
from asyncnnfw._models.rewrites.adapting.wishes import Adapted, NewShapes, Wishes
from asyncnnfw._tensors.interface import Interface, Sizes

_DETECTION = b"TFLite_Detection_PostProcess"
# These have no result that tells whether they are needed.
_EFFECTS = {KINDS.CALL_ONCE, KINDS.ASSIGN_VARIABLE, KINDS.HASHTABLE_IMPORT}


def adapt(file: memoryview, _: memoryview, wishes: Wishes) -> Adapted:
    root = schema.Model.GetRootAs(file)
    codes = [
        schema.OperatorCodeT.InitFromObj(root.OperatorCodes(i))
        for i in range(root.OperatorCodesLength())
    ]
    if not (wishes or any(kind_of(c) in STATEFUL or c.customCode == _DETECTION for c in codes)):
        return Adapted(None, Interface())
    edited = EditedGraph.of(file, wishes.signature)
    if edited is None:
        return Adapted(None, Interface())  # The engine lists the signatures that there are.
    outputs = edited.outputs
    edited.outputs = [outputs[i] for i in wishes.chosen_outputs(edited.names("output"))]
    new = _set_shapes(edited, wishes)
    shapes = _detection_shapes(edited)
    state = expose_state(edited)
    if wishes.outputs:
        _drop_unused_operators(edited)
    changed = wishes or state is not None
    interface = Interface(
        state or (), output_shapes=shapes, bounds=new.bounds, resized=not new.only_narrow
    )
    return Adapted(edited.pack() if changed else None, interface)


def _set_shapes(edited: EditedGraph, wishes: Wishes) -> NewShapes:
    inputs = [edited.tensors[port.tensor] for port in edited.inputs]
    new = wishes.new_shapes(edited.names("input"), list(map(_declared, inputs)))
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
