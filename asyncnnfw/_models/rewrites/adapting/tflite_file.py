"""Unpacks one graph of a TFLite file into objects that can be changed, and packs it again."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from asyncnnfw._errors import UnsupportedError

KINDS = schema.BuiltinOperator


def listed(vector: Any) -> list[int]:
    return [] if vector is None else [int(number) for number in vector]


def kind_of(code: Any) -> int:
    return int(max(code.builtinCode, code.deprecatedBuiltinCode))


class Port(NamedTuple):
    tensor: int
    name: bytes | None  # Its name in the signature.


@dataclass
class EditedGraph:
    model: Any
    graph: Any
    signature: Any
    inputs: list[Port]
    outputs: list[Port]

    @classmethod
    def of(cls, file: memoryview, signature: str) -> Self | None:
        """Returns None if the file has no such signature. The weights are not copied."""
        root = schema.Model.GetRootAs(file)
        # Many offsets may lead to one object, so a small file could take for ever to unpack.
        if any(total > 4 * len(file) for total in itertools.accumulate(_sizes(root))):
            raise ValueError("its tables overlap")
        model = schema.ModelT.InitFromObj(root)
        for buffer in model.buffers or ():
            if buffer.offset > 1:  # It is stored after the flatbuffer.
                buffer.data = np.frombuffer(file, np.uint8, buffer.size, buffer.offset)
                buffer.offset = buffer.size = 0
        wanted = signature.encode()
        found = (each for each in model.signatureDefs or () if wanted in (b"", each.signatureKey))
        chosen = next(found, None)
        if signature and not chosen:
            return None
        graph = model.subgraphs[chosen.subgraphIndex if chosen else 0]
        graph.operators = graph.operators or []
        inputs = _ports(graph.inputs, chosen and chosen.inputs)
        return cls(model, graph, chosen, inputs, _ports(graph.outputs, chosen and chosen.outputs))

    @property
    def tensors(self) -> list[Any]:
        return self.graph.tensors  # type: ignore[no-any-return]

    def kind(self, operator: Any) -> int:
        return kind_of(self.model.operatorCodes[operator.opcodeIndex])

    def names(self, kind: str) -> list[list[str]]:
        """Lists the names that each "input" or "output" answers to in a session."""
        return [
            [n.decode(errors="replace") for n in (port.name, self.tensors[port.tensor].name) if n]
            or [f"{kind}_{position}"]
            for position, port in enumerate(self.inputs if kind == "input" else self.outputs)
        ]

    def called(self) -> list[Any]:
        """Lists the other graphs that this one's loops and branches can enter."""
        graphs = [self.graph]
        for graph in graphs:
            for operator in graph.operators or ():
                for options in filter(None, (operator.builtinOptions, operator.builtinOptions2)):
                    for name, value in vars(options).items():
                        if "SubgraphInd" in name and name != "initSubgraphIndex":
                            found = (self.model.subgraphs[i] for i in np.ravel(value))
                            graphs += [each for each in found if each not in graphs]
        return graphs[1:]

    def pack(self) -> memoryview:
        """Leaves out what is no longer used, since an engine may refuse even that."""
        model = self.model
        self._number_tensors()
        runs_once = any(self.kind(each) == KINDS.CALL_ONCE for each in self.graph.operators)
        if len(model.signatureDefs or ()) <= 1 and not runs_once and not self.called():
            model.subgraphs = [self.graph]
            if self.signature:
                self.signature.subgraphIndex = 0
        operators = [each for graph in model.subgraphs for each in graph.operators or ()]
        used = sorted({operator.opcodeIndex for operator in operators})
        model.operatorCodes = [model.operatorCodes[i] for i in used]
        for operator in operators:
            operator.opcodeIndex = used.index(operator.opcodeIndex)
        size = sum(len(buffer.data) for buffer in model.buffers if buffer.data is not None)
        if size > 2_000_000_000 or any(each.largeCustomOptionsOffset > 1 for each in operators):
            raise UnsupportedError(
                "outputs=, input_shapes= and hidden state need a TFLite file that can be "
                "rewritten: under 2 GB, and not compiled for an NPU"
            )
        model.buffers = [_AlignedBuffer(buffer.data) for buffer in model.buffers]
        builder = flatbuffers.Builder(min(size + (1 << 20), flatbuffers.Builder.MAX_BUFFER_SIZE))
        builder.Finish(model.Pack(builder), b"TFL3")
        return memoryview(builder.Bytes)[builder.Head() :]

    def _number_tensors(self) -> None:
        graph, fields = self.graph, ("inputs", "outputs", "intermediates")
        used = {i for each in graph.operators for f in fields for i in listed(getattr(each, f))}
        kept = sorted((used | {port.tensor for port in self.inputs + self.outputs}) - {-1})
        number = {-1: -1} | {old: new for new, old in enumerate(kept)}
        graph.tensors = [graph.tensors[i] for i in kept]
        for operator in graph.operators:
            for field in fields:
                setattr(operator, field, [number[i] for i in listed(getattr(operator, field))])
        for field, ports in ("inputs", self.inputs), ("outputs", self.outputs):
            setattr(graph, field, [number[port.tensor] for port in ports])
            if self.signature:
                named = [schema.TensorMapT(p.name, number[p.tensor]) for p in ports if p.name]
                setattr(self.signature, field, named)


def _sizes(root: Any) -> Iterator[int]:
    """Estimates the bytes that each graph, tensor and operator takes when it shares none."""
    for graph in map(root.Subgraphs, range(root.SubgraphsLength())):
        yield 16 + graph.InputsLength() + graph.OutputsLength()
        for tensor in map(graph.Tensors, range(graph.TensorsLength())):
            yield 16 + tensor.ShapeLength() + len(tensor.Name() or b"")
        for operator in map(graph.Operators, range(graph.OperatorsLength())):
            yield 16 + operator.InputsLength() + operator.OutputsLength()


def _ports(tensors: Any, entries: Any) -> list[Port]:
    """A tensor may be an output under several names."""
    names: dict[int, list[bytes]] = {}
    for entry in entries or ():
        names.setdefault(entry.tensorIndex, []).append(entry.name)
    return [Port(i, names[i].pop(0) if names.get(i) else None) for i in listed(tensors)]


class _AlignedBuffer(schema.BufferT):  # type: ignore[misc]
    """The schema asks for 16-byte alignment, which its Python code does not give."""

    def Pack(self, builder: Any) -> Any:
        if self.data is not None:
            builder.Prep(16, len(self.data))
        return super().Pack(builder)
