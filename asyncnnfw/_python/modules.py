"""Runs PyTorch's modules, as they are or by the graph that has been proved for them."""

import contextlib
import copy
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from asyncnnfw._errors import InputError, ModelError, UnsupportedError
from asyncnnfw._options import CPU, Device, Options
from asyncnnfw._python.code import Code, Forward, required
from asyncnnfw._python.copies import UndoneWrites, has_hooks, is_changed_by, private_copy, replica
from asyncnnfw._python.examples import Declarations, Inputs, Request
from asyncnnfw._python.results import Untraceable, WrongResult, named
from asyncnnfw._python.torch_threads import use_threads, usual_threads
from asyncnnfw._python.traced import Traced
from asyncnnfw._python.tracing import TRACING
from asyncnnfw._tensors.arrays import TensorSpec
from asyncnnfw._tensors.dtypes import Array, dtype_named, is_bfloat16, is_text

TRAINING = "is in training mode, where dropout is random and batch norm mixes rows"
_SHORT_STEP = 1e-4  # Seconds for a layer. Passing the GIL to another thread costs about as much.
_FIRST_RUN = 0.1  # Seconds by which a first run may be slower than the rest.


class Module(Code):
    """Until it starts serving, only copies of the module run, so that it stays as it was given."""

    engine = "torch"
    traced: Traced | None = None
    """Runs in the module's place wherever it holds. It is set only once it has been proved."""
    _changes_itself: bool | None = None
    _writes_to_weights = False
    _example_seconds = 0.0

    @TRACING
    def __init__(self, module: torch.nn.Module, examples: Sequence[object], given: Declarations):
        self.label = f"the module {type(module).__name__}"
        self._module, self.given = module, given
        self._before_serving: list[Callable[[], None]] = []
        for name, part in module.named_modules():
            if _is_training(part):
                which = f"part {name!r} of {self.label}" if name else self.label
                raise ModelError(f"{which} {TRAINING}; call model.eval() first")
            if isinstance(part, torch.fx.GraphModule) and was_training(part.graph):
                raise ModelError(f"{self.label} {TRAINING}; call model.eval() before exporting")
        inputs = Inputs.of(module.forward, required(examples, self.label), given)
        floats = {t.dtype for t in _tensors(module) if t.is_floating_point()}
        self.inputs = inputs.read_as([_for_weights(spec, floats) for spec in inputs.specs], given)
        self._in_half = any(dtype.itemsize == 2 for dtype in floats)

    @TRACING
    def workers_and_threads(self, options: Options, cpus: int, proved: bool) -> tuple[int, int]:
        """Two workers that share the CPUs outdo one, whose threads all meet after each step.

        More would queue for the GIL, and so would two if the steps are short.
        """
        workers, threads, devices = options.workers, options.threads, options.devices
        asked = options.policy
        vouched_for = proved or not asked or asked.verify in ("test", False)
        if not workers and vouched_for and list(devices) == [CPU] and cpus >= 2 * (threads or 1):
            if asked and self._has_short_steps():
                return 1, threads or 1
            workers = 2 if self._runs_side_by_side() else 1
        workers = int(workers or 1)
        return workers, threads or max(1, min(cpus // (workers * len(devices)), usual_threads()))

    def _has_short_steps(self) -> bool:
        self.obstacle(CPU)
        limit, example = _SHORT_STEP * self._steps(), self.inputs.examples[0]
        if self._example_seconds > 10 * limit + _FIRST_RUN:
            return False
        forward = self.trial_forward(CPU)
        batch = [
            array if axis is None or spec.shape[axis] else array.take(range(64), axis, mode="wrap")
            for array, axis, spec in zip(example, self.rows, self.inputs.specs, strict=True)
        ]

        def is_quick(request: Request) -> bool:
            start = time.thread_time()  # Other work on the machine must not count.
            forward([array.copy() for array in request])
            return time.thread_time() - start < limit

        with contextlib.suppress(Exception):  # The trials will meet it again, and report it.
            return all(any(is_quick(request) for _ in range(2)) for request in (example, batch))
        return False

    def _steps(self) -> int:
        return sum(not any(True for _ in part.children()) for part in self._module.modules())

    @TRACING
    def obstacle(self, device: Device) -> str | None:
        """Says why a graph could not stand for the module. The first call runs the examples."""
        if self._changes_itself is None:
            copied = private_copy(self.placed(target := torch_device(device)))
            forward, start = self._forward([copied], target, 1), time.thread_time()
            with UndoneWrites(copied) as writes:
                changed = is_changed_by(copied, lambda: self.answers(forward))
            self._writes_to_weights = bool(writes.undone)
            self._changes_itself = changed or self._writes_to_weights
            self._example_seconds = (time.thread_time() - start) / len(self.inputs.examples)
        if isinstance(self._module, torch.jit.ScriptModule):
            return "is TorchScript, which does not export"
        if self._changes_itself:
            return "changes itself as it runs"
        return "has hooks" if self._has_hooks() else None

    def _has_hooks(self) -> bool:
        return has_hooks(self._module)

    def _runs_side_by_side(self) -> bool:
        """Hooks could write to something shared, and a lock or a file cannot be copied."""
        with contextlib.suppress(Exception):
            return not self.obstacle(CPU) and replica(self._module) is not None
        return False

    @property
    def has_nested_encoder(self) -> bool:
        """Such an encoder gives 0 at masked places, but not while it is traced."""
        return any(map(_is_nested_encoder, self._module.modules()))

    @property
    def output_names(self) -> list[str]:
        return list(self._answers or ())

    def trace(self) -> Traced:
        """Exports it, once `obstacle` has found none. Raises whatever the exporter does."""
        # The exporter takes a size of 1 to be fixed, whatever it is told.
        request = self.inputs.resized(lambda size: max(size, 2))
        pairs = zip(request, self.rows, self.inputs.specs, strict=True)
        request = [
            array if axis is None or spec.shape[axis] else array.take(range(3), axis, mode="wrap")
            for array, axis, spec in pairs
        ]
        target = next((tensor.device for tensor in _tensors(self._module)), torch.device("cpu"))
        with TRACING:
            # The graph keeps the module's own buffers, so it follows any update of them.
            flat = Flat(
                self,
                (replica if self._runs_side_by_side() else private_copy)(self._module),
                self.output_names,
            )
        return Traced(
            flat, [to_tensor(array).to(target) for array in request], self.inputs.dynamic, self.rows
        )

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
        self.obstacle(device)
        idle = [self.copy_of(module)]

        @TRACING
        def serve() -> None:
            apart = workers > 1 and device == CPU and self._runs_side_by_side()
            idle[:] = [*(replica(module) if apart else module for _ in range(workers - 1)), module]

        self._before_serving.append(serve)
        return self._forward(idle, target, threads)

    @TRACING
    def trial_forward(self, device: Device) -> Forward:
        target = torch_device(device)
        return self._forward([self.copy_of(self.placed(target))], target, 1)

    def copy_of(self, module: torch.nn.Module) -> torch.nn.Module:
        return private_copy(module, shares_weights=not self._writes_to_weights)

    @TRACING
    def own_answers(
        self, device: Device, requests: Sequence[Request]
    ) -> Sequence[tuple[Request, Request]]:
        """Runs a copy of the module, before `traced` is set, on those that it accepts.

        Raises ModelError if they leave a nested encoder's mask untried.
        """
        copied, masks, cases = self.copy_of(self.placed(target := torch_device(device))), [], []

        def note(_: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
            masks.extend([*args[2:3], kwargs.get("src_key_padding_mask")])

        for part in copied.modules():
            if _is_nested_encoder(part):
                part.register_forward_pre_hook(note, with_kwargs=True)
        forward = self._forward([copied], target, 1)
        for request in requests:
            with contextlib.suppress(ModelError):
                cases.append((request, list(self.answer(forward, request, "a trial").values())))
        given = [mask for mask in masks if mask is not None]
        if given and not any(mask.any() for mask in given):
            raise ModelError("no example has a masked place")
        return cases

    def start_serving(self) -> None:
        for serve in self._before_serving:
            serve()
        self._before_serving.clear()

    def _forward(self, idle: list[torch.nn.Module], target: torch.device, threads: int) -> Forward:
        """`idle` has a module for each worker."""
        traced, names = self.traced, self.output_names
        graph = traced and traced.on(target)

        def forward(arrays: Request) -> dict[str, Any]:
            if torch.get_num_threads() != threads:
                use_threads(threads)
            own = idle.pop()
            try:
                with TRACING, torch.inference_mode():
                    if _is_training(self._module):
                        raise WrongResult(f"{self.label} {TRAINING}; train a copy, and reload that")
                    tensors = [to_tensor(array).to(target) for array in arrays]
                    if traced and graph and traced.holds(tuple(array.shape for array in arrays)):
                        return dict(zip(names, graph(*tensors), strict=True))
                    return self.call(own, tensors)
            finally:
                idle.append(own)

        return forward

    def _returned(self, module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> object:
        return self.inputs.call(module, tensors)


class Flat(torch.nn.Module):  # type: ignore[misc]
    """Gives an exporter a module that takes a request's tensors, and returns a tuple."""

    def __init__(self, code: Module, module: torch.nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.training = False  # `eval` would go on to the user's module.
        self.module, self._call, self._names = module, code.call, names

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        try:
            values = self._call(self.module, tensors)
        except RuntimeError as error:  # The exporter would print the whole graph so far.
            raise Untraceable(error) from None
        return tuple(values[name] for name in self._names)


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


def _is_nested_encoder(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.TransformerEncoder) and bool(module.use_nested_tensor)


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
