"""From a model and options to a running pool. All of it blocks, so it runs on its own thread."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from asyncnnfw._engines.base import Device, Engine
from asyncnnfw._engines.model import Runner, release_free_memory
from asyncnnfw._engines.selection import first_that_loads, log
from asyncnnfw._errors import InputError, ModelError
from asyncnnfw._graphs.source import ModelLike, ModelSource, read_model
from asyncnnfw._graphs.survey import survey
from asyncnnfw._opening.axes import Axes
from asyncnnfw._opening.hosting import host
from asyncnnfw._opening.padding import pad_values
from asyncnnfw._opening.policy import Decision, decide, shared_layout, warm
from asyncnnfw._opening.samples import Samples
from asyncnnfw._opening.trials import Request, TrialRunner
from asyncnnfw._options import BatchPolicy, Options, require, whole
from asyncnnfw._runtime.cpus import usable_cpus
from asyncnnfw._runtime.layout import BatchLayout
from asyncnnfw._runtime.pool import Pool
from asyncnnfw._runtime.served import ServedModel
from asyncnnfw._runtime.stats import DeviceSetup
from asyncnnfw._tensors.inputs import InputReader
from asyncnnfw._tensors.lists import TensorList, list_tensors


@dataclass(frozen=True)
class _Replicas:
    """The model on one device."""

    inputs: TensorList
    outputs: TensorList
    signatures: tuple[str, ...]
    axes: Axes
    layout: BatchLayout
    decision: Decision
    runners: list[Runner]


def load(model: ModelLike, options: Options, abandoned: threading.Event) -> ServedModel:
    """Stops early, with an error, once `abandoned` is set."""
    options.check()
    names = options.device if isinstance(options.device, list | tuple) else [options.device]
    devices = [Device.parse(name) for name in names]
    require(0 < len(devices) == len(set(devices)), "device", names, "a list of different devices")
    source = read_model(model)

    # A traceback or a cycle may keep these frames for long, so what they hold is released by hand.
    def load_on(engine: Engine) -> ServedModel:
        with ExitStack() as clean_up:
            return _load_on(source, options, devices, abandoned, engine, clean_up)

    try:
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


def _load_on(
    source: ModelSource,
    options: Options,
    devices: Sequence[Device],
    abandoned: threading.Event,
    engine: Engine,
    clean_up: ExitStack,
) -> ServedModel:
    cpus = usable_cpus()
    own = {
        key: value for key, value in (options.engine_options or {}).items() if key != "preflight"
    }
    settings = {device: engine.settings(device, own) for device in devices}
    replicas = [
        _replicate(engine, source, options, device, settings[device], workers, abandoned, clean_up)
        for device, workers in share_cpus(cpus, devices, options).items()
    ]
    first = replicas[0]
    layout = shared_layout(first.layout, [replica.decision for replica in replicas], first.axes)
    reader = InputReader(first.inputs, layout.input_axes, layout.splittable)
    state = _state(options.state or {}, first.inputs, first.outputs)
    setups = {
        str(device): DeviceSetup(
            len(replica.runners), int(options.threads or 1), replica.decision.batching
        )
        for device, replica in zip(devices, replicas, strict=True)
    }
    for device, (workers, _, batching) in setups.items():
        log.info(
            "%s on %s %s: %d workers, %r", source.label, engine.name, device, workers, batching
        )
    pool = Pool(
        reader,
        first.outputs,
        layout,
        [(replica.decision.policy, replica.runners) for replica in replicas],
        max_queue=whole("max_queue", options.max_queue),
        max_queue_bytes=whole("max_queue_bytes", options.max_queue_bytes),
        reject=options.overflow == "reject",
        cpus=cpus,
        folder=source.folder,
    )
    capacity = min(_capacity(replicas), options.max_queue)
    return ServedModel(pool, engine.name, first.signatures, reader, layout, state, setups, capacity)


def _replicate(
    engine: Engine,
    source: ModelSource,
    options: Options,
    device: Device,
    settings: Mapping[str, str],
    workers: int,
    abandoned: threading.Event,
    clean_up: ExitStack,
) -> _Replicas:
    with host(engine, source, options, device, settings, workers, clean_up) as hosted:
        model = hosted.model
        for note in model.notes:
            log.debug("%s says: %r", engine.name, note)
        if not model.outputs:
            raise ModelError(f"{source.label} has no outputs")
        inputs, outputs = (
            list_tensors("input", model.inputs),
            list_tensors("output", model.outputs),
        )
        policy = BatchPolicy() if options.batching is True else options.batching or None
        axes = Axes.find(inputs, outputs, policy.axis if policy else 0, survey(source))
        samples = Samples(
            list_tensors("input", model.stored_inputs).infos,
            [info.dtype for info in inputs.infos],
            axes,
            _examples(policy, inputs, axes),
        )
        pad = pad_values(inputs, axes, policy.pad if policy else None)
        stored = list_tensors("output", model.stored_outputs).infos
        layout = BatchLayout(inputs.infos, outputs.infos, axes.inputs, axes.outputs, axes.same_rows)
        trials = TrialRunner(hosted.runner(), hosted.preflight, stored, axes, layout, abandoned)
        decision = decide(trials, samples, policy, pad, model.reshaping, engine.checks_late)
        if hosted.preflight:
            hosted.preflight.close()  # Its memory goes before the other runners take theirs.
        runners = [trials.runner]
        for _ in range(workers - 1):
            runners.append(hosted.runner())
            warm(replace(trials, runner=runners[-1]), decision)
    return _Replicas(inputs, outputs, model.signatures, axes, layout, decision, runners)


def _examples(policy: BatchPolicy | None, inputs: TensorList, axes: Axes) -> list[Request]:
    reader = InputReader(inputs, axes.inputs, any_rows=not axes.obstacle)
    examples: list[Request] = []
    for number, example in enumerate((policy and policy.examples) or ()):
        try:
            examples.append(
                [reader.array(*item) for item in enumerate(reader.by_position(example))]
            )
        except InputError as error:
            raise InputError(f"examples[{number}] is not a request: {error}") from None
        if any(
            at is not None and not a.shape[at]
            for a, at in zip(examples[-1], axes.inputs, strict=True)
        ):
            raise InputError(f"examples[{number}] has no rows; give a request with data in it")
    return examples


def _state(names: Mapping[str, str], inputs: TensorList, outputs: TensorList) -> dict[int, int]:
    state = {outputs.position(output): inputs.position(name) for output, name in names.items()}
    require(len(set(state.values())) == len(names), "state", names, "one output to each input")
    for output, position in state.items():
        a, b = outputs.infos[output], inputs.infos[position]
        fits = a.rank == b.rank and all(
            None in sizes or sizes[0] == sizes[1] for sizes in zip(a.shape, b.shape, strict=True)
        )
        if not (fits and a.matches_type(b)):
            raise InputError(f"state cannot carry the output {a!r} into the input {b!r}")
    return state


def _capacity(replicas: Sequence[_Replicas]) -> int:
    """Enough for each worker to have one batch running and another ready.

    A model that is quick, or was never timed, gets at least 128, so that each wake-up of the loop
    delivers many results. Streams also limit the bytes that they read ahead.
    """
    batches = sum(2 * len(r.runners) * r.decision.batching.max_size for r in replicas)
    return max(batches, 128) if replicas[0].decision.policy.seconds < 1e-3 else batches
