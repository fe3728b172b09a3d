"""What opening does differently for a model that is Python code."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from asyncnnfw._engines.base import Device, Engine
from asyncnnfw._errors import InputError, UnsupportedError
from asyncnnfw._models.blob import Blob
from asyncnnfw._models.source import CODE, ModelSource
from asyncnnfw._opening.hosting import Hosted
from asyncnnfw._options import BatchPolicy, Options, require
from asyncnnfw._python.code import Code, uses_cuda
from asyncnnfw._python.examples import Declarations
from asyncnnfw._python.selection import code_from
from asyncnnfw._runtime.cpus import usable_cpus
from asyncnnfw._tensors.interface import Interface

# Python checks its indices, but a far larger integer could be a size or a count of repeats.
_INTEGER_REACH = 30_000


def read_code(model: object, options: Options) -> tuple[Code, Options]:
    """The options that come back have the examples as arrays, in the inputs' order."""
    policy = options.batching if isinstance(options.batching, BatchPolicy) else BatchPolicy()
    examples = [*(options.examples or ()), *(policy.examples or ())]
    given = Declarations(policy.axis, options.input_shapes or {}, options.outputs)
    code = code_from(model, options.engine, examples, given)
    batching = options.batching and replace(policy, examples=None)
    return code, replace(options, examples=code.inputs.examples, batching=batching)


def staffed(code: Code, options: Options, devices: Sequence[Device]) -> Options:
    """With the workers and threads filled in."""
    if options.isolation != "thread":
        raise UnsupportedError(
            f"{code.label} runs in this interpreter, so isolation='process' cannot hold it; "
            "a PyTorch model can have that with engine='onnxruntime'"
        )
    require(options.signature is None, "signature", options.signature, "None for Python code")
    if unknown := (options.engine_options or {}).keys() - {"preflight"}:
        raise InputError(f"engine={code.engine!r} takes no engine_options, got {list(unknown)}")
    workers, threads = code.staffing(options, devices, usable_cpus())
    return replace(options, workers=workers, threads=threads)


@dataclass(frozen=True)
class CodeEngine(Engine):
    """The interpreter as an engine, for one model."""

    code: Code
    threads: int
    workers: int

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.code.engine

    def source(self) -> ModelSource:
        """It has no file."""
        interface = Interface(bounds=self.code.inputs.bounds)
        return ModelSource(CODE, Blob(b""), self.code.label, interface=interface)

    @contextmanager
    def host(self, device: Device, clean_up: ExitStack) -> Iterator[Hosted]:
        model = self.code.load(device, self.threads, self.workers)
        clean_up.callback(model.close)
        yield Hosted(model, None, clean_up, integer_reach=0 if uses_cuda() else _INTEGER_REACH)

    def locate(self) -> Path:
        raise UnsupportedError("Python code has no library")

    def settings(self, device: Device, options: Mapping[str, object]) -> dict[str, str]:
        return {}

    def describe(self, device: Device) -> str:
        return self.code.label
