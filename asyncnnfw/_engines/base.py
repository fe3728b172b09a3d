"""The Python half of an engine's adapter, and the helpers that all engines share."""

import importlib.metadata
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, Self

from asyncnnfw._errors import UnsupportedError
from asyncnnfw._models.source import ModelSource
from asyncnnfw._options import Device, Options
from asyncnnfw._tensors.interface import Interface

_MOST_THREADS = 32  # For one run. Few models gain from more, and each session keeps this many.
_first_used_in: dict[str, int] = {}  # For each engine, the id of the process that used it first.


class Engine(ABC):
    """Its methods may block, so they never run on an event loop."""

    name: ClassVar[str]
    formats: ClassVar[frozenset[str]]
    options: ClassVar[frozenset[str]] = frozenset()
    """The keys that it takes in ``engine_options``, besides those that every engine takes."""
    checks_late: ClassVar[bool] = False
    """Whether it can load a model and only then, in the first run, refuse it or crash."""
    input_shapes: ClassVar[Literal["any", "narrower", "none"]] = "any"
    """What `input_shapes=` may do. To change a fixed size, an engine must check every operator."""
    checks_indices: ClassVar[bool] = False
    """Whether, on the CPU, it fails on an index that is out of range. No accelerator does."""
    skips_empty: ClassVar[bool] = False
    """Whether it skips an operator that has an empty operand, and leaves an old result in place."""
    survives_fork: ClassVar[bool] = False
    """Whether a forked child can load a model after its parent has used the engine."""

    def thread_steps(self, cpus: int) -> list[int]:
        """Lists the numbers of threads that it can switch between from one run to the next."""
        return [1]

    @abstractmethod
    def locate(self) -> Path:
        """Finds the runtime's library, or raises UnsupportedError that says what to install."""

    @abstractmethod
    def settings(self, device: Device, options: Mapping[str, object]) -> dict[str, str]:
        """Returns what the native adapter needs in order to run on this device.

        Raises UnsupportedError if the device is not there, and InputError for a bad option value.
        """

    def describe(self, device: Device) -> str:
        """Names the backend and hardware. Raises UnsupportedError if the device is not there."""
        return self.settings(device, {})["hardware"]

    def fit(self, source: ModelSource, settings: Mapping[str, str]) -> ModelSource:
        """Rewrites the model for the device, and adds the settings that depend on its graph."""
        return source

    def can_be_isolated(self, settings: Mapping[str, str]) -> bool:
        return True

    def max_integer(self) -> int | None:
        """Limits the size of made-up integers, for a model that has no worker process."""
        return None

    def check_input_shapes(self, options: Options, interface: Interface) -> None:
        refused = {"any": False, "narrower": interface.resized, "none": options.input_shapes}
        if refused[self.input_shapes]:
            raise UnsupportedError(
                f"{self.name} runs only the shapes that the file stores; "
                "leave input_shapes out, or use another engine"
            )

    def computes_in_half(self, device: Device, options: Mapping[str, object]) -> bool:
        """Whether an accelerator rounds floats to 16 bits, or to about that."""
        return device.kind == "npu" or options.get("precision", "float32") != "float32"

    def exports(self, settings: Mapping[str, str]) -> bool:
        """Whether it can save what it compiles. See csrc/engines/fixed_shapes.h."""
        return False


def doubling(cpus: int) -> list[int]:
    """Returns 1, 2, 4 and so on, and then all the CPUs."""
    most = min(cpus, _MOST_THREADS)
    return [*(2**k for k in range((most - 1).bit_length())), most]


@dataclass(frozen=True)
class Wheel:
    """An installed distribution, found without importing it."""

    version: str
    root: Path

    @classmethod
    def look_for(cls, name: str) -> Self | None:
        for found in importlib.metadata.distributions(name=name):
            return cls(found.version, Path(str(found.locate_file(""))))
        return None

    @classmethod
    def find(cls, name: str, *, install: str) -> Self:
        if found := cls.look_for(name):
            return found
        raise UnsupportedError(f"{name} is not installed; {install}")

    @property
    def release(self) -> tuple[int, ...]:
        return _release(self.version)

    def require(self, name: str, first: str, before: str) -> None:
        if not _release(first) <= self.release < _release(before):
            raise UnsupportedError(
                f"{name} {self.version} is installed, but its ABI is untested; "
                f"install '{name}>={first},<{before}'"
            )

    def file(self, pattern: str) -> Path:
        for path in sorted(self.root.glob(pattern)):
            return path
        raise UnsupportedError(f"{self.root / pattern} is missing; reinstall its package")


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


def claim(engine: Engine) -> None:
    """Notes that the engine runs in this process. Raises in a forked child, where it would hang."""
    _first_used_in.setdefault(engine.name, os.getpid())
    refuse_after_fork(engine)


def refuse_after_fork(engine: Engine) -> None:
    """An engine's threads stay with the parent, so a forked child must not enter it."""
    forked = _first_used_in.get(engine.name, os.getpid()) != os.getpid()
    if forked and not engine.survives_fork:
        raise UnsupportedError(
            f"{engine.name} was used before this process was forked, and would hang here; "
            "open sessions only after forking, or use the 'spawn' start method"
        )
