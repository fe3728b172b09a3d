"""What opening does differently for a model that is Python code."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from asyncnnfw._engines.base import Engine
from asyncnnfw._engines.model import Model
from asyncnnfw._errors import InputError, UnsupportedError
from asyncnnfw._models.blob import Blob
from asyncnnfw._models.source import CODE, ModelSource
from asyncnnfw._opening.host import refuse_limit_on_runs
from asyncnnfw._opening.modules import CodeProof, prove_code
from asyncnnfw._options import BatchPolicy, Device, Options, require
from asyncnnfw._python.code import Code, uses_cuda
from asyncnnfw._python.examples import Declarations
from asyncnnfw._python.selection import code_from
from asyncnnfw._runtime.cpus import usable_cpus
from asyncnnfw._runtime.jobs import Job
from asyncnnfw._tensors.interface import Interface

# Python checks its indices, but a far larger integer could be a size or a count of repeats.
_INTEGER_REACH = 30_000


def read_code(model: object, options: Options) -> tuple[Code, Options]:
    """Also returns options whose examples are arrays, in the inputs' order."""
    policy = options.policy or BatchPolicy()
    given = Declarations(policy.axis, options.input_shapes or {}, options.outputs)
    code = code_from(model, options.engine, options.all_examples, given)
    batching = options.batching and replace(policy)  # The copy has no examples of an old pickle.
    return code, replace(options, examples=code.inputs.examples, batching=batching)


@dataclass(frozen=True)
class CodeEngine(Engine):
    """The interpreter as an engine, for one model."""

    code: Code
    proof: CodeProof

    @classmethod
    def of(cls, code: Code, options: Options, job: Job) -> tuple[Self, Options]:
        """Also returns options with the workers and threads filled in."""
        if options.isolation == "process":
            raise UnsupportedError(
                f"{code.label} runs in this interpreter, so isolation='process' cannot hold it; "
                "a PyTorch model can have that with engine='onnxruntime'"
            )
        refuse_limit_on_runs(options.max_run_seconds)
        require(options.signature is None, "signature", options.signature, "None for Python code")
        if given := options.engine_options:
            raise InputError(f"engine={code.engine!r} takes no engine_options, got {list(given)}")
        proof = prove_code(code, options, job)
        workers, threads = code.workers_and_threads(options, usable_cpus(), proof.analysis.proves)
        return cls(code, proof), replace(options, workers=workers, threads=threads)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.code.engine

    def source(self) -> ModelSource:
        """Makes a source with no bytes, since Python code has no file."""
        interface = Interface(bounds=self.code.inputs.bounds)
        return ModelSource(CODE, Blob(b""), self.code.label, interface=interface)

    def host(self, device: Device, threads: int, workers: int, clean_up: ExitStack) -> Model:
        return clean_up.enter_context(closing(self.code.load(device, threads, workers)))

    def max_integer(self) -> int:
        return 0 if uses_cuda() else _INTEGER_REACH

    def locate(self) -> Path:
        raise UnsupportedError("Python code has no library")

    def settings(self, device: Device, options: Mapping[str, object]) -> dict[str, str]:
        return {}

    def describe(self, device: Device) -> str:
        return self.code.label
