"""Opens a model on a device as a session would, and saves what the engine compiles there."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from asyncnnfw._compiling.compilation import Compilation
from asyncnnfw._compiling.export import model_file
from asyncnnfw._compiling.files import atomic_write, refuse_weight_file
from asyncnnfw._engines.base import Engine
from asyncnnfw._engines.selection import first_that_loads
from asyncnnfw._errors import ModelError, UnsupportedError
from asyncnnfw._models.folders import PrivateFolder
from asyncnnfw._models.parts import PartsWriter, parts_of
from asyncnnfw._models.source import ModelLike, mapped, read_model
from asyncnnfw._opening.compiled import Compiled
from asyncnnfw._opening.devices import place
from asyncnnfw._opening.open import Opening, make_plan, rewrite
from asyncnnfw._options import CPU, Device, Options
from asyncnnfw._runtime.jobs import Job
from asyncnnfw._trials.samples import ASK_FOR_EXAMPLES


def write_compiled(
    model: ModelLike, path: str | os.PathLike[str], options: Options, job: Job
) -> Compilation:
    options.check()
    Device.parse(options.device)  # A list of devices will not do.
    with atomic_write(path) as file, ExitStack() as clean_up:
        job.step("Reading the model")
        source = clean_up.enter_context(
            read_model(model_file(model, options.examples, job, clean_up))
        )
        if source.folder:
            clean_up.callback(source.folder.remove)
        refuse_weight_file(source, path)
        if source.parts:
            options = Compiled.read(source.parts).filled_in(options)
        with PartsWriter(file) as writer:
            files = source.folder.path if source.folder else None
            writer.add_model(mapped(source.blob), mapped(source.weights), files)
            opening = rewrite(Opening(source, replace(options, workers=1), job, clean_up))
            written = first_that_loads(
                options.engine,
                opening.source,
                options.engine_options or {},
                lambda engine: _export_with(engine, opening, writer, file),
            )
        size = file.stat().st_size + parts_of(file).stat().st_size
        job.check()
    parts = parts_of(Path(os.path.realpath(path) if Path(path).is_symlink() else path))
    return replace(written, path=Path(path), parts=parts, size=size)


def _export_with(engine: Engine, opening: Opening, writer: PartsWriter, file: Path) -> Compilation:
    (placement,) = place(engine, opening.options)
    if not engine.exports(placement.settings):
        where = placement.settings.get("hardware", placement.device)
        raise UnsupportedError(
            f"{engine.name} has no compiled form to save for {where}; openvino has, and so have "
            "the QNN, OpenVINO and VitisAI providers of onnxruntime"
        )
    with ExitStack() as clean_up:
        clean_up.callback((folder := PrivateFolder(file.parent)).remove)
        settings = {**placement.settings, "compiled_in": str(folder.path), "export": "1"}
        if placement.device != CPU:
            settings["fixed_shapes"] = "1"
        placement = replace(placement, settings=settings)
        compiled = Compiled.of(*make_plan(replace(opening, clean_up=clean_up), [placement], engine))
        forms = [form for form in folder.path.iterdir() if form.name.isdigit()]
        if not forms:
            raise ModelError(
                f"nothing was compiled: {opening.source.label} is compiled already, or needs "
                f"requests that cannot be made up; {ASK_FOR_EXAMPLES}"
            )
        opening.job.step("Writing")
        forms.sort(key=lambda form: form.stat().st_mtime_ns)  # A lone request's comes first.
        writer.finish(forms, compiled.record())
    sizes, lengths = compiled.plan.policy.sizes, compiled.plan.compiled_lengths
    return Compilation(file, parts_of(file), 0, engine.name, tuple(sizes), tuple(lengths))
