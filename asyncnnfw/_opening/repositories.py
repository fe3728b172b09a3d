"""Finds the model file of a Hugging Face repository, and exports one if it has none."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from asyncnnfw._errors import ModelError
from asyncnnfw._models.cache import kept
from asyncnnfw._models.hub import Repository
from asyncnnfw._runtime.child import require_packages, run_in_child
from asyncnnfw._runtime.jobs import Job

T = TypeVar("T")

_USUAL = ("onnx/model.onnx", "model.onnx", "model.tflite")
_WEIGHTS, _SHARDS = "model.safetensors", "model.safetensors.index.json"
_EXPORTERS = ("torch", "transformers", "onnxscript")


def resolved(model: T, job: Job) -> T | Path:
    """Turns an `hf://` name or a Hugging Face folder into a file, and leaves any other model."""
    repository = Repository.of(model)
    return model_file(repository, job) if repository else model


def model_file(repository: Repository, job: Job, headless: bool = False) -> Path:
    """With `headless`, an export leaves out any head, and so gives `last_hidden_state`."""
    job.step(f"Fetching {repository.label}")
    names = repository.names
    own = [name for name in names if name.endswith((".onnx", ".tflite"))]
    exports = can_be_exported(repository)
    # A file of another name, beside the weights, may be a quantized or an older form of them.
    usual = [name for name in _USUAL if name in own] or own * (len(own) == 1 and not exports)
    chosen = repository.chosen or next(iter(usual), None)
    if chosen and (path := fetch_model(repository, chosen, job)):
        return path
    if exports and not chosen:
        return _exported(repository, job, headless)
    lacking = (
        f"no file {chosen!r}" if chosen else "no usual ONNX or TFLite file, and no safetensors"
    )
    advice = f"name one of {own[:20]}" if own else "load the module yourself, and open that"
    raise ModelError(f"{repository.label} has {lacking}; {advice}")


def fetch_model(repository: Repository, chosen: str, job: Job) -> Path | None:
    """Fetches a model's file, and its weight files."""
    for name in repository.names:
        is_weights = chosen.endswith(".xml") and name == f"{chosen[:-4]}.bin"
        if is_weights or name.startswith((f"{chosen}_data", f"{chosen}.")):
            job.check()
            repository.file(name)
    return repository.file(chosen)


def can_be_exported(repository: Repository) -> bool:
    names = repository.names
    return "config.json" in names and not {_WEIGHTS, _SHARDS}.isdisjoint(names)


def fetch_for_export(repository: Repository, settings: Sequence[str], job: Job) -> list[Path]:
    """Fetches config.json, which comes first, those of `settings` that exist, and the weights."""
    names = ["config.json", *settings, _WEIGHTS, _SHARDS]
    if _WEIGHTS not in repository.names:
        names += [name for name in repository.names if name.endswith(".safetensors")]
    files: list[Path] = []
    for name in names:
        job.check()
        files += filter(None, [repository.file(name)])
    return files


def _exported(repository: Repository, job: Job, headless: bool) -> Path:
    files = fetch_for_export(repository, ["preprocessor_config.json"], job)
    try:
        saved = (json.loads(files[0].read_bytes()).get("architectures") or ["AutoModel"])[0]
    except (ValueError, AttributeError, LookupError, TypeError) as error:
        raise ModelError(f"the config.json of {repository.label} is not valid: {error}") from None
    # sentence-transformers often keeps the name of a head whose weights it has dropped.
    embeds = "modules.json" in repository.names and "ForSequenceClassification" not in str(saved)
    kind = (
        "AutoModel" if (headless or embeds) and not str(saved).endswith("EncoderModel") else saved
    )
    make = functools.partial(_export, repository.label, files[0].parent, str(kind), job)
    return kept(files, f"export {kind}", make, job, _EXPORTERS)


def _export(label: str, folder: Path, kind: str, job: Job, path: Path) -> None:
    require_packages(_EXPORTERS, f"{label} has no ONNX file, and exporting it", "torch")
    run_exporter(label, f"{__package__}.exporter:export", (folder, kind, path), job)


def run_exporter(label: str, function: str, task: object, job: Job) -> None:
    """Uses a process of its own, so that a service is not left holding PyTorch."""
    job.step(f"Exporting {label}, which is done only once")
    try:
        run_in_child("exporter", function, task, job)
    except ModelError as error:
        raise ModelError(f"cannot export {label}: {error}") from None
