"""Rewrites an ONNX file so that products with constant matrices run in int8, with no calibration.

Each row gets its own scale at run time, so nothing is clipped and no row affects another. The
numbers are those of the fields in onnx.proto.
"""

import functools
import itertools
import math
from collections.abc import Sequence, Set
from dataclasses import replace
from pathlib import Path

import numpy as np

from asyncnnfw._compiling.quantizing.onnx_weights import Store, constants_apart, inline, moved
from asyncnnfw._compiling.quantizing.tasks import ALREADY_QUANTIZED, ONNX_QUANTIZED, Task
from asyncnnfw._errors import ModelError
from asyncnnfw._models import encoding
from asyncnnfw._models.encoding import Part
from asyncnnfw._models.graph import Constant, Graph, Node, reads
from asyncnnfw._models.protobuf import Message
from asyncnnfw._models.readers import onnx
from asyncnnfw._models.readers.onnx import MODEL_GRAPH, AttributeType, GraphField
from asyncnnfw._models.rewrites.adapting.onnx import FROZEN_INPUTS
from asyncnnfw._runtime.jobs import Job
from asyncnnfw._tensors.dtypes import Array

_EXTENSIONS = "com.microsoft"
_IMPORTS, _METADATA = 8, 14
_HALF = 10
_TYPES = {np.dtype(name): number for number, name in onnx.NUMBER_TYPES.items()}
_STEPS = 63  # With weights of 8 full bits, sums saturate on an x86 CPU that lacks VNNI.
_ROW_STEP = np.float32(1 / 127)  # As a share of the row's largest value.
_LEAST_SCALE = 1e-12
_TURNED = 64  # The most values of a row that one rotation mixes.


def quantize(task: Task, job: Job) -> None:
    folder = task.source.parent
    # With every weight inside the file, those that attributes hold can be read too.
    file = b"".join(moved(Message(task.source.read_bytes()), "model", folder, inline))
    given = {name for sample in task.samples for name in sample}
    parts = by_rows(memoryview(file), folder, job, given=given, partial=task.form != "per-row")
    if not parts:
        raise ModelError(
            "it has no product with a constant float matrix, outside any branches and loops; "
            "give examples, so that other operators can be quantized"
        )
    with task.target.open("wb") as target:
        target.writelines(parts)


def by_rows(
    file: memoryview,
    folder: Path,
    job: Job,
    *,
    given: Set[str] = frozenset(),
    partial: bool = False,
    rotate: bool = False,
    store: Store = inline,
) -> list[Part] | None:
    """Gives the new file, or None if there is nothing to quantize.

    Args:
        folder: Holds the model's weight files.
        given: The inputs that requests give, though they have defaults.
        partial: Leaves in float the products that narrow, as the second of a feed-forward layer
            does. They lose the most.
        rotate: Turns each row, and its matrix the same way. The product is unchanged, but the few
            huge values of a language model's rows are spread out, so the rest keep more digits.
        store: Takes the new weights, and those that were in weight files.
    """
    model, graph = Message(file), onnx.read(file).main
    if any(node.kind.rpartition(":")[2].startswith(ONNX_QUANTIZED) for node in graph.nodes):
        raise ModelError(ALREADY_QUANTIZED)
    old = model.child(MODEL_GRAPH)
    graph = replace(graph, constants={**graph.constants, **constants_apart(old, folder)})
    products, kept, used = set(), [], set(graph.outputs)
    for node in reversed(graph.order):
        if used.intersection(node.outputs):
            job.check()
            kept.append(node)
            weights = _weights(graph, node, given)
            if weights is not None and not (partial and len(weights) > weights.shape[1]):
                products.add(node)
            used.update([node.inputs[0], *node.inputs[2:]] if node in products else reads(node))
    if not products:
        return None

    def unchanged(key: int, message: Message, kind: str) -> list[Part]:
        return encoding.field(key, [*moved(message, kind, folder, store)])

    writer, parts, nodes = _Writer(rotate, store), [], old.children(GraphField.NODE)
    for done, node in enumerate(reversed(kept)):
        if node in products and (weights := _weights(graph, node, given)) is not None:
            job.step("Quantizing", done, len(kept))
            parts += writer.product(node, weights)
        else:
            parts += unchanged(GraphField.NODE, nodes[node.place], "node")
    before = {name for node in graph.nodes for name in reads(node)}
    unused = before.intersection(graph.constants) - used - given
    frozen = []
    for key, inner, whole in old.fields():
        if key == GraphField.INPUT and inner.text(1) in unused:
            frozen.append(inner.text(1))
        elif key == GraphField.INITIALIZER:
            parts += [] if inner.text(8) in unused else unchanged(key, inner, "tensor")
        elif key != GraphField.NODE:
            parts.append(whole)
    parts = encoding.changed(model, MODEL_GRAPH, lambda *_: parts)
    if all(each.text(1) != _EXTENSIONS for each in model.children(_IMPORTS)):
        parts += encoding.field(_IMPORTS, [*encoding.text(1, _EXTENSIONS), *encoding.number(2, 1)])
    if frozen:
        entry = [*encoding.text(1, FROZEN_INPUTS), *encoding.text(2, "\n".join(frozen))]
        parts += encoding.field(_METADATA, entry)
    return parts


@functools.cache
def _rotation(size: int) -> Array:
    """Gives Hadamard's matrix. Its rows get mixed signs, so that equal values do not add up."""
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    signs = np.random.RandomState(0).choice([-1, 1], (size, 1))
    rotation: Array = (signs * matrix / math.sqrt(size)).astype(np.float32)
    return rotation


