"""Turns a PyTorch model into an ONNX file with PyTorch's own exporter."""

from collections.abc import Sequence
from pathlib import Path

import torch

from asyncnnfw._errors import ModelError
from asyncnnfw._python.code import Code
from asyncnnfw._python.examples import NO_LIMIT
from asyncnnfw._python.modules import Flat, Module, to_tensor
from asyncnnfw._python.results import cannot_export
from asyncnnfw._python.tracing import TRACING
from asyncnnfw._tensors.interface import TensorAxis

INSTEAD = "engine='torch' runs it as it is"


def export(code: Code, names: Sequence[str], path: Path) -> dict[TensorAxis, range]:
    """`names` are those of the outputs to keep. Returns the limits on sizes that the file needs."""
    assert isinstance(code, Module)
    inputs = code.inputs
    dynamic = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in inputs.dynamic]
    request = inputs.resized(lambda size: max(size, 2))  # A size of 1 would be taken as fixed.
    try:
        with TRACING.alone(), torch.no_grad():
            program = torch.onnx.export(
                Flat(code, code.copy_of(code.placed(torch.device("cpu"))), names),
                tuple(map(to_tensor, request)),
                input_names=[spec.name for spec in inputs.specs],
                output_names=list(names),
                dynamic_shapes=(tuple(axes or None for axes in dynamic),),
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        cause = error.__cause__ or error
        raise ModelError(f"{cannot_export(code.label, cause)}; {INSTEAD}") from error
    assert program is not None and program.exported_program is not None
    program.save(path)
    return _ranges(program.exported_program)


def _ranges(program: torch.export.ExportedProgram) -> dict[TensorAxis, range]:
    """The tracer takes a branch on a size as a limit on that size, which ONNX has no place for."""
    fakes = {node.name: node.meta.get("val") for node in program.graph.nodes}
    ranges = {}
    for i, name in enumerate(program.graph_signature.user_inputs):
        for axis, size in enumerate(fakes[str(name)].shape):
            if isinstance(size, int):
                continue
            if known := program.range_constraints.get(size.node.expr):
                # Every dynamic size is traced as if it were 2 or more.
                low = int(known.lower) if known.lower > 2 else 0
                high = int(min(known.upper, NO_LIMIT))
                if low or high < NO_LIMIT:
                    ranges[i, axis] = range(low, high + 1)
    return ranges
