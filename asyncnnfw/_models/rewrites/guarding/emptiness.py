"""Finds the inputs that an engine which skips operators on empty tensors must not get empty."""

from asyncnnfw._models.graph import Graph, reads

_JOINS = {"Concat", "CONCATENATION"}
MEASURES = {"Shape", "ShapeOf", "Size", "SHAPE"}


def inputs_that_spread_emptiness(graph: Graph) -> list[int]:
    """The positions of the inputs, but for those such as a decoder's cache.

    Those are only measured, or joined to another tensor before any other operator reads them.
    """
    spreading: set[str] = set()
    for node in graph.nodes:
        if node.kind in _JOINS:
            # A join of nothing but inputs is empty only if its last one is.
            spreading.update(node.inputs[-1:] if set(node.inputs) <= set(graph.inputs) else ())
        elif node.kind not in MEASURES:
            spreading.update(reads(node))
    return [i for i, name in enumerate(graph.inputs) if name in spreading]
