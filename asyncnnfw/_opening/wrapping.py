"""Finds how large integer inputs may be before int64 arithmetic passes 32 bits.

WebGPU and NPUs keep only those bits. Whether a value wraps is a matter of one unit, so no row that
has agreed with the CPU can vouch for another. The graph gives a bound on each integer instead.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from asyncnnfw._models.graph import MAX_NESTING, Constant, Graph, ModelGraph, Node, reads
from asyncnnfw._models.readers import read_graph
from asyncnnfw._models.source import ModelSource
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._tensors.info import TensorInfo

_WRAPS = 2**31
_LONGEST = 2**20  # The most that is assumed of a size, an index or the terms of a sum.
_WIDE = {7, 13}  # ONNX's numbers for int64 and uint64.
_NARROW = {2: 2**8, 3: 2**7, 4: 2**16, 5: 2**15, 6: _WRAPS - 1, 9: 1, 12: 2**32}


def _kinds(names: str) -> set[str]:
    return set(names.split())


_FLAGS = _kinds("And Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Not Or Xor")
_PLACES = _kinds("ArgMax ArgMin NonMaxSuppression NonZero Shape Size")
# Their other operands only say which values of the first to take.
_MOVES = _kinds(
    "Compress CumSum Expand Gather GatherElements GatherND ReduceL1 ReduceMax ReduceMean ReduceMin "
    "ReduceSum Reshape Slice Split Squeeze Tile TopK Trilu Unsqueeze"
)
# No result is larger than the largest operand.
_BOUNDED = _MOVES | _kinds(
    "Abs Clip Concat DepthToSpace Div Flatten Identity Max Min Mod Neg OneHot Pad Range Relu "
    "ScatterElements ScatterND Sign SpaceToDepth Transpose Unique Where"
)


class _Integer(NamedTuple):
    """What is known of a tensor of integers or booleans."""

    bound: float
    is_wide: bool


_Known = dict[str, _Integer]


def input_limits(source: ModelSource, inputs: Sequence[TensorInfo]) -> list[float]:
    """Gives each input the size from which an integer may wrap. It is 0 if one always may."""
    wide = [each.dtype.kind in "iu" and each.dtype.itemsize == 8 for each in inputs]
    limits = [_WRAPS if is_wide else math.inf for is_wide in wide]
    if source.format == "onnx":
        with suppress(Exception):  # Only the engine can read it.
            safe = _safe_sizes(read_graph(source, ""), inputs)
            return [safe.get(each.name, limit) for each, limit in zip(inputs, limits, strict=True)]
    return limits


def _safe_sizes(model: ModelGraph, inputs: Sequence[TensorInfo]) -> Mapping[str, float]:
    types = {each.name: each.dtype for each in inputs if each.dtype.kind in "biu"}
    most = {
        name: 1 if dtype.kind == "b" else min(np.iinfo(dtype).max, _WRAPS - 1)
        for name, dtype in types.items()
    }
    walk = _Walk(model)

    def wraps(bounds: Mapping[str, int]) -> bool:
        known = {
            name: _Integer(min(bounds.get(name, _WRAPS), most[name]), dtype.itemsize == 8)
            for name, dtype in types.items()
        }
        return walk.wraps(model.main, known, {each.name for each in inputs})

    if not wraps({}):
        return {}
    ones = dict.fromkeys(types, 1)
    if wraps(ones):
        return {each.name: 0 for each in inputs}
    # Token ids that are only looked up need not share the limit of a mask that is summed.
    involved = [name for name in types if wraps(ones | {name: _WRAPS})]
    if wraps(dict.fromkeys(involved, 1)):
        involved = list(types)
    bits = next(n for n in range(30, -1, -1) if not wraps(dict.fromkeys(involved, 2**n)))
    # A worker measures in float32, which tells integers apart only up to 2**24.
    return dict.fromkeys(involved, 2**bits + (bits < 24))


class _Walk:
    def __init__(self, model: ModelGraph) -> None:
        self._functions = model.functions
        self._constants: dict[Constant, _Integer | None] = {}

    def wraps(self, graph: Graph, known: _Known, given: set[str], depth: int = 0) -> bool:
        """Adds the graph's integers to `known`, and all that a request can change to `given`."""
        for name, constant in graph.constants.items():
            if name not in known and (integer := self._constant(constant)):
                known[name] = integer
        for node in graph.order:
            is_work = node.kind not in ("Shape", "Size") and not given.isdisjoint(reads(node))
            names = node.inputs[:1] if node.kind in _MOVES else node.inputs
            operands = [known[name] for name in names if name in known]
            if bodies := node.bodies or list(filter(None, [self._functions(node.kind)])):
                if depth > MAX_NESTING or any(
                    self._call(node, b, known, given, depth) for b in bodies
                ):
                    return True
            else:
                results = self._results(node, operands, known)
                if is_work and any(
                    each and each.is_wide and each.bound >= _WRAPS for each in (*operands, *results)
                ):
                    return True
                # Sizes that are multiplied count the elements of a tensor.
                largest = math.inf if is_work else max([_LONGEST, *(x.bound for x in operands)])
                for name, result in zip(node.outputs, results, strict=False):
                    if result:
                        known[name] = (
                            result._replace(bound=min(result.bound, largest))
                            if operands
                            else result
                        )
            if is_work:
                given.update(node.outputs)
        return False

    def _call(self, node: Node, body: Graph, known: _Known, given: set[str], depth: int) -> bool:
        inner, inner_given = dict(known), set(given)
        for name, outer in zip(body.inputs, node.inputs, strict=False):
            if outer in known:  # What a loop carries may grow at each turn.
                inner[name] = known[outer]._replace(bound=math.inf) if node.bodies else known[outer]
            if node.bodies or outer in given:
                inner_given.add(name)
        if node.kind == "Loop":
            inner[body.inputs[0]] = _Integer(_LONGEST, True)  # It counts the turns.
        if self.wraps(body, inner, inner_given, depth + 1):
            return True
        results = body.outputs[node.kind == "Loop" :]
        for name, result in zip(node.outputs, results, strict=False):
            if result in inner:
                known[name] = max(inner[result], known.get(name, inner[result]))
        return False

    def _results(
        self, node: Node, operands: Sequence[_Integer], known: _Known
    ) -> Sequence[_Integer | None]:
        kind, bounds = node.kind, [each.bound for each in operands]
        if kind in ("Constant", "ConstantOfShape"):
            return [self._constant(value) for value in node.attributes.values()]
        if kind in _FLAGS:
            return [_Integer(1, False)]
        if kind in _PLACES:
            return [_Integer(_LONGEST, True)]
        if kind == "TopK":
            return [known.get(node.inputs[0]), _Integer(_LONGEST, True)]
        if kind in ("Cast", "CastLike"):
            bound = known[node.inputs[0]].bound if node.inputs[0] in known else math.inf
            if kind == "CastLike":
                like = known.get(node.inputs[1])
                return [like and _Integer(bound, like.is_wide)]
            if (to := node.attributes["to"]) in _NARROW:
                return [_Integer(min(bound, _NARROW[to]), False)]
            return [_Integer(bound, True) if to in _WIDE else None]
        # Otherwise a result has the type of the values that it is made from.
        source = node.inputs[{"Where": 1, "OneHot": 2}.get(kind, 0) :][:1]
        if not (source and source[0] in known) or ":" in kind or kind == "DequantizeLinear":
            return []
        if kind in ("CumSum", "ReduceL1", "ReduceSum"):
            bound = bounds[0] * _LONGEST
        elif kind in ("Add", "Sub", "Sum", "BitwiseAnd", "BitwiseOr", "BitwiseXor"):
            bound = sum(bounds)
        elif kind == "Mul":
            bound = math.prod(bounds) if all(bounds) else 0
        else:
            is_bounded = kind in _BOUNDED and node.attributes.get("reduction", "none") == "none"
            bound = max(bounds) if is_bounded else math.inf
        return [_Integer(bound, known[source[0]].is_wide)] * len(node.outputs)

    def _constant(self, value: object) -> _Integer | None:
        if not isinstance(value, Constant):
            return _measured(np.asarray(value))
        if value not in self._constants:
            array = value.read()
            self._constants[value] = None if array is None else _measured(array)
        return self._constants[value]


def _measured(array: Array) -> _Integer | None:
    if array.dtype.kind not in "biu":
        return None
    bound = max(int(array.max(initial=0)), -int(array.min(initial=0)))
    return _Integer(float(bound), array.itemsize == 8)
