"""Finds the inputs that OpenVINO's adapter must watch, for their values or for being empty."""

from collections.abc import Mapping

from asyncnnfw._models.graph import Graph, reads
from asyncnnfw._models.readers.ir import ir_bodies

_CONDITIONS = {"If": 1, "Loop": 2, "IF": 1, "WHILE": None}  # How many operands, from the first.
_JOINS = {"Concat", "CONCATENATION"}
_MEASURES = {"Shape", "ShapeOf", "Size", "SHAPE"}


def inputs_that_spread_emptiness(graph: Graph) -> list[int]:
    """Lists the inputs that must not be empty on an engine that skips operators on empty tensors.

    An input such as a decoder's cache is left out, as it is only measured or joined to another.
    """
    spreading: set[str] = set()
    for node in graph.nodes:
        if node.kind in _JOINS:
            # A join of nothing but inputs is empty only if its last one is.
            spreading.update(node.inputs[-1:] if set(node.inputs) <= set(graph.inputs) else ())
        elif node.kind not in _MEASURES:
            spreading.update(reads(node))
    return [i for i, name in enumerate(graph.inputs) if name in spreading]


def branch_inputs(graph: Graph) -> list[int]:
    """Lists the inputs whose values decide which branches run."""
    return sorted(_deciding(graph, {name: frozenset([i]) for i, name in enumerate(graph.inputs)}))


def _deciding(graph: Graph, outer: Mapping[str, frozenset[int]]) -> set[int]:
    sources, found = dict(outer), set[int]()
    for node in graph.order:
        read = [sources.get(name, frozenset()) for name in reads(node)]
        found.update(*read[: _CONDITIONS.get(node.kind, 0)])
        own = frozenset[int]().union(*read if node.kind not in _MEASURES else ())
        for body in *node.bodies, *ir_bodies(node):
            found |= _deciding(body, sources | dict.fromkeys(body.inputs, own))
        sources.update(dict.fromkeys(node.outputs, own))
    return found
