"""Reads a language model's folder or repository: its files, its settings and its tokenizer's."""

import json
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from asyncnnfw._errors import InputError, ModelError
from asyncnnfw._generation.options import is_integer
from asyncnnfw._models.hub import Repository
from asyncnnfw._models.source import read_file
from asyncnnfw._opening.repositories import can_be_exported, fetch_for_export, fetch_model
from asyncnnfw._runtime.jobs import Job
from asyncnnfw._text.added import tokenizer_settings

_EXPECTED = """a generator needs a decoder-only language model and its tokenizer: either \
safetensors weights with a config.json, or an export to ONNX with its cache, by one of:
    python -m onnxruntime_genai.models.builder -m MODEL -o FOLDER -p fp32 -e cpu
    optimum-cli export onnx -m MODEL --task text-generation-with-past FOLDER"""

_MODEL_ENDINGS = (".onnx", ".safetensors")
_USUAL_FILES = ("model.onnx", "decoder_model_merged.onnx")
_TOKENS = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_OLD_TOKENIZERS = ("vocab.json", "merges.txt", "tokenizer.model")  # An export converts these.
_SETTINGS = (
    *("config.json", "genai_config.json", "generation_config.json", *_TOKENS),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"),
)
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")
_NO_LIMIT = 1 << 30  # A tokenizer that has no limit gives a huge number.
_ALL_SLIDING = ("mistral", "phi3")  # Every layer of these has the window, if there is one.


def refusal(label: str, problem: str) -> ModelError:
    return ModelError(f"{label} {problem}; {_EXPECTED}")


