"""Lets two workers run one module. Each has its own copy of everything but the weights."""

import copy
from collections.abc import Callable

import torch


def twin(module: torch.nn.Module) -> torch.nn.Module:
    """So that whatever `forward` stores in one, however rarely, cannot reach the other's batch."""
    weights = (*module.parameters(), *module.buffers())
    return copy.deepcopy(module, {id(tensor): tensor for tensor in weights})


def may_have_twin(module: torch.nn.Module, run: Callable[[], object]) -> bool:
    """Not if a run changes the module, or if hooks could write to something that twins share."""
    parts = list(module.modules())
    if any(part._forward_hooks or part._forward_pre_hooks for part in parts):
        return False
    try:
        twin(module)
    except Exception:  # It holds a lock, a file or some other thing that cannot be copied.
        return False
    return keeps_no_state(module, run)


def keeps_no_state(module: torch.nn.Module, run: Callable[[], object]) -> bool:
    def values() -> list[object]:
        attributes = (value for part in module.modules() for value in vars(part).values())
        return [*attributes, *module.parameters(), *module.buffers()]

    before = values()  # Kept alive, so that no id is used again.
    marks = list(map(_mark, before))
    run()
    return marks == list(map(_mark, values()))


def _mark(value: object) -> tuple[int, int]:
    if isinstance(value, torch.Tensor):
        return id(value), 0 if value.is_inference() else value._version
    return id(value), len(value) if isinstance(value, list | dict | set) else 0
