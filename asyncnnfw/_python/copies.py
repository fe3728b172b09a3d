"""Copies a module without its weights, and tells whether running it changes it."""

import collections
import contextlib
import copy
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_LISTS = (list, tuple, collections.deque)
_DEPTH = 4  # How far into a module's attributes a change is looked for.
_LARGE = 1 << 20  # A buffer of so many elements is shared, as the weights are.


def has_hooks(module: torch.nn.Module) -> bool:
    shared = torch.nn.modules.module
    return bool(shared._global_forward_hooks or shared._global_forward_pre_hooks) or any(
        part._forward_hooks or part._forward_pre_hooks for part in module.modules()
    )


def replica(module: torch.nn.Module) -> torch.nn.Module:
    """Has the same weights and buffers. What `forward` stores in one cannot reach the other."""
    return _copy(module, {id(t): t for t in (*module.parameters(), *module.buffers())})


def private_copy(module: torch.nn.Module, shares_weights: bool = True) -> torch.nn.Module:
    """Shares only the weights' memory, and any attribute that cannot be copied, such as a lock."""
    if isinstance(module, torch.jit.ScriptModule):
        copied = copy.deepcopy(module)
        for own, weight in zip(copied.parameters(), module.parameters(), strict=True):
            own.data = weight.data if shares_weights else own.data
        return copied
    kept: dict[int, Any] = {}
    for tensor in filter(is_lazy, (*module.parameters(), *module.buffers())):
        kept[id(tensor)] = type(tensor)(tensor.requires_grad, tensor.device, tensor.dtype)
    for tensor in _weights(module) if shares_weights else ():
        kept[id(tensor)] = tensor.detach()
        if isinstance(tensor, torch.nn.Parameter):
            kept[id(tensor)] = torch.nn.Parameter(tensor.data, tensor.requires_grad)
            vars(kept[id(tensor)]).update(vars(tensor))
    with contextlib.suppress(Exception):
        return _copy(module, dict(kept))
    parts = {id(part): part for part in module.modules()}
    for value in reversed(list(_held(module))):  # A container comes after what it holds.
        try:
            copy.deepcopy(value, kept | parts)
        except Exception:
            kept[id(value)] = value.detach().clone() if isinstance(value, torch.Tensor) else value
    return _copy(module, kept)


def _weights(module: torch.nn.Module) -> list[torch.Tensor]:
    plain = [weight for weight in module.parameters() if type(weight) is torch.nn.Parameter]
    return plain + [t for t in module.buffers() if not is_lazy(t) and t.numel() >= _LARGE]


def _copy(module: torch.nn.Module, made: dict[int, Any]) -> torch.nn.Module:
    """`made` has the copy of each thing that needs no other, by the original's id."""
    cells: list[tuple[CellType, CellType]] = []
    for value in _held(module):
        if type(value) is object or isinstance(value, ModuleType):
            made[id(value)] = value
        elif isinstance(value, FunctionType) and value.__closure__ and id(value) not in made:
            # A hook often holds its module in a closure, and must now hold the copy.
            own = [CellType() for _ in value.__closure__]
            made[id(value)] = FunctionType(
                value.__code__, value.__globals__, value.__name__, value.__defaults__, tuple(own)
            )
            made[id(value)].__kwdefaults__ = value.__kwdefaults__
            vars(made[id(value)]).update(vars(value))
            cells += zip(own, value.__closure__, strict=True)
    copied = copy.deepcopy(module, made)
    for own_cell, cell in cells:
        with contextlib.suppress(ValueError):  # The cell is empty.
            own_cell.cell_contents = made.get(id(cell.cell_contents), cell.cell_contents)
    return copied


class UndoneWrites(TorchDispatchMode):  # type: ignore[misc]
    """At the end of this block, whatever has been written to the module's weights is undone."""

    supports_higher_order_operators = True

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._watched = set(map(memory_of, _weights(module)))
        self.undone: dict[object, tuple[Any, Any]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch would import its compiler, which takes a second.

    def __torch_dispatch__(self, call: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        schema = getattr(call, "_schema", None)
        for i, each in enumerate(schema.arguments if schema and schema.is_mutable else ()):
            given = args[i] if i < len(args) else (kwargs or {}).get(each.name)
            written = tree_leaves(given) if each.alias_info and each.alias_info.is_write else ()
            for tensor in filter(torch.is_tensor, written):
                if (key := memory_of(tensor)) in self._watched and key not in self.undone:
                    self.undone[key] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        return call(*args, **kwargs or {})

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        for memory, saved in self.undone.values():
            memory.copy_(saved)


def memory_of(tensor: torch.Tensor) -> object:
    """Gives tensors that are in the same memory the same key."""
    is_plain = tensor.layout == torch.strided and not is_lazy(tensor)
    return tensor.untyped_storage()._cdata if is_plain else id(tensor)


def is_changed_by(module: torch.nn.Module, run: Callable[[], object]) -> bool:
    before = list(_held(module))  # They are kept alive, so that no id is used again.
    marks = list(map(_mark, before))
    run()
    return marks != list(map(_mark, _held(module)))


def _held(module: torch.nn.Module) -> Iterator[object]:
    seen = set[int]()

    def within(value: object, depth: int) -> Iterator[object]:
        yield value
        is_closed = callable(value) or isinstance(value, torch.Tensor | ModuleType)
        if depth and id(value) not in seen and not is_closed:
            seen.add(id(value))
            items = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            for item in [*value] if isinstance(value, _LISTS) else [*items.values()]:
                yield from within(item, depth - 1)

    for part in module.modules():
        for attribute in [*vars(part).values()]:
            yield from within(attribute, _DEPTH - 1)


def _mark(value: object) -> object:
    if isinstance(value, torch.Tensor) and not is_lazy(value):
        return id(value), memory_of(value), 0 if value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        return id(value), hash(np.asarray(value).tobytes())
    return id(value), type(value), len(value) if isinstance(value, set) else 0
