"""From a model and options to a running pool. All of it blocks, so it runs on its own thread."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from asyncnnfw._engines.base import Device, Engine
from asyncnnfw._engines.model import release_free_memory
from asyncnnfw._engines.options import own_options
from asyncnnfw._engines.selection import first_that_loads, log
from asyncnnfw._errors import InputError, UnsupportedError
from asyncnnfw._models.rewrites.adapting import adapt
from asyncnnfw._models.source import ModelLike, ModelSource, read_model
from asyncnnfw._opening.code import CodeEngine, read_code, staffed
from asyncnnfw._opening.compiled import Compiled
from asyncnnfw._opening.exports import Exportable
from asyncnnfw._opening.placement import Placement
from asyncnnfw._opening.policy import shared_layout
from asyncnnfw._opening.replicas import Replicas
from asyncnnfw._options import Options, require, whole
from asyncnnfw._python.runner import RunningCode
from asyncnnfw._python.selection import EXPORT_ENGINES, is_code
from asyncnnfw._runtime.cpus import usable_cpus
from asyncnnfw._runtime.pool import Pool
from asyncnnfw._runtime.served import ServedModel
from asyncnnfw._runtime.stats import DeviceSetup
from asyncnnfw._tensors.lists import TensorList


def load(
    model: ModelLike | Exportable, options: Options, abandoned: threading.Event
) -> ServedModel:
    """Stops early, with an error, once `abandoned` is set."""
    options.check()
    names = options.device if isinstance(options.device, list | tuple) else [options.device]
    devices = [Device.parse(name) for name in names]
    require(0 < len(devices) == len(set(devices)), "device", names, "a list of different devices")
    if not (isinstance(model, Exportable) or is_code(model, options.engine)):
        return _load_file(read_model(model), options, devices, abandoned)
    # NumPy would warn of the infinities and NaNs that trials give a function.
    with RunningCode(), np.errstate(all="ignore"), ExitStack() as clean_up:
        if not isinstance(model, Exportable):
            clean_up.callback((model := Exportable(model)).close)
        code, options = read_code(model.model, options)
        if options.engine in EXPORT_ENGINES:
            return _load_file(*model.source(code, options), devices, abandoned)
        options = staffed(code, options, devices)
        engine = CodeEngine(code, options.threads or 1, options.workers or 1)
        return _load_on(engine.source(), options, devices, abandoned, engine, clean_up)


def _load_file(
    source: ModelSource, options: Options, devices: Sequence[Device], abandoned: threading.Event
) -> ServedModel:
    # A traceback or a cycle may keep these frames for long, so what they hold is released by hand.
    def load_on(engine: Engine) -> ServedModel:
        with ExitStack() as clean_up:
            return _load_on(source, options, devices, abandoned, engine, clean_up, compiled)

    try:
        if compiled := Compiled.read(source.parts) if source.parts else None:
            options = compiled.options_for(source.label, options, devices)
        source = adapt(source, options)
        return first_that_loads(options.engine, source, options.engine_options or {}, load_on)
    except BaseException:
        if source.folder:
            source.folder.remove()
        raise
    finally:
        source.release()
        release_free_memory()


def share_cpus(cpus: int, devices: Sequence[Device], options: Options) -> dict[Device, int]:
    """The workers of each device. An accelerator's worker keeps a CPU busy too."""
    spare = cpus - sum(device.kind != "cpu" for device in devices)
    on_cpu = max(1, spare // (options.threads or 1))
    return {d: int(options.workers or (on_cpu if d.kind == "cpu" else 1)) for d in devices}


def _thread_steps(engine: Engine, device: Device, workers: int, options: Options) -> list[int]:
    """By default a run may also have the cores of the workers that are idle."""
    if device.kind != "cpu" or options.workers or options.threads:
        return [int(options.threads or 1)]
    return engine.thread_steps(workers)


def _load_on(
    source: ModelSource,
    options: Options,
    devices: Sequence[Device],
    abandoned: threading.Event,
    engine: Engine,
    clean_up: ExitStack,
    compiled: Compiled | None = None,
) -> ServedModel:
    refused = {"any": False, "narrower": source.interface.resized, "none": options.input_shapes}
    if refused[engine.input_shapes]:
        raise UnsupportedError(
            f"{engine.name} runs only the shapes that the file stores; "
            "leave input_shapes out, or use another engine"
        )
    cpus = usable_cpus()
    own = own_options(options.engine_options or {})
    workers = share_cpus(cpus, devices, options)
    threads = {
        device: _thread_steps(engine, device, workers[device], options) for device in devices
    }
    settings = {device: engine.settings(device, own) for device in devices}
    for device in (device for device in devices if len(threads[device]) > 1):
        settings[device]["most_threads"] = str(threads[device][-1])

    def replicate(device: Device, workers: int) -> Replicas:
        placement = Placement(engine, source, options, device, settings[device], workers, abandoned)
        if compiled and compiled.device == device.kind:
            return compiled.replicate(placement, clean_up)
        return placement.replicate(clean_up)

    replicas = [replicate(*share) for share in workers.items()]
    first = replicas[0].model
    layout = shared_layout(first, [replica.decision for replica in replicas])
    reader, outputs = first.exposure.reader(first.axes, layout.splittable), first.exposure.outputs
    state = _state(options.state or {}, reader, outputs)
    setups = {
        str(device): DeviceSetup(
            len(replica.runners), int(options.threads or 1), replica.decision.batching
        )
        for device, replica in zip(devices, replicas, strict=True)
    }
    for name, (count, _, batching) in setups.items():
        log.info("%s on %s %s: %d workers, %r", source.label, engine.name, name, count, batching)
    pool = Pool(
        reader,
        outputs,
        layout,
        [
            (replace(replica.decision.policy, threads=threads[device]), replica.runners)
            for device, replica in zip(devices, replicas, strict=True)
        ],
        max_queue=whole("max_queue", options.max_queue),
        max_queue_bytes=whole("max_queue_bytes", options.max_queue_bytes),
        reject=options.overflow == "reject",
        cpus=cpus,
        folder=source.folder,
    )
    capacity = min(_capacity(replicas), options.max_queue)
    return ServedModel(
        pool, engine.name, first.signatures, reader, outputs.infos, layout, state, setups, capacity
    )


def _state(names: Mapping[str, str], inputs: TensorList, outputs: TensorList) -> dict[int, int]:
    state = {outputs.position(output): inputs.position(name) for output, name in names.items()}
    require(len(set(state.values())) == len(names), "state", names, "one output to each input")
    for output, position in state.items():
        a, b = outputs.infos[output], inputs.infos[position]
        fits = None in (a.rank, b.rank) or (
            a.rank == b.rank
            and all(
                None in sizes or sizes[0] == sizes[1]
                for sizes in zip(a.shape, b.shape, strict=True)
            )
        )
        if not (fits and a.matches_type(b)):
            raise InputError(f"state cannot carry the output {a!r} into the input {b!r}")
    return state


def _capacity(replicas: Sequence[Replicas]) -> int:
    """Enough for each worker to have one batch running and another ready.

    A model that is quick, or was never timed, gets at least 128, so that each wake-up of the loop
    delivers many results. Streams also limit the bytes that they read ahead.
    """
    batches = sum(2 * len(r.runners) * r.decision.batching.max_size for r in replicas)
    return max(batches, 128) if replicas[0].decision.policy.seconds < 1e-3 else batches
