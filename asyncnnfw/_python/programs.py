"""Runs PyTorch's exported programs, and reads the .pt2 files that hold them."""

import io
from collections.abc import Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, TensorArgument
from torch.utils import _pytree as pytree

from asyncnnfw._errors import ModelError, UnsupportedError
from asyncnnfw._python.code import required
from asyncnnfw._python.examples import Declarations, Inputs
from asyncnnfw._python.modules import TRAINING, Module, numpy_type, was_training
from asyncnnfw._python.results import plain_array
from asyncnnfw._python.traced import on_device
from asyncnnfw._python.tracing import TRACING
from asyncnnfw._tensors.arrays import TensorSpec


class Program(Module):
    """An ExportedProgram, which declares its own inputs and usually brings an example."""

    @TRACING
    def __init__(
        self, program: torch.export.ExportedProgram, examples: Sequence[object], given: Declarations
    ) -> None:
        self.label = "the exported program"
        self._program, self._module, self.given = program, program.module(), given
        self._before_serving = []
        if was_training(program.graph):
            raise ModelError(f"{self.label} {TRAINING}; call model.eval() before exporting")
        specs = program.graph_signature.input_specs
        self._arguments = [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT]
        fakes = {node.name: node.meta.get("val") for node in program.graph.nodes}
        names = [a.name for a in self._arguments if isinstance(a, TensorArgument)]
        for argument in self._arguments:
            if not (isinstance(argument, TensorArgument) or hasattr(argument, "value")):
                raise UnsupportedError(
                    f"input {argument.name!r} of {self.label} is not a tensor; export it as one"
                )
        if not examples and program.example_inputs:
            leaves = pytree.tree_leaves(program.example_inputs)
            examples = [[plain_array(x) for x in leaves if isinstance(x, torch.Tensor)]]
        unread: Any = required(examples, self.label)
        declared = [_declared(name, fakes[name]) for name in names]
        self.inputs = Inputs(declared, unread).read_as(declared, given)
        self._in_half = any(
            t.is_floating_point() and t.itemsize == 2 for t in self._module.parameters()
        )

    def placed(self, target: torch.device) -> torch.nn.Module:
        program = on_device(self._program, target)
        return self._module if program is self._program else program.module()

    def _steps(self) -> int:
        return sum(node.op == "call_function" for node in self._program.graph.nodes)

    def _has_hooks(self) -> bool:
        return False  # They are PyTorch's own, and only check the inputs.

    def _returned(self, module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> object:
        given = iter(tensors)
        leaves = [
            next(given) if isinstance(argument, TensorArgument) else getattr(argument, "value")  # noqa: B009
            for argument in self._arguments
        ]
        args, keywords = pytree.tree_unflatten(leaves, self._program.call_spec.in_spec)
        return module(*args, **keywords)


def load(data: bytes, label: str) -> torch.export.ExportedProgram:
    try:
        with TRACING.alone():
            return torch.export.load(io.BytesIO(data))
    except Exception as error:
        raise ModelError(f"PyTorch cannot load {label}: {error}") from error


def _declared(name: str, fake: torch.Tensor) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) else None for size in fake.shape)
    return TensorSpec(name, "", numpy_type(fake.dtype), shape, 0, 0)
