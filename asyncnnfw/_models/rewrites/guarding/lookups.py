"""Finds the operators that read or write at places which another tensor gives."""

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from asyncnnfw._models.graph import Constant, Graph, ModelGraph, Node
from asyncnnfw._models.readers.ir import ir_bodies
from asyncnnfw._tensors.dtypes import Array


class _Form(NamedTuple):
    """Where an operator has its table and its indices, as positions among its operands."""

    table: int = 0
    indices: int = 1
    axis: str | int | None = "axis"
    """The attribute or the operand that gives the first axis to be indexed, or else that is 0."""
    coordinates: bool = False
    from_end: bool = True


_ROWS = _Form(axis=None, from_end=False)
_COORDINATES = _Form(axis="batch_dims", coordinates=True)
_FORMS: dict[str, dict[str, list[_Form]]] = {
    "onnx": {
        **{kind: [_Form()] for kind in ("Gather", "GatherElements", "Scatter", "ScatterElements")},
        **{kind: [_COORDINATES] for kind in ("GatherND", "ScatterND", "com.microsoft:GatherND")},
        "RotaryEmbedding": [_ROWS._replace(table=1, indices=3)],
        "com.microsoft:RotaryEmbedding": [_ROWS._replace(table=2)],
        "com.microsoft:GatherBlockQuantized": [_Form(axis="gather_axis")],
        "com.microsoft:EmbedLayerNormalization": [
            _ROWS._replace(table=table, indices=ids) for table, ids in ((2, 0), (4, 1), (3, 8))
        ],
    },
    "tflite": {
        "GATHER": [_Form(from_end=False)],
        "GATHER_ND": [_ROWS._replace(coordinates=True)],
        "EMBEDDING_LOOKUP": [_ROWS._replace(table=1, indices=0)],
    },
    "openvino": {
        "Gather": [_Form(axis=2)],
        "GatherElements": [_Form()],
        **{kind: [_Form(axis=3)] for kind in ("ScatterUpdate", "ScatterElementsUpdate")},
        **{kind: [_COORDINATES] for kind in ("GatherND", "ScatterNDUpdate")},
        **{
            f"Embedding{kind}": [_ROWS]
            for kind in ("BagOffsets", "BagOffsetsSum", "BagPacked", "BagPackedSum", "SegmentsSum")
        },
    },
}
# Kinds of operator in all three formats, by what becomes of their first operand.
_KEEP_VALUES = {"Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_KEEP_VALUES |= {"EXPAND_DIMS", "RESHAPE", "SQUEEZE", "TRANSPOSE"}
_PICK_VALUES = {"Broadcast", "Expand", "Slice", "StridedSlice", "SLICE", "STRIDED_SLICE"}
_KEEP_SHAPE = {"Cast", "Convert", "DequantizeLinear", "Identity", "DEQUANTIZE"}
_GIVE_SHAPE = {"Shape", "ShapeOf", "SHAPE"}
# The attribute of a cast, with a value that stands for int32 or int64.
_TO_INDEX = {
    ("to", 6),
    ("to", 7),
    ("kind", "i"),
    *(("destination_type", t) for t in ("i32", "i64")),
}
_CALLS = "thenSubgraphIndex", "elseSubgraphIndex", "condSubgraphIndex", "bodySubgraphIndex"


class Lookup(NamedTuple):
    """One node's use of indices that may be out of range."""

    table: int
    indices: int
    axis: int | None
    """The axis is None if only a run can tell it."""
    coordinates: bool
    """Whether the indices' last axis holds a place on each of several axes, from `axis` on."""
    from_end: bool
    """Whether -1 is the last place."""
    length: int | None
    """The table's size on `axis`, if no request can change that."""
    at_an_end: bool
    """Whether it takes the first or the last place, which only an empty table lacks."""


class InputLookup(NamedTuple):
    """Indices that are an input's own values. See IndexInput in csrc/formats/tflite.h."""

    input: int
    length: int
    table_input: int
    axis: int
    from_end: bool


@dataclass
class Lookups:
    """A model's lookups, except for those whose indices are sure to be in range."""

    of_inputs: list[InputLookup] = field(default_factory=list)
    computed: dict[Node, list[Lookup]] = field(default_factory=dict)


def find_lookups(model: ModelGraph) -> Lookups:
    found, seen = Lookups(), {model.main}
    pending = [_Scope(model.main)]
    while pending:
        scope = pending.pop()
        for node in scope.graph.nodes:
            for form in _FORMS[model.operators].get(node.kind, ()):
                if any(node.inputs[form.indices : form.indices + 1]):
                    scope.classify(node, form, scope.graph is model.main, found)
            pending += [_Scope(body, scope) for body in node.bodies]
            for called in _called(model, node):
                if called and called not in seen:
                    seen.add(called)
                    pending.append(_Scope(called))
    return found


def _called(model: ModelGraph, node: Node) -> Iterator[Graph | None]:
    """Yields the graphs that a node runs, other than those that can read the tensors around it."""
    if model.operators == "openvino":
        yield from ir_bodies(node)
    elif model.operators == "tflite":
        yield from (model.functions(str(node.attributes.get(name))) for name in _CALLS)
    else:
        yield model.functions(node.kind)


class _Scope:
    """Knows what makes each tensor that a graph can read."""

    def __init__(self, graph: Graph, outer: "_Scope | None" = None) -> None:
        self.graph = graph
        own: dict[str, Node | Constant | None] = {
            **graph.constants,
            **dict.fromkeys(graph.inputs),
            **{name: node for node in graph.order for name in node.outputs},
        }
        self._makers: ChainMap[str, Node | Constant | None] = (
            outer._makers.new_child(own) if outer else ChainMap(own)
        )

    def classify(self, node: Node, form: _Form, is_main: bool, found: Lookups) -> None:
        table, indices = node.inputs[form.table], node.inputs[form.indices]
        axis, length, declared = self._axis(node, form), None, None
        if axis is not None and not form.coordinates:
            if weights := self._constant(self._origin(table, _KEEP_SHAPE)):
                length = weights.shape[axis]
            shape = self.graph.declared(table)
            declared = length or (shape[axis] if shape else None)

        places = self._values(self._origin(indices, _KEEP_VALUES | _PICK_VALUES))
        at_an_end = False
        if places is not None:
            least, most = places.min(initial=0), places.max(initial=0)
            at_an_end = -form.from_end <= least and most == 0
            maker = self._makers.get(table)
            if (isinstance(maker, Node) and maker.kind in _GIVE_SHAPE) or (
                isinstance(declared, int) and -declared * form.from_end <= least and most < declared
            ):
                return

        inputs = list(self.graph.inputs) if is_main and not form.coordinates else []
        source = self._origin(indices, _KEEP_VALUES)
        if axis is not None and source in inputs and (length is not None or table in inputs):
            table_input = inputs.index(table) if length is None else -1
            found.of_inputs.append(
                InputLookup(inputs.index(source), length or 0, table_input, axis, form.from_end)
            )
        else:
            lookup = Lookup(
                form.table, form.indices, axis, form.coordinates, form.from_end, length, at_an_end
            )
            found.computed.setdefault(node, []).append(lookup)

    def _axis(self, node: Node, form: _Form) -> int | None:
        if isinstance(form.axis, int):
            values = self._values(self._origin(node.inputs[form.axis], _KEEP_VALUES))
            return None if values is None else int(values.item())
        given = node.attributes.get(form.axis or "", 0)
        return int(given) if isinstance(given, int | str) else None

    def _origin(self, name: str, kinds: set[str]) -> str:
        """Traces a tensor back through operators of these kinds, and through casts to indices."""
        for _ in range(64):  # A damaged graph may have a cycle.
            node = self._makers.get(name)
            if not isinstance(node, Node) or not (
                node.kind in kinds
                or (
                    node.kind in ("Cast", "Convert", "CAST")
                    and any(node.attributes.get(key) == value for key, value in _TO_INDEX)
                )
            ):
                break
            name = node.inputs[0]
        return name

    def _constant(self, name: str) -> Constant | None:
        maker = self._makers.get(name)
        if isinstance(maker, Node) and maker.kind == "Constant":
            maker = maker.attributes.get("value")
        return maker if isinstance(maker, Constant) else None

    def _values(self, name: str) -> Array | None:
        constant = self._constant(name)
        return constant.read() if constant else None
