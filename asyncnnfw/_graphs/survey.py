"""What a model's file says about its rows. The way in to the rest of this package's analysis."""

import json
import mmap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from asyncnnfw._errors import UnsupportedError
from asyncnnfw._graphs.analysis import Analysis, analyse
from asyncnnfw._graphs.blob import Blob
from asyncnnfw._graphs.graph import Declared, ModelGraph
from asyncnnfw._graphs.lifting import lift
from asyncnnfw._graphs.readers import onnx
from asyncnnfw._graphs.source import ModelSource
from asyncnnfw._tensors.info import TensorInfo


@dataclass(frozen=True)
class Survey:
    shapes: Sequence[Declared]
    """Of each input. Dynamic sizes that have the same name are declared to be equal."""
    analysis: Analysis = field(default_factory=Analysis)


def survey(
    source: ModelSource,
    signature: str,
    inputs: Sequence[TensorInfo],
    outputs: Sequence[TensorInfo],
    axes: Mapping[int, int | None] | None,
) -> Survey:
    """For a model that an engine has loaded. `axes` has the inputs' that the user chose.

    With None for `axes`, it reads the shapes alone.
    """
    shapes: list[Declared] = [info.shape for info in inputs]
    try:
        if len(members := _members(source)) > 1:
            return Survey(shapes, _analyse_chain(members) if axes is not None else Analysis())
        file = _mapped(source.blob)
        model = _read(file, source, signature, inputs, outputs)
        if model.operators == "onnx":
            pairs = zip(model.main.inputs, inputs, strict=True)
            shapes = [_named(model.main.declared(name), info, source) for name, info in pairs]
        if axes is None:
            return Survey(shapes)
        if (len(model.main.inputs), len(model.main.outputs)) != (len(inputs), len(outputs)):
            raise ValueError("the engine gives it other inputs or outputs")
        may_lift = source.format == "onnx" and not _is_ort(file)
        return Survey(shapes, analyse(model, shapes, [o.name for o in outputs], axes, may_lift))
    except (UnsupportedError, MemoryError):
        raise
    except Exception as error:  # A damaged file raises errors of a dozen unrelated types.
        cause = f"{type(error).__name__}: {error}"[:200]
        return Survey(shapes, Analysis(doubt=f"the graph cannot be read ({cause})"))


def lifted(source: ModelSource, analysis: Analysis) -> ModelSource:
    """A copy of an ONNX model that takes any number of rows, by an analysis that has edits."""
    assert analysis.input_axes is not None and analysis.edits is not None
    file = _mapped(source.blob)
    graph = onnx.read(file).main
    pairs = zip(graph.inputs, analysis.input_axes, strict=True)
    axes = {name: axis for name, axis in pairs if axis is not None}
    axes |= {name: analysis.output_axes.get(i, 0) for i, name in enumerate(graph.outputs)}
    return replace(source, blob=Blob(lift(file, axes, analysis.edits)))


def _mapped(blob: Blob | None) -> memoryview:
    return memoryview(
        mmap.mmap(blob.fileno(), 0, prot=mmap.PROT_READ) if blob and blob.size else b""
    )


def _is_ort(file: memoryview) -> bool:
    return bytes(file[4:8]) == b"ORTM"


def _read(
    file: memoryview,
    source: ModelSource,
    signature: str,
    inputs: Sequence[TensorInfo],
    outputs: Sequence[TensorInfo],
) -> ModelGraph:
    # Each reader is imported only for its own format, because the schemas are slow to load.
    if source.format == "ir":
        from asyncnnfw._graphs.readers import ir

        names = ([info.name for info in infos] for infos in (inputs, outputs))
        return ir.read(file, _mapped(source.weights), *names)
    if source.format != "onnx":
        return _read_tflite(file, signature)
    if _is_ort(file):
        from asyncnnfw._graphs.readers import ort

        return ort.read(file)
    return onnx.read(file)


def _read_tflite(file: memoryview, signature: str) -> ModelGraph:
    from asyncnnfw._graphs.readers import tflite

    if bytes(file[4:8]) not in (b"TFL3", b"CIR0"):
        raise ValueError("it is compiled for an NPU")
    return tflite.read(file, signature)


def _named(declared: Declared | None, info: TensorInfo, source: ModelSource) -> Declared:
    if declared is None:
        raise UnsupportedError(
            f"input {info.name!r} of {source.label} has no declared rank; "
            "export the model with a shape for it, in which any size may be dynamic"
        )
    pairs = zip(info.shape, declared, strict=True)
    return tuple(
        name if size is None and name not in ("?", "None") else size for size, name in pairs
    )


def _members(source: ModelSource) -> list[Path]:
    if source.format != "nnpackage":
        return []
    manifest = json.loads(Path(source.path, "metadata", "MANIFEST").read_text())
    return [Path(source.path, name) for name in manifest["models"]]


def _analyse_chain(members: Sequence[Path]) -> Analysis:
    """Each model of a package can refuse. How they are joined is not followed."""
    for member in (member for member in members if member.suffix != ".tvn"):
        model = _read_tflite(memoryview(member.read_bytes()), "")
        shapes = [model.main.declared(name) or () for name in model.main.inputs]
        axes = {i: 0 if shape else None for i, shape in enumerate(shapes)}
        if fault := analyse(model, shapes, model.main.outputs, axes).fault:
            return Analysis(fault=fault)
    return Analysis(doubt="the package chains several models")
