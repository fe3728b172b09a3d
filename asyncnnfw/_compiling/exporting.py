"""Opens a model on a device as a session would, and saves what the engine compiles there."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from asyncnnfw._compiling.compilation import Compilation
from asyncnnfw._compiling.files import spare_weight_files, whole_files
from asyncnnfw._compiling.jobs import Job
from asyncnnfw._engines.base import Device, Engine
from asyncnnfw._engines.options import own_options
from asyncnnfw._engines.selection import first_that_loads
from asyncnnfw._errors import InputError, ModelError, UnsupportedError
from asyncnnfw._models.folders import PrivateFolder
from asyncnnfw._models.parts import PartsWriter, parts_of, writing_parts
from asyncnnfw._models.rewrites.adapting import adapt
from asyncnnfw._models.source import ModelFile, ModelSource, mapped, read_model
from asyncnnfw._opening.compiled import Compiled
from asyncnnfw._opening.placement import Placement
from asyncnnfw._opening.reference import Probe
from asyncnnfw._options import Options
from asyncnnfw._trials.samples import ASK_FOR_EXAMPLES


def export(
    model: ModelFile, path: str | os.PathLike[str], options: Options, job: Job
) -> Compilation:
    options.check()
    device = Device.parse(options.device)
    if not isinstance(model, str | os.PathLike | bytes | bytearray | memoryview):
        raise InputError(
            f"model must be a path or the file's bytes, got {type(model).__name__}; "
            "export a PyTorch model to ONNX first"
        )
    # In a worker process each shape is compiled once, and a compiler's crash is only an error.
    options = replace(options, isolation="process" if options.preflight else options.isolation)
    with whole_files(path) as file, ExitStack() as clean_up:
        job.step("Reading the model")
        source = read_model(model)
        if source.folder:
            clean_up.callback(source.folder.remove)
        clean_up.callback(source.release)
        spare_weight_files(source, path)
        if source.parts:
            options = Compiled.read(source.parts).filled_in(options)
        with writing_parts(file) as writer:
            files = source.folder.path if source.folder else None
            writer.add_model(mapped(source.blob), mapped(source.weights), files)
            source = adapt(source, options)
            clean_up.callback(source.release)
            written = first_that_loads(
                options.engine,
                source,
                options.engine_options or {},
                lambda engine: _export_with(engine, source, options, device, job, writer, file),
            )
        size = file.stat().st_size + parts_of(file).stat().st_size
        job.check()
    parts = parts_of(Path(os.path.realpath(path) if Path(path).is_symlink() else path))
    return replace(written, path=Path(path), parts=parts, size=size)


def _export_with(
    engine: Engine,
    source: ModelSource,
    options: Options,
    device: Device,
    job: Job,
    writer: PartsWriter,
    file: Path,
) -> Compilation:
    settings = engine.settings(device, own_options(options.engine_options or {}))
    if not engine.exports(settings):
        where = settings.get("hardware", device)
        raise UnsupportedError(
            f"{engine.name} has no compiled form to save for {where}; openvino has, and so have "
            "the QNN, OpenVINO and VitisAI providers of onnxruntime"
        )
    with ExitStack() as clean_up:
        clean_up.callback((folder := PrivateFolder(file.parent)).remove)
        settings |= {"compiled_in": str(folder.path), "export": "1"}
        if device.kind != "cpu":
            settings["fixed_shapes"] = "1"
        placed = Placement(engine, source, options, device, settings, 1, job.abandoned, job.step)
        job.step("Loading the model")
        replicas = placed.replicate(clean_up)
        probe = Probe.of(replicas, placed.compares)
        forms = [form for form in folder.path.iterdir() if form.name.isdigit()]
        if not forms:
            raise ModelError(
                f"nothing was compiled: {source.label} is compiled already, or needs requests "
                f"that cannot be made up; {ASK_FOR_EXAMPLES}"
            )
        job.step("Writing")
        forms.sort(key=lambda form: form.stat().st_mtime_ns)  # A lone request's comes first.
        writer.finish(forms, Compiled.of(placed, replicas.verdict, probe).record())
    sizes, lengths = replicas.decision.policy.sizes, replicas.decision.compiled_lengths
    return Compilation(file, parts_of(file), 0, engine.name, tuple(sizes), tuple(lengths))
