"""Copies a module without its weights, and tells whether running it changes it."""

import collections
import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

_LISTS = (list, tuple, collections.deque)
_DEPTH = 4  # How far into a module's attributes a change is looked for.


def has_hooks(module: torch.nn.Module) -> bool:
    shared = torch.nn.modules.module
    return bool(shared._global_forward_hooks or shared._global_forward_pre_hooks) or any(
        part._forward_hooks or part._forward_pre_hooks for part in module.modules()
    )


def replica(module: torch.nn.Module) -> torch.nn.Module:
    """Shares the buffers too. Whatever `forward` stores in one copy cannot reach the other."""
    return copy.deepcopy(module, {id(t): t for t in (*module.parameters(), *module.buffers())})


def private_copy(module: torch.nn.Module) -> torch.nn.Module:
    """Shares only the weights, and any attribute that cannot be copied, such as a lock."""
    if isinstance(module, torch.jit.ScriptModule):
        copied = copy.deepcopy(module)
        for own, weight in zip(copied.parameters(), module.parameters(), strict=True):
            own.data = weight.data
        return copied
    kept: dict[int, Any] = {id(weight): weight for weight in module.parameters()}
    with contextlib.suppress(Exception):
        return copy.deepcopy(module, dict(kept))
    parts = {id(part): part for part in module.modules()}
    for part in parts.values():
        for value in vars(part).values():
            try:
                copy.deepcopy(value, kept | parts)
            except Exception:
                is_tensor = isinstance(value, torch.Tensor)
                kept[id(value)] = (
                    value.detach().clone()
                    if is_tensor
                    else copy.copy(value)
                    if isinstance(value, dict | list)
                    else value
                )
    return copy.deepcopy(module, kept)


def is_changed_by(module: torch.nn.Module, run: Callable[[], object]) -> bool:
    before = list(_held(module))  # They are kept alive, so that no id is used again.
    marks = list(map(_mark, before))
    run()
    return marks != list(map(_mark, _held(module)))


def _held(module: torch.nn.Module) -> Iterator[object]:
    seen = set[int]()

    def within(value: object, depth: int) -> Iterator[object]:
        yield value
        if depth and id(value) not in seen and not (callable(value) or torch.is_tensor(value)):
            seen.add(id(value))
            items = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            for item in [*value] if isinstance(value, _LISTS) else [*items.values()]:
                yield from within(item, depth - 1)

    for part in module.modules():
        yield from within(vars(part), _DEPTH)


def _mark(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        return id(value), hash(value.tobytes())
    return id(value), len(value) if isinstance(value, set) else 0
