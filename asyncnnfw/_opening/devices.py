"""The devices that a session is being opened on, each with its own copy of the model."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from asyncnnfw._engines.base import Engine
from asyncnnfw._engines.model import Model, Runner
from asyncnnfw._engines.options import flag, own_options
from asyncnnfw._engines.selection import log
from asyncnnfw._errors import Crash, ModelError, UnsupportedError
from asyncnnfw._models.rewrites.guarding import guard
from asyncnnfw._models.rewrites.scoring import with_scores
from asyncnnfw._models.source import ModelSource
from asyncnnfw._opening.code import CodeEngine
from asyncnnfw._opening.fixed_shapes import chosen_lengths
from asyncnnfw._opening.host import host
from asyncnnfw._options import CPU, Device, Options
from asyncnnfw._runtime.cpus import usable_cpus
from asyncnnfw._runtime.jobs import Job
from asyncnnfw._trials.comparison import Tolerance
from asyncnnfw._trials.devices import tolerance_for

_FOR_ONE_DEVICE = {"backend", "backends"}  # Options whose values the CPU would refuse.


@dataclass(frozen=True)
class Placement:
    """How an engine is set up for one device."""

    device: Device
    settings: Mapping[str, str]
    workers: int = 1
    threads: Sequence[int] = (1,)
    """The numbers of threads that a run may have."""
    full_precision: bool = True
    """Whether it computes in float32 at least."""

    @property
    def fixed_shapes(self) -> bool:
        """Whether the model is compiled anew for each shape, as on an NPU."""
        return "fixed_shapes" in self.settings


def place(engine: Engine, options: Options) -> list[Placement]:
    """Shares out the CPUs among the devices. Raises UnsupportedError if one is not there."""
    own, devices = own_options(options.engine_options or {}), options.devices
    flag(options.engine_options or {}, "accept_mismatch"), flag(own, "software_npu")
    chosen_lengths(options)
    workers, threads = share_cpus(usable_cpus(), devices, options), [int(options.threads or 1)]
    placements = []
    for device in devices:
        # By default a run may also have the cores of the workers that are idle.
        follows_load = device == CPU and not (options.workers or options.threads)
        steps = engine.thread_steps(workers[device]) if follows_load else threads
        settings = engine.settings(device, own)
        if len(steps) > 1:
            settings["most_threads"] = str(steps[-1])
        exact = device == CPU and own.get("precision", "float32") == "float32"
        placements.append(Placement(device, settings, workers[device], steps, exact))
    return placements


def share_cpus(cpus: int, devices: Sequence[Device], options: Options) -> dict[Device, int]:
    """Counts each device's workers. An accelerator's worker keeps a CPU busy too."""
    spare = cpus - sum(device.kind != "cpu" for device in devices)
    on_cpu = max(1, spare // (options.threads or 1))
    return {d: int(options.workers or (on_cpu if d.kind == "cpu" else 1)) for d in devices}


@dataclass(frozen=True)
class Hosted:
    """The model on one device."""

    placement: Placement
    model: Model
    runner: Runner
    """Trials use this runner, and afterwards the first worker does."""
    unguarded: str | None = None
    """Why an index that is out of range could reach into another request's data."""


@dataclass
class Devices:
    """Loads the model on a device when it is first wanted there."""

    engine: Engine
    source: ModelSource
    options: Options
    placements: Sequence[Placement]
    job: Job
    clean_up: ExitStack
    may_guard: bool
    """Whether to add guards to the graph, for the indices that the engine does not check."""
    has_guards: bool = False
    _hosted: dict[int, Hosted] = field(default_factory=dict)  # By the placement's identity.
    _cpu_failed: bool = False

    def on(self, placement: Placement) -> Hosted:
        if id(placement) not in self._hosted:
            self._hosted[id(placement)] = self._host(placement)
        return self._hosted[id(placement)]

    def compares(self, placement: Placement) -> bool:
        """Whether this device must give the CPU's answers."""
        accepted = flag(self.options.engine_options or {}, "accept_mismatch")
        return not (accepted or placement.device == CPU or isinstance(self.engine, CodeEngine))

    def computes_in_half(self, placement: Placement) -> bool:
        return self.engine.computes_in_half(placement.device, self.options.engine_options or {})

    def tolerance(self, placement: Placement) -> Tolerance:
        return tolerance_for(self.source, self.computes_in_half(placement))

    def reference(self) -> Hosted | None:
        """Loads the model on the CPU in float32. The CPU cannot run one that is compiled."""
        try:
            return None if self._cpu_failed else self.on(self._reference)
        except (Crash, ModelError, UnsupportedError) as error:
            log.warning("%s is not compared with the CPU: %r", self.source.label, str(error))
            self._cpu_failed = True
            return None

    @functools.cached_property
    def scoring_reference(self) -> tuple[Hosted, list[int]] | None:
        """Loads the model on the CPU with the scores of its labels too. See `with_scores`."""
        if self.engine.name != "onnxruntime" or not (found := with_scores(self.source)):
            return None
        try:
            return replace(self, source=found[0])._host(replace(self._reference)), found[1]
        except (Crash, ModelError, UnsupportedError):
            return None

    def start_over(self, source: ModelSource) -> None:
        """Unloads the model everywhere, in favour of a rewritten one."""
        while self._hosted:
            self._hosted.popitem()[1].model.close()
        self.source = source

    @functools.cached_property
    def _reference(self) -> Placement:
        given = own_options(self.options.engine_options or {})
        own = {key: value for key, value in given.items() if key not in _FOR_ONE_DEVICE}
        if "precision" in own:
            own["precision"] = "float32"
        for placement in self.placements:
            if placement.device == CPU and own == given:
                return placement
        # An accelerator waits for each comparison, so that may have every core.
        steps = [1] if self.options.threads else self.engine.thread_steps(usable_cpus())
        settings = self.engine.settings(CPU, own)
        if len(steps) > 1:
            settings["most_threads"] = str(steps[-1])
        return Placement(CPU, settings, threads=steps)

    def _host(self, placement: Placement) -> Hosted:
        engine, source, options, device = self.engine, self.source, self.options, placement.device
        self.job.step(f"Loading {source.label} with {engine.name} on {device}")
        threads, settings = int(options.threads or 1), dict(placement.settings)
        if isinstance(engine, CodeEngine):
            code = engine.host(device, threads, placement.workers, self.clean_up)
            return Hosted(placement, code, code.runner())
        if not (engine.checks_indices and device == CPU):
            source = guard(
                source,
                options.signature or "",
                rewrite=self.may_guard,
                from_end=device.kind != "npu",  # QNN 2.7 reads the wrong place for such an index.
                refuse_empty=engine.skips_empty,
            )
            self.has_guards |= source.blob is not self.source.blob
        is_serving = any(placement is each for each in self.placements)
        guards = sum(map(self.compares, self.placements)) if device == CPU else 0
        model = host(
            engine,
            source,
            device,
            settings,
            self.clean_up,
            isolation=options.isolation,
            signature=options.signature or "",
            threads=threads,
            runners=placement.workers + guards,
            float_io=options.float_io,
            # A request that is quick enough on its device may be slow on the CPU.
            max_run_seconds=options.max_run_seconds if is_serving else None,
        )
        unguarded = source.unguarded and (
            f"{engine.name} does not check the indices of {source.unguarded} on {device}, and no "
            "guard could be added, so a bad one could read another request's data; to batch, use "
            "another engine or device"
        )
        return Hosted(placement, model, model.runner(), unguarded)
