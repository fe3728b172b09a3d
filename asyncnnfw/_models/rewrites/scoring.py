"""Gives an ONNX model more outputs: the scores from which it picks its labels.

The CPU's copy has them, so that a label that differs on a device can be shown to be a near tie.
"""

from collections.abc import Iterator
from dataclasses import replace

from asyncnnfw._models import encoding
from asyncnnfw._models.encoding import FLOAT, Part
from asyncnnfw._models.graph import Graph
from asyncnnfw._models.protobuf import Message
from asyncnnfw._models.readers import read_graph
from asyncnnfw._models.readers.onnx import MODEL_GRAPH, GraphField
from asyncnnfw._models.source import ModelSource, mapped, private_copy

_KEEP_LABELS = {"Cast", "Identity", "Squeeze", "Unsqueeze"}


def with_scores(source: ModelSource) -> tuple[ModelSource, list[int]] | None:
    """Also says which output each new one explains. Returns None if there is none to add."""
    try:
        graph = read_graph(source, "").main if source.file_kind == "onnx" else None
    except MemoryError:
        raise
    except Exception:  # Only the engine can read it.
        return None
    if not graph or not (found := dict(_scores(graph))):
        return None
    added: list[Part] = []
    for position, scores in found.items():
        name, to_float = f"asyncnnfw/scores/{position}", encoding.integer_attribute("to", FLOAT)
        added += encoding.node("Cast", [scores], name, to_float)
        added += encoding.value_info(GraphField.OUTPUT, name, FLOAT, None)
    file = Message(mapped(source.blob))
    parts = encoding.changed(file, MODEL_GRAPH, lambda _, old: [old.data, *added])
    return replace(source, blob=private_copy(parts, "onnx")), list(found)


def _scores(graph: Graph) -> Iterator[tuple[int, str]]:
    for position, name in enumerate(graph.outputs):
        node = None
        for _ in graph.nodes:  # A damaged file may have a cycle.
            if not (node := graph.makers.get(name)) or node.kind not in _KEEP_LABELS:
                break
            name = node.inputs[0]
        if node and (node.kind == "ArgMax" or (node.kind == "TopK" and name == node.outputs[1])):
            scores = node.inputs[0] if node.kind == "ArgMax" else node.outputs[0]
            if scores and scores not in graph.outputs:
                yield position, scores
