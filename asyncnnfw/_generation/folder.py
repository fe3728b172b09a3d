"""Reads a language model's folder: the model file, its settings and its tokenizer's."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from asyncnnfw._errors import InputError, ModelError
from asyncnnfw._generation.options import is_integer
from asyncnnfw._models.source import read_file

_EXPECTED = """a generator needs a folder with tokenizer.json and a decoder-only language model, \
exported to ONNX with its cache by one of:
    python -m onnxruntime_genai.models.builder -m MODEL -o FOLDER -p fp32 -e cpu
    optimum-cli export onnx -m MODEL --task text-generation-with-past FOLDER"""

_USUAL_FILES = ("model.onnx", "decoder_model_merged.onnx")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")
_NO_LIMIT = 1 << 30  # A tokenizer that has no limit gives a huge number.


def refusal(label: str, problem: str) -> ModelError:
    return ModelError(f"{label} {problem}; {_EXPECTED}")


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    model_file: Path
    genai: Mapping[str, Any]
    """The "model" table of the builder's genai_config.json."""
    config: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    tokenizer_config: Mapping[str, Any]

    @classmethod
    def read(cls, given: object) -> Self:
        if not isinstance(given, str | os.PathLike):
            raise InputError(f"folder must be a path, got {type(given).__name__}")
        path, label = Path(os.fsdecode(given)).absolute(), repr(os.fsdecode(given))
        chosen = None
        if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where it may not look)
            if not os.path.lexists(path):
                raise refusal(label, "does not exist")
            if path.suffix.lower() != ".onnx":
                raise refusal(label, "is neither a folder nor an ONNX file")
            chosen, path = path, path.parent
            if path.name == "onnx" and not (path / "tokenizer.json").exists():
                path = path.parent
        genai = table(read_json(path / "genai_config.json"), "model")
        config = read_json(path / "config.json")
        files = sorted([*path.glob("*.onnx"), *path.glob("onnx/*.onnx")])
        has_encoder = any(file.name.startswith("encoder_model") for file in files)
        if has_encoder or config.get("is_encoder_decoder") or "encoder" in genai:
            raise refusal(label, "holds an encoder-decoder model")
        chosen = chosen or _model_file(path, genai, files, label)
        if not (path / "tokenizer.json").exists():
            raise refusal(label, "has no tokenizer.json")
        return cls(
            path,
            chosen,
            genai,
            table(config, "text_config") | config,
            read_json(path / "generation_config.json"),
            read_json(path / "special_tokens_map.json") | read_json(path / "tokenizer_config.json"),
        )

    def text(self, name: str) -> str:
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


def _model_file(folder: Path, genai: Mapping[str, Any], files: list[Path], label: str) -> Path:
    if isinstance(named := table(genai, "decoder").get("filename"), str):
        return folder / named
    usual = [file for name in _USUAL_FILES for file in files if file.name == name]
    if usual or len(files) == 1:
        return (usual or files)[0]
    if files:
        names = ", ".join(str(file.relative_to(folder)) for file in files)
        raise ModelError(f"{label} holds several models ({names}); give the path of one")
    raise refusal(label, "holds no ONNX file")
