"""A module's graph as torch.export gives it, with the sizes for which that graph holds."""

import copy
import functools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass
from torch.fx.experimental import _config, symbolic_shapes

from asyncnnfw._python import graphs
from asyncnnfw._python.tracing import TRACING

Shapes = tuple[tuple[int, ...], ...]


class Traced:
    def __init__(
        self,
        module: torch.nn.Module,
        tensors: Sequence[torch.Tensor],
        dynamic: Sequence[Sequence[int]],
        rows: Sequence[int | None],
    ) -> None:
        """Exports a module whose `forward` takes `*tensors`. Raises whatever the exporter does.

        For each input, `dynamic` has the axes that may vary, and `rows` has its batch axis.
        """
        self._rows = rows
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) or None for axes in dynamic)
        # Without this setting, a module's branch on a size of 1 would leave no guard.
        with TRACING.alone(), torch.no_grad(), _config.patch(backed_size_oblivious=True):
            with warnings.catch_warnings(action="ignore"):
                self._program = torch.export.export(
                    module, tuple(tensors), dynamic_shapes=(shapes,), strict=False
                )
                self.graph = graphs.read(self._program, rows)
        fakes = list(graphs.input_fakes(self._program).values())
        known = fakes[0].fake_mode.shape_env
        sizes = [size for fake in fakes for size in fake.shape]
        self._guards = compile(known.produce_guards_expression(sizes) or "True", "<guards>", "eval")
        batch = [
            fake.shape[axis] for fake, axis in zip(fakes, rows, strict=True) if axis is not None
        ]
        ones = {size.node.expr: 1 for size in batch if not isinstance(size, int)}
        own = (known.replace(guard.expr) for guard in known.guards if not _is_pytorchs(guard))
        # PyTorch's operators often ask whether a size is 1, but compute the same either way.
        self.branches_on_one_row = any(
            guard.free_symbols & ones.keys() and str(guard.xreplace(ones)) != "True"
            for guard in own
        )
        self.holds = functools.lru_cache(4096)(self._holds)

    def _holds(self, shapes: Shapes, rows: int | None = None) -> bool:
        """Whether the graph holds for inputs of these shapes, or for them with so many rows."""
        pairs = zip(shapes, self._rows, strict=True)
        sizes = [
            rows if rows and i == axis else n for shape, axis in pairs for i, n in enumerate(shape)
        ]
        names = {"L": {f"t{i}": size for i, size in enumerate(sizes)}}
        try:
            return bool(eval(self._guards, symbolic_shapes.SYMPY_INTERP, names))
        except ArithmeticError:
            return False

    def most_rows(self, shapes: Shapes, limit: int) -> int:
        """Counts how large a batch of rows of these shapes may grow."""
        return next((n - 1 for n in range(2, limit + 1) if not self._holds(shapes, n)), limit)

    def may_share(self, shapes: Shapes, limit: int) -> bool:
        """Whether the graph holds for this request, and for any batch that it could be part of."""
        pairs = zip(shapes, self._rows, strict=True)
        is_one_row = all(axis is None or shape[axis] == 1 for shape, axis in pairs)
        return (is_one_row or self._holds(shapes)) and self.most_rows(shapes, limit) == limit

    def on(self, target: torch.device) -> Callable[..., Sequence[torch.Tensor]]:
        """Returns the graph as a function of the input tensors. It stores nothing between calls."""
        program = on_device(self._program, target)
        return functools.partial(
            program.graph_module.forward, *graphs.stored_tensors(program).values()
        )


def _is_pytorchs(guard: Any) -> bool:
    place = guard.sloc.framework_loc
    return str(getattr(place, "filename", place)).startswith(f"{Path(torch.__file__).parent}/")


def on_device(program: torch.export.ExportedProgram, target: torch.device) -> Any:
    tensors = (*program.state_dict.values(), *program.constants.values())
    places = {tensor.device for tensor in tensors if isinstance(tensor, torch.Tensor)}
    if (places or {torch.device("cpu")}) == {target}:
        return program
    return move_to_device_pass(copy.deepcopy(program), target)
