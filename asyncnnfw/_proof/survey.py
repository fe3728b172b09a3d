"""Finds what a model's file says about its rows. This is the package's entry point."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from asyncnnfw._models.categories import Categories, find_categories
from asyncnnfw._models.graph import Declared, ModelGraph
from asyncnnfw._models.readers import package_members, read_graph, read_tflite
from asyncnnfw._models.source import ModelSource
from asyncnnfw._proof.analysis import Analysis, analyse
from asyncnnfw._tensors.info import TensorInfo


@dataclass(frozen=True)
class Survey:
    shapes: Sequence[Declared]
    """Each input's shape. Dynamic sizes that have the same name are declared to be equal."""
    analysis: Analysis = field(default_factory=Analysis)
    undeclared: Collection[str] = ()
    """The ONNX inputs and outputs that the file gives no rank."""
    categories: Categories = field(default_factory=dict)
    graph: ModelGraph | None = None


def survey(
    source: ModelSource,
    signature: str,
    inputs: Sequence[TensorInfo],
    outputs: Sequence[TensorInfo],
    axes: Mapping[int, int | None] | None,
    may_lift: bool = True,
    engine: str = "",
) -> Survey:
    """Analyses a model that an engine has loaded. `axes` has the batch axes that the user chose.

    It is None if batching is off, and the analysis then has only the sizes to expect.
    """
    shapes: list[Declared] = [info.shape for info in inputs]
    undeclared: set[str] = set()
    try:
        if len(members := package_members(source)) > 1:
            return Survey(
                shapes, _analyse_chain(members, engine) if axes is not None else Analysis()
            )
        order = [info.name for info in inputs], [info.name for info in outputs]
        model = read_graph(source, signature)
        if model.operators == "openvino":
            from asyncnnfw._models.readers.ir import in_order

            model = in_order(model, *order)
        if model.operators == "onnx":
            names = *model.main.inputs, *model.main.outputs
            undeclared = {name for name in names if model.main.declared(name) is None}
            pairs = zip(model.main.inputs, inputs, strict=True)
            shapes = [_named(model.main.declared(name), info) for name, info in pairs]
        if (len(model.main.inputs), len(model.main.outputs)) != (len(inputs), len(outputs)):
            raise ValueError("the engine gives it other inputs or outputs")
        may_lift &= source.file_kind == "onnx"
        analysis = analyse(model, shapes, order[1], axes or {}, may_lift, engine)
        if axes is None:
            return Survey(shapes, Analysis(expected=analysis.expected), undeclared)
        return Survey(shapes, analysis, undeclared, find_categories(model.main), model)
    except MemoryError:
        raise
    except Exception as error:  # A damaged file raises errors of a dozen unrelated types.
        cause = f"{type(error).__name__}: {error}"[:200]
        return Survey(shapes, Analysis(doubt=f"the graph cannot be read ({cause})"), undeclared)


def _named(declared: Declared | None, info: TensorInfo) -> Declared:
    pairs = zip(info.shape, declared or (), strict=True)
    return tuple(
        name if size is None and name not in ("?", "None") else size for size, name in pairs
    )


def _analyse_chain(members: Sequence[Path], engine: str) -> Analysis:
    """Any model of a package can show a fault, but how they are joined is not followed."""
    for member in (member for member in members if member.suffix != ".tvn"):
        model = read_tflite(memoryview(member.read_bytes()), "")
        shapes = [model.main.declared(name) or () for name in model.main.inputs]
        axes = {i: 0 if shape else None for i, shape in enumerate(shapes)}
        if fault := analyse(model, shapes, model.main.outputs, axes, engine=engine).fault:
            return Analysis(fault=fault)
    return Analysis(doubt="the package chains several models")
