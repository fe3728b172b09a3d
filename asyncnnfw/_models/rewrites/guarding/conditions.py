"""Finds the inputs whose values decide which branches of a graph run."""

from collections.abc import Mapping

from asyncnnfw._models.graph import Graph, reads
from asyncnnfw._models.readers.ir import Body
from asyncnnfw._models.rewrites.guarding.emptiness import MEASURES

_CONDITIONS = {"If": 1, "Loop": 2, "IF": 1, "WHILE": None}  # How many operands, from the first.

_Sources = Mapping[str, frozenset[int]]


def inputs_that_choose_branches(graph: Graph) -> list[int]:
    return sorted(_choosers(graph, {name: frozenset([i]) for i, name in enumerate(graph.inputs)}))


def _choosers(graph: Graph, outer: _Sources) -> set[int]:
    sources, found = dict(outer), set[int]()
    for node in graph.order:
        read = [sources.get(name, frozenset()) for name in reads(node)]
        found.update(*read[: _CONDITIONS.get(node.kind, 0)])
        own = frozenset[int]().union(*read if node.kind not in MEASURES else ())
        inner = (each.graph for each in node.attributes.values() if isinstance(each, Body))
        for body in *node.bodies, *inner:
            found |= _choosers(body, sources | dict.fromkeys(body.inputs, own))
        sources.update(dict.fromkeys(node.outputs, own))
    return found