def _weights(graph: Graph, node: Node, given: Set[str]) -> Array | None:
    """Gives the constant matrix that a node multiplies its rows by, if it has one."""
    if node.kind not in ("MatMul", "Gemm") or node.attributes.get("transA"):
        return None
    matrix = _value(graph, node.inputs[1], given)
    if matrix is None or matrix.ndim != 2 or matrix.dtype not in (np.float16, np.float32):
        return None
    if not (matrix.size and np.isfinite(matrix).all()):
        return None
    return matrix.T if node.attributes.get("transB") else matrix


def _value(graph: Graph, name: str, given: Set[str]) -> Array | None:
    """Follows the steps that exporters leave between a weight and its reader."""
    if not (node := graph.makers.get(name)):
        return graph.constants[name].read() if name in graph.constants.keys() - given else None
    if node.kind == "Constant" and isinstance(held := node.attributes.get("value"), Constant):
        return held.read()
    if node.kind not in ("Cast", "Identity", "Reshape", "Transpose"):
        return None
    if (value := _value(graph, node.inputs[0], given)) is None or node.kind == "Identity":
        return value
    if node.kind == "Transpose":
        return value.transpose(node.attributes.get("perm"))
    if node.kind == "Reshape":
        shape = _value(graph, node.inputs[1], given)
        return value.reshape(shape) if shape is not None and shape.all() else None
    dtype = onnx.NUMBER_TYPES.get(node.attributes["to"])
    return value.astype(dtype) if dtype else None


class _Writer:
    """Writes the nodes that replace each product. They come in an order in which they can run."""

    def __init__(self, rotate: bool, store: Store) -> None:
        self._rotate, self._store = rotate, store
        self._names = (f"asyncnnfw.int8.{number}" for number in itertools.count())
        self._parts: list[Part] = []
        self._rotations: dict[int, str] = {}
        self._rows: dict[str, tuple[str, str]] = {}

    def product(self, node: Node, weights: Array) -> list[Part]:
        self._parts, dtype = [], weights.dtype
        turned = math.gcd(len(weights), _TURNED) if self._rotate else 1
        if node.inputs[0] not in self._rows:
            self._rows[node.inputs[0]] = self._quantized_rows(node, dtype == np.float16, turned)
        rows, row_scales = self._rows[node.inputs[0]]
        weights = weights.astype(np.float32) * np.float32(node.attributes.get("alpha", 1))
        if turned > 1:
            blocks = weights.reshape(-1, turned, weights.shape[1])
            weights = (_rotation(turned).T @ blocks).reshape(weights.shape)
        scales = np.maximum(np.abs(weights).max(axis=0) / _STEPS, np.finfo(np.float32).tiny)
        operands = np.rint(weights / scales).astype(np.int8), _ROW_STEP, scales, np.uint8(128)
        y = self._add("MatMulIntegerToFloat", rows, *operands, domain=_EXTENSIONS)
        y = self._add("Mul", y, row_scales)
        if dtype == np.float16:
            y = self._add("Cast", y, attribute=encoding.integer_attribute("to", _HALF))
        for bias in filter(None, node.inputs[2:]):
            beta = node.attributes.get("beta", 1)
            y = self._add("Add", y, bias if beta == 1 else self._add("Mul", bias, dtype.type(beta)))
        return self._parts + encoding.node("Identity", [y], node.outputs[0])

    def _quantized_rows(self, node: Node, is_half: bool, turned: int) -> tuple[str, str]:
        x = node.inputs[0]
        if is_half:
            x = self._add("Cast", x, attribute=encoding.integer_attribute("to", encoding.FLOAT))
        if turned > 1:
            if turned not in self._rotations:
                self._rotations[turned] = self._constant(_rotation(turned))
            blocks = self._add("Reshape", x, np.array([0, -1, turned], np.int64))
            blocks = self._add("MatMul", blocks, self._rotations[turned])
            x = self._add("Reshape", blocks, self._add("Shape", x))
        sizes = self._add("Abs", x)
        if node.version >= 18:
            peaks = self._add("ReduceMax", sizes, np.array([-1], np.int64))
        else:
            last = [*encoding.text(1, "axes"), *encoding.number(8, 2**64 - 1)]
            last += encoding.number(20, AttributeType.INTS)
            peaks = self._add("ReduceMax", sizes, attribute=last)
        scales = self._add("Add", peaks, np.float32(_LEAST_SCALE))
        operands = self._add("Div", x, scales), _ROW_STEP, np.uint8(128)
        domain = _EXTENSIONS if node.version < 10 else ""
        return self._add("QuantizeLinear", *operands, domain=domain), scales

    def _add(
        self,
        kind: str,
        *operands: str | Array | np.generic,
        domain: str = "",
        attribute: Sequence[Part] = (),
    ) -> str:
        inputs = [each if isinstance(each, str) else self._constant(each) for each in operands]
        self._parts += encoding.node(kind, inputs, name := next(self._names), attribute, domain)
        return name

    def _constant(self, value: Array | np.generic) -> str:
        tensor = [part for size in value.shape for part in encoding.number(1, size)]
        store = self._store if value.ndim > 1 else inline  # Shape inference reads the small ones.
        tensor += [*encoding.number(2, _TYPES[value.dtype]), *store(value.tobytes())]
        attribute = [*encoding.text(1, "value"), *encoding.field(5, tensor)]
        attribute += encoding.number(20, AttributeType.TENSOR)
        return self._add("Constant", attribute=attribute)