@dataclass(frozen=True)
class ModelFolder:
    label: str
    path: Path
    model_file: Path | None
    """None until the model has been exported."""
    tokenizer_file: Path
    originals: Sequence[Path]
    """The files that the export is made from, for a model that has no ONNX file."""
    genai: Mapping[str, Any]
    """The "model" table of the builder's genai_config.json."""
    config: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    tokenizer_config: Mapping[str, Any]

    @classmethod
    def read(cls, given: object, job: Job) -> Self:
        """Fetches the files of an `hf://` name. It exports nothing."""
        repository, chosen = _locate(given)
        label, names = repository.label, repository.names
        if not (settings := list(filter(None, map(repository.file, _SETTINGS)))):
            raise refusal(label, "has no tokenizer.json")
        path = settings[0].parent
        genai = table(read_json(path / "genai_config.json"), "model")
        config = read_json(path / "config.json")
        files = [
            name
            for name in names
            if name.endswith(".onnx") and posixpath.dirname(name) in ("", "onnx")
        ]
        has_encoder = any(posixpath.basename(name).startswith("encoder_model") for name in files)
        if has_encoder or config.get("is_encoder_decoder") or "encoder" in genai:
            raise refusal(label, "holds an encoder-decoder model")
        if not chosen:
            chosen = _model_file(genai, files, can_be_exported(repository), label)
        elif chosen.endswith(".safetensors"):  # It asks for an export, whatever else is there.
            chosen = None
        if {"tokenizer.json", *(() if chosen else _OLD_TOKENIZERS)}.isdisjoint(names):
            raise refusal(label, "has no tokenizer.json")
        model_file, originals = None, []
        if not chosen:
            _check_exportable(config, label)
            originals = fetch_for_export(repository, [*_TOKENS, *_OLD_TOKENIZERS], job)
        elif not (model_file := fetch_model(repository, chosen, job)):
            raise refusal(label, f"has no file {chosen!r}")
        return cls(
            label,
            path,
            model_file,
            path / "tokenizer.json",
            originals,
            genai,
            table(config, "text_config") | config,
            read_json(path / "generation_config.json"),
            tokenizer_settings(lambda name: read_json(path / name)),
        )

    def text(self, name: str | Path) -> str:
        path = self.path / name
        try:
            return read_file(path, repr(str(path))).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ModelError(f"{str(path)!r} is not UTF-8 text: {error}") from None

    def end_tokens(self) -> set[int]:
        found: set[int] = set()
        for settings in self.genai, self.generation_config, self.config:
            value = settings.get("eos_token_id")
            found.update(filter(is_integer, value if isinstance(value, list) else [value]))
        return found

    def special_tokens(self) -> dict[str, str]:
        found = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in self.tokenizer_config.items()
            if name.endswith("_token")
        }
        return {name: value for name, value in found.items() if isinstance(value, str)}

    def context(self) -> int | None:
        values = [self.genai.get("context_length"), *map(self.config.get, _CONTEXT_KEYS)]
        return next(_sizes([*values, self.tokenizer_config.get("model_max_length")]), None)

    def window(self) -> int | None:
        """Returns how many tokens every layer attends to, if that has a limit."""
        is_sliding = self.config.get("model_type") in _ALL_SLIDING
        return next(_sizes([self.config.get("sliding_window")]), None) if is_sliding else None

    def cache_sizes(self) -> tuple[int | None, int | None]:
        """Returns the cache's number of heads and their size, for a graph that leaves them open."""
        decoder, get = table(self.genai, "decoder"), self.config.get
        heads = next(_sizes([get("num_attention_heads"), get("n_head")]), None)
        width = next(_sizes([get("hidden_size"), get("n_embd")]), None)
        counts = [decoder.get("num_key_value_heads"), get("num_key_value_heads"), heads]
        sizes = [decoder.get("head_size"), get("head_dim"), width and heads and width // heads]
        return next(_sizes(counts), None), next(_sizes(sizes), None)


def read_json(path: Path) -> dict[str, Any]:
    if not os.path.lexists(path):
        return {}
    label = repr(str(path))
    try:
        value = json.loads(read_file(path, label))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{label} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{label} must hold a JSON object")
    return value


def table(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := settings.get(key), dict) else {}


def _sizes(values: list[Any]) -> Iterator[int]:
    return (value for value in values if is_integer(value) and 0 < value < _NO_LIMIT)


def _locate(given: object) -> tuple[Repository, str | None]:
    """Finds the model's folder, and the file in it if one is named."""
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"folder must be a path or an hf:// name, got {type(given).__name__}")
    path, label = Path(os.fsdecode(given)).absolute(), repr(os.fsdecode(given))
    if repository := Repository.of(given):
        chosen = (repository.chosen or "").rstrip("/")
        if not chosen.lower().endswith(_MODEL_ENDINGS):
            return repository.inside(chosen), None
        folder = posixpath.dirname(chosen)
        if (
            posixpath.basename(folder) == "onnx"
            and f"{folder}/tokenizer.json" not in repository.names
        ):
            folder = posixpath.dirname(folder)
        return repository.inside(folder), chosen.removeprefix(folder).lstrip("/")
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where it may not look)
        return Repository(path, label), None
    if not os.path.lexists(path):
        raise refusal(label, "does not exist")
    if path.suffix.lower() not in _MODEL_ENDINGS:
        raise refusal(label, "is neither a folder nor an ONNX file")
    home = path.parent
    if home.name == "onnx" and not (home / "tokenizer.json").exists():
        home = home.parent
    return Repository(home, label), str(path.relative_to(home))


def _model_file(
    genai: Mapping[str, Any], files: list[str], can_export: bool, label: str
) -> str | None:
    """Returns None for a model that is to be exported."""
    if isinstance(named := table(genai, "decoder").get("filename"), str):
        return named
    if usual := [file for name in _USUAL_FILES for file in files if Path(file).name == name]:
        return usual[0]
    if can_export:  # A file of another name, beside the weights, may be a quantized form of them.
        return None
    if len(files) > 1:
        raise ModelError(f"{label} holds several models ({', '.join(files)}); give the path of one")
    if not files:
        raise refusal(label, "holds no ONNX file, and no safetensors")
    return files[0]


def _check_exportable(config: Mapping[str, Any], label: str) -> None:
    """Refuses what it can before the weights are downloaded."""
    kinds = config.get("architectures")
    kind = kinds[0] if isinstance(kinds, list) and kinds else None
    if not str(kind).endswith(("ForCausalLM", "ForConditionalGeneration")):
        raise refusal(label, f"has the architecture {kind!r}, which the builder does not export")
    if config.get("quantization_config"):
        raise refusal(label, "has quantized weights, and only float ones are exported for you")
