"""Makes the ONNX file that a generator runs, and keeps it in the cache. All of it blocks."""

from dataclasses import replace
from pathlib import Path

from asyncnnfw._compiling.quantizing.onnx_rows import by_rows
from asyncnnfw._compiling.quantizing.onnx_weights import store_in
from asyncnnfw._errors import ModelError, UnsupportedError
from asyncnnfw._generation.builder import Build
from asyncnnfw._generation.folder import ModelFolder, read_json, table
from asyncnnfw._generation.graph import quantized_bits
from asyncnnfw._generation.options import Precision
from asyncnnfw._generation.rewrite import Rewrite
from asyncnnfw._models.blob import weight_files
from asyncnnfw._models.cache import kept
from asyncnnfw._models.source import ModelSource, mapped, private_copy, read_file, read_model
from asyncnnfw._opening.repositories import run_exporter
from asyncnnfw._options import Device
from asyncnnfw._runtime.child import require_packages
from asyncnnfw._runtime.jobs import Job

_BUILDERS = ("onnxruntime_genai", "onnx", "onnx_ir", "torch", "transformers")


def exported(folder: ModelFolder, precision: Precision, provider: str, job: Job) -> ModelFolder:
    """Gives the folder an ONNX file if it has none. `provider` is "" on the CPU."""
    if folder.model_file:
        return folder
    # CUDA's GroupQueryAttention takes only 16-bit floats. Our own int8 runs only on the CPU.
    target, floats = ("cuda", "fp16") if provider == "CUDA" else ("cpu", "fp32")
    form = "int8" if precision == "int8" and provider else floats

    def make(path: Path) -> None:
        require_packages(_BUILDERS, f"{folder.label} has no ONNX file, and exporting it", "export")
        task = Build(folder.path, folder.originals, form, target, path)
        run_exporter(folder.label, f"{Build.__module__}:build", task, job)

    model = kept(folder.originals, f"decoder {form} {target}", make, job, _BUILDERS)
    return replace(
        folder,
        model_file=model,
        tokenizer_file=model.with_name("tokenizer.json"),  # As transformers loaded it.
        genai=table(read_json(model.with_name("genai_config.json")), "model"),
    )


def in_int8(model: Path, rewrite: Rewrite, device: Device, label: str, job: Job) -> Path | None:
    """Returns the rewritten model in int8, or None if it is in int8 as it stands."""

    def make(path: Path) -> None:
        with read_model(model) as source, rewrite.applied(source) as rewritten:
            _write_int8(replace(rewritten, label=label), path, job)

    # Unlike `read_model`, this copies no weight files, which a second start never needs.
    with ModelSource("onnx", private_copy([read_file(model, label)], "onnx"), label) as source:
        bits = quantized_bits(source)
        weights = [model.parent / name for name in weight_files(source.blob, "onnx")]
    if bits == 8:
        return None
    if bits:
        raise ModelError(
            f"precision is 'int8', and {label} is quantized to {bits} bits already; "
            "leave precision out, or give the float model"
        )
    if device.kind != "cpu":
        raise UnsupportedError(
            f"on a GPU, precision='int8' needs safetensors weights to export, and {label} is an "
            "ONNX model; leave precision out, or use device='cpu'"
        )
    return kept([model, *filter(Path.is_file, weights)], f"decoder in int8 {rewrite!r}", make, job)


def _write_int8(source: ModelSource, path: Path, job: Job) -> None:
    with path.with_name(f"{path.name}.data").open("wb") as weights:
        file, store = mapped(source.blob), store_in(weights)
        parts = by_rows(file, Path(source.path), job, rotate=True, store=store)
    if not parts:
        raise ModelError(
            f"precision is 'int8', and {source.label} has no product with a constant float matrix "
            "outside its branches; leave precision out, or give its safetensors weights"
        )
    with path.open("wb") as target:
        target.writelines(parts)
