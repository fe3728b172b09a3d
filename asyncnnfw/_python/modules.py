"""Runs PyTorch's modules as they are."""

import contextlib
import copy
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from asyncnnfw._errors import InputError, ModelError, UnsupportedError
from asyncnnfw._options import CPU, Device, Options
from asyncnnfw._python.code import Code, Forward, required
from asyncnnfw._python.examples import Declarations, Inputs, Request
from asyncnnfw._python.results import WrongResult, named
from asyncnnfw._python.tracing import TRACING
from asyncnnfw._runtime.threads import in_thread, without_loop
from asyncnnfw._tensors.arrays import TensorSpec
from asyncnnfw._tensors.dtypes import Array, dtype_named, is_bfloat16, is_text

TRAINING = "is in training mode, where dropout is random and batch norm mixes rows"
_SHORT_STEP = 1e-4  # Seconds for a layer. Passing the GIL to another thread costs about as much.
T = TypeVar("T")

_setting_threads = threading.Lock()


class Module(Code):
    engine = "torch"

    @TRACING
    def __init__(self, module: torch.nn.Module, examples: Sequence[object], given: Declarations):
        self.label = f"the module {type(module).__name__}"
        self._module, self.given = module, given
        for name, part in module.named_modules():
            if _is_training(part):
                which = f"part {name!r} of {self.label}" if name else self.label
                raise ModelError(f"{which} {TRAINING}; call model.eval() first")
            if isinstance(part, torch.fx.GraphModule) and was_training(part.graph):
                raise ModelError(f"{self.label} {TRAINING}; call model.eval() before exporting")
        inputs = Inputs.of(module.forward, required(examples, self.label), given)
        floats = {t.dtype for t in _tensors(module) if t.is_floating_point()}
        self.inputs = inputs.read_as([_for_weights(spec, floats) for spec in inputs.specs], given)

    @TRACING
    def workers_and_threads(self, options: Options, cpus: int) -> tuple[int, int]:
        """Two workers that share the CPUs outdo one, whose threads all meet after each step.

        More would queue for the GIL, and so would two if the steps are short.
        """
        workers, threads, devices = options.workers, options.threads, options.devices
        if not workers and list(devices) == [CPU] and cpus >= 2 * (threads or 1):
            if options.batching and self._has_short_steps():
                return 1, threads or 1
            workers = 2 if self._runs_side_by_side else 1
        workers = int(workers or 1)
        return workers, threads or max(1, min(cpus // (workers * len(devices)), usual_threads()))

    def _has_short_steps(self) -> bool:
        forward, example = self.forward(CPU, 1), self.inputs.examples[0]
        axes = [self.given.batch_axis(spec.name, len(spec.shape)) for spec in self.inputs.specs]
        batch = [
            array if axis is None or spec.shape[axis] else array.take(range(64), axis, mode="wrap")
            for array, axis, spec in zip(example, axes, self.inputs.specs, strict=True)
        ]
        limit = _SHORT_STEP * self._steps()

        def is_quick(request: Request) -> bool:
            start = time.thread_time()  # Other work on the machine must not count.
            forward([array.copy() for array in request])
            return time.thread_time() - start < limit

        with contextlib.suppress(Exception):  # The trials will meet it again, and report it.
            return all(any(is_quick(request) for _ in range(2)) for request in (example, batch))
        return False

    def _steps(self) -> int:
        return sum(not any(True for _ in part.children()) for part in self._module.modules())

    @functools.cached_property
    def _runs_side_by_side(self) -> bool:
        return may_replicate(self._module, self._run_example)

    def _run_example(self) -> None:
        self.answer(self.forward(CPU, 1), self.inputs.examples[0], "examples[0]")

    def _for_another_worker(self, module: torch.nn.Module) -> torch.nn.Module:
        return replicate(module) if self._runs_side_by_side else module

    def placed(self, target: torch.device) -> torch.nn.Module:
        places = {tensor.device for tensor in _tensors(self._module)}
        if places <= {target}:
            return self._module
        if places != {torch.device("cpu")}:
            found = ", ".join(sorted(map(str, places)))
            raise ModelError(
                f"{self.label} has weights on {found}, but would run on {target}; "
                "name its GPU with device='gpu', or move it with model.cpu()"
            )
        return copy.deepcopy(self._module).to(target)

    def call(self, module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        """Returns only the tensors. Other objects, such as a decoder's cache, are left out."""
        values = named(self._returned(module, tensors))
        return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}

    @TRACING
    def forward(self, device: Device, threads: int, workers: int = 1) -> Forward:
        target = torch_device(device)
        module = self.placed(target)
        idle = [
            self._for_another_worker(module) if device == CPU else module
            for _ in range(workers - 1)
        ]
        idle.append(module)

        def forward(arrays: Request) -> dict[str, Any]:
            if torch.get_num_threads() != threads:
                use_threads(threads)
            own = idle.pop()
            try:
                with TRACING, torch.inference_mode():
                    if _is_training(module):
                        raise WrongResult(f"{self.label} {TRAINING}; train a copy, and reload that")
                    return self.call(own, [to_tensor(array).to(target) for array in arrays])
            finally:
                idle.append(own)

        return forward

    def _returned(self, module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> object:
        return self.inputs.call(module, tensors)


def torch_device(device: Device) -> torch.device:
    if device.kind == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if device.kind == "gpu" else 0
    if device.index >= count:
        raise UnsupportedError(
            f"PyTorch {torch.__version__} has no device {str(device)!r} here, where it finds "
            f"{torch.cuda.device_count()} CUDA devices; install a CUDA build, or use device='cpu'"
        )
    return torch.device("cuda", device.index)


def to_tensor(array: Array) -> torch.Tensor:
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def _is_training(module: torch.nn.Module) -> bool:
    # The modules of an exported program have modes that mean nothing, and an `eval` that raises.
    kind = type(module)
    exported = kind is torch.nn.Module or kind.__module__.startswith(("torch.fx.", "torch.export."))
    return not exported and bool(getattr(module, "training", False))


def was_training(graph: torch.fx.Graph) -> bool:
    for node in graph.nodes:
        schema = getattr(node.target, "_schema", None)
        if schema and ("dropout" in schema.name or "batch_norm" in schema.name):
            names = (argument.name for argument in schema.arguments)
            given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
            if (given.get("train") or given.get("training")) and given.get("p") != 0:
                return True
    return False


def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    return dtype_named(str(dtype).removeprefix("torch."))


def _for_weights(spec: TensorSpec, floats: set[torch.dtype]) -> TensorSpec:
    """NumPy and Python make float64 by default, which a module of narrower weights would refuse."""
    if is_text(spec.dtype):
        raise InputError(
            f"input {spec.name!r} is text, but a module takes tensors; "
            "give the tokenizer's output, or open a function that calls both"
        )
    if spec.dtype == np.float64 and len(floats) == 1:
        return spec._replace(dtype=numpy_type(*floats))
    return spec


def replicate(module: torch.nn.Module) -> torch.nn.Module:
    """Whatever `forward` stores in one copy, however rarely, cannot reach the other's batch."""
    weights = (*module.parameters(), *module.buffers())
    return copy.deepcopy(module, {id(tensor): tensor for tensor in weights})


def may_replicate(module: torch.nn.Module, run: Callable[[], object]) -> bool:
    """It may not if a run changes the module, or if hooks could write to something shared."""
    parts = list(module.modules())
    if any(part._forward_hooks or part._forward_pre_hooks for part in parts):
        return False
    try:
        replicate(module)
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


def use_threads(count: int) -> None:
    """Sets PyTorch's threads for the calling thread alone.

    Its setter also changes what new threads start with, so another thread then puts that back.
    """
    with _setting_threads:
        usual = _on_new_thread(torch.get_num_threads)
        torch.set_num_threads(count)
        _on_new_thread(lambda: torch.set_num_threads(usual))


def usual_threads() -> int:
    with _setting_threads:
        return int(_on_new_thread(torch.get_num_threads))


def _on_new_thread(function: Callable[[], T]) -> T:
    return without_loop(in_thread(function))


os.register_at_fork(
    before=_setting_threads.acquire,
    after_in_parent=_setting_threads.release,
    after_in_child=_setting_threads.release,
)
