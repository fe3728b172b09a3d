from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from asyncnnfw._models.graph import Graph, ModelGraph
from asyncnnfw._models.rewrites.adapting.tflite_file import KINDS, EditedGraph, Port, listed
from asyncnnfw._models.rewrites.guarding.lookups import Lookup
from asyncnnfw._models.rewrites.guarding.writer import PREFIX, GuardWriter, Kind
from asyncnnfw._models.source import ModelSource, mapped, private_copy

_KINDS = {
    "add": ("ADD", "AddOptions"),
    "multiply": ("MUL", "MulOptions"),
    "less": ("LESS", "LessOptions"),
    "and": ("LOGICAL_AND", "LogicalAndOptions"),
    "not": ("LOGICAL_NOT", "LogicalNotOptions"),
}
_TYPES = schema.TensorType


class Writer(GuardWriter[int]):
    def rewrite(self, source: ModelSource, model: ModelGraph, signature: str) -> ModelSource:
        edited = EditedGraph.of(mapped(source.blob), signature)
        assert edited is not None
        self._file, self._model = edited.model, model
        self._extended: set[int] = set()
        self._target = edited.graph
        edited.outputs.append(Port(self._graph(model.main), PREFIX.encode()))
        return replace(source, blob=private_copy([edited.pack()], "tflite"))

    def _graph(self, graph: Graph) -> int:
        """Guards `_target`, which was read as `graph`. Returns its count."""
        old, self._target.operators, counts = self._target.operators or [], [], []
        for operator, node in zip(old, graph.nodes, strict=True):
            operator.inputs, operator.outputs = listed(operator.inputs), listed(operator.outputs)
            counts += self.guard(node, operator.inputs)
            if node.kind in ("IF", "WHILE"):
                # The count goes in as 0 and comes out, as a loop's other tensors do.
                for name, number in node.attributes.items():
                    self._extend(number, returns_count=name != "condSubgraphIndex")
                operator.inputs.append(self.total(None))
                operator.outputs.append(self._tensor(_TYPES.FLOAT32, [1]))
                counts.append(operator.outputs[-1])
            self._target.operators.append(operator)
        return self.add_up(counts)

    def _extend(self, number: int, returns_count: bool) -> None:
        if number in self._extended or not (graph := self._model.functions(str(number))):
            return
        self._extended.add(number)
        outer, self._target = self._target, self._file.subgraphs[number]
        self._target.inputs = [*listed(self._target.inputs), self._tensor(_TYPES.FLOAT32, [1])]
        if returns_count:
            count = self.operator("add", self._target.inputs[-1], self._graph(graph))
            self._target.outputs = [*listed(self._target.outputs), count]
        self._target = outer

    def _tensor(self, kind: int, shape: list[int], signature: Any = None) -> int:
        tensors = self._target.tensors
        name = f"{PREFIX}{self._file.subgraphs.index(self._target)}/{len(tensors)}"
        tensors.append(
            schema.TensorT(shape, kind, name=name, shapeSignature=signature, hasRank=True)
        )
        return len(tensors) - 1

    def _constant(self, values: Any) -> int:
        array = np.asarray(values)
        tensor = self._tensor(getattr(_TYPES, array.dtype.name.upper()), list(array.shape))
        self._target.tensors[tensor].buffer = len(self._file.buffers)
        self._file.buffers.append(schema.BufferT(np.frombuffer(array.tobytes(), np.uint8)))
        return tensor

    def _like(self, tensor: int, kind: int | None = None) -> int:
        old = self._target.tensors[tensor]
        return self._tensor(
            old.type if kind is None else kind, listed(old.shape), old.shapeSignature
        )

    def _add(self, kind: str, options: str, operands: list[int], result: int, **fields: Any) -> int:
        code = getattr(KINDS, kind)
        self._file.operatorCodes.append(schema.OperatorCodeT(code, builtinCode=code))
        operator = schema.OperatorT(len(self._file.operatorCodes) - 1, operands, [result])
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
        operator.builtinOptions = getattr(schema, f"{options}T")(**fields)
        self._target.operators.append(operator)
        return result

    def _convert(self, tensor: int, kind: int) -> int:
        if (old := self._target.tensors[tensor].type) == kind:
            return tensor
        result = self._like(tensor, kind)
        return self._add("CAST", "CastOptions", [tensor], result, inDataType=old, outDataType=kind)

    def operator(self, kind: Kind, *operands: int) -> int:
        largest = max(operands, key=lambda each: len(listed(self._target.tensors[each].shape)))
        result = self._like(largest, _TYPES.BOOL if kind == "less" else None)
        return self._add(*_KINDS[kind], list(operands), result)

    def cast(self, values: int, like: int) -> int:
        is_wide = self._target.tensors[like].type == _TYPES.INT64
        return self._convert(values, _TYPES.INT64 if is_wide else _TYPES.INT32)

    def integers(self, values: int | list[int], like: int) -> int:
        is_wide = self._target.tensors[like].type == _TYPES.INT64
        return self._constant(np.array(values, np.int64 if is_wide else np.int32))

    def lengths(self, table: int, indices: int, lookup: Lookup) -> int:
        rank = len(listed(self._target.tensors[table].shape))
        shape = self._tensor(_TYPES.INT32, [rank])
        self._add("SHAPE", "ShapeOptions", [table], shape, outType=_TYPES.INT32)
        axes: Any = range(rank)[lookup.axis or 0]
        if lookup.coordinates:
            axes = range(listed(self._target.tensors[indices].shape)[-1])
        result = self._tensor(_TYPES.INT32, list(np.shape(axes)))
        self._add("GATHER", "GatherOptions", [shape, self._constant(np.int32(axes))], result)
        return self.cast(result, indices)

    def total(self, values: int | None) -> int:
        if values is None:
            return self._constant(np.zeros(1, np.float32))
        size = int(np.prod(listed(self._target.tensors[values].shape)))
        operands = [self._convert(values, _TYPES.FLOAT32), self._constant(np.array([-1], np.int32))]
        flat = self._tensor(_TYPES.FLOAT32, [size], [-1])
        self._add("RESHAPE", "ReshapeOptions", operands, flat, newShape=[-1])
        operands = [flat, self._constant(np.zeros(1, np.int32))]
        result = self._tensor(_TYPES.FLOAT32, [1])
        return self._add("SUM", "ReducerOptions", operands, result, keepDims=True)
