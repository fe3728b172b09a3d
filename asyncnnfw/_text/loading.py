"""Opens a text model: reads its files, appends its head, and opens that like any other model."""

import os
from dataclasses import dataclass
from pathlib import Path

from asyncnnfw._errors import InputError, ModelError
from asyncnnfw._models.cache import kept
from asyncnnfw._models.hub import Repository
from asyncnnfw._models.source import read_model
from asyncnnfw._opening.open import open_model
from asyncnnfw._opening.repositories import model_file
from asyncnnfw._options import Options
from asyncnnfw._runtime.jobs import Job
from asyncnnfw._runtime.served import ServedModel
from asyncnnfw._text.files import ModelFiles, understanding
from asyncnnfw._text.head import Head
from asyncnnfw._text.template import Template


@dataclass(frozen=True)
class Loaded:
    served: ServedModel
    template: Template
    prompts: dict[str | None, tuple[str, int]]
    """Each prompt's text and its length in tokens. The key None has the default."""
    size: int
    normalizes: bool
    files: tuple[Path, ...]


def load(model: object, reranks: bool, precision: str, options: Options, job: Job) -> Loaded:
    options.check()
    if (repository := Repository.of(model)) is None:
        if isinstance(model, str | os.PathLike) and not os.path.lexists(model):
            raise ModelError(f"cannot read {os.fsdecode(model)!r}: No such file or directory")
        raise InputError(
            "model must be a name such as 'hf://owner/name', or a Hugging Face folder with a "
            f"config.json and a tokenizer.json, got {model!r:.200}"
        )
    job.step("Reading the tokenizer")
    settings = f"the settings of {repository.label}"
    with understanding(settings):
        files = ModelFiles(repository, reranks)
        template = files.template()
        prompts = {k: (text, template.prompt_length(text)) for k, text in files.prompts().items()}
    path = model_file(files.transformer_repository(), job, headless=bool(files.modules))
    files.read.append(path)
    if precision == "int8":
        path = _quantized(path, job)
    job.step("Reading the model")
    with read_model(path) as source, understanding(settings):
        head = Head(source, files)
        whole = head.appended()
    served = open_model(whole, options, job)  # type: ignore[arg-type]
    return Loaded(served, template, prompts, head.size, head.normalizes, tuple(files.read))


def _quantized(model: Path, job: Job) -> Path:
    def make(path: Path) -> None:
        # A start that finds the file in the cache needs none of the quantizer's packages.
        from asyncnnfw._compiling.quantizing.quantize import write_quantized

        write_quantized(model, path, None, job)

    with read_model(model) as source:
        files = [model, *source.companions]
    return kept(files, "int8", make, job)
