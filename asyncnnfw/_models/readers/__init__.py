"""Readers that turn each format's file into one kind of graph.

Each is imported only for its own format, because the schemas are slow to load.
"""

import json
from pathlib import Path
from typing import Any

from asyncnnfw._models.graph import ModelGraph
from asyncnnfw._models.source import ModelSource, is_ort, mapped


def read_graph(source: ModelSource, signature: str) -> ModelGraph:
    """Reads it only the first time. Nobody may change the result."""
    if signature not in source.graphs:
        source.graphs[signature] = _read(source, signature)
    return source.graphs[signature]


def _read(source: ModelSource, signature: str) -> ModelGraph:
    file = mapped(source.blob)
    if source.format == "ir":
        from asyncnnfw._models.readers import ir

        return ir.read(file, mapped(source.weights))
    if source.format != "onnx":
        return read_tflite(file, signature)
    if is_ort(file):
        from asyncnnfw._models.readers import ort

        return ort.read(file)
    from asyncnnfw._models.readers import onnx

    return onnx.read(file)


def read_tflite(file: memoryview, signature: str) -> ModelGraph:
    from asyncnnfw._models.readers import tflite

    if bytes(file[4:8]) not in (b"TFL3", b"CIR0"):
        raise ValueError("it is compiled for an NPU")
    return tflite.read(file, signature)


def read_manifest(source: ModelSource) -> Any:
    return json.loads(Path(source.path, "metadata", "MANIFEST").read_text())


def package_members(source: ModelSource) -> list[Path]:
    names = read_manifest(source)["models"] if source.format == "nnpackage" else []
    return [Path(source.path, name) for name in names]
