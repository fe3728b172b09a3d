"""Finds the values that an ONNX model's categorical inputs must have, for trials to use."""

from collections.abc import Sequence

from asyncnnfw._models.graph import Graph

Categories = dict[tuple[int, int], Sequence[int | str]]
"""The allowed values, by an input's position and a column on its last axis."""

_ENCODER = "ai.onnx.ml:OneHotEncoder"
_PICKS = ("Gather", "ai.onnx.ml:ArrayFeatureExtractor")
_KEEPS = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def find_categories(graph: Graph) -> Categories:
    """Looks at the encoders that fail on an unknown value, as scikit-learn's do by default.

    It is a guess, which costs only a rejected trial if it is wrong.
    """
    strict = [n for n in graph.nodes if n.kind == _ENCODER and not n.attributes.get("zeros", 1)]
    found: Categories = {}
    for encoder in strict:
        known = encoder.attributes.get("cats_strings") or encoder.attributes.get("cats_int64s")
        if known and (column := _source(graph, encoder.inputs[0])):
            found[column] = known
    return found


def _source(graph: Graph, name: str) -> tuple[int, int] | None:
    """Traces a tensor's first column back to an input's column."""
    column = 0
    for _ in graph.nodes:
        if name in graph.inputs:
            return graph.inputs.index(name), column
        if (node := graph.makers.get(name)) is None:
            break
        name = node.inputs[0] if node.inputs else ""
        if node.kind in _PICKS and (picks := graph.constants.get(node.inputs[1])):
            if (indices := picks.read()) is None or column >= indices.size:
                break
            column = int(indices.flat[column])
        elif node.kind == "Concat":
            for name in node.inputs:
                width = (graph.declared(name) or (1,))[-1]
                if not isinstance(width, int) or column < width:
                    break
                column -= width
        elif node.kind == "Where":  # An imputer, which keeps the values that are not missing.
            name = node.inputs[2]
        elif node.kind not in _KEEPS:
            break
    return None
