"""Reads a model's settings by the rules of sentence-transformers, in its old and new layouts."""

import functools
import json
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from asyncnnfw._errors import Error, ModelError
from asyncnnfw._models.hub import Repository
from asyncnnfw._models.source import read_file
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._text.added import tokenizer_settings
from asyncnnfw._text.template import Template
from asyncnnfw._text.tokenizer import Tokenizer

Config = dict[str, Any]

_FAMILIES = "bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"
_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}
_GENERIC_TOKENIZERS = "PreTrainedTokenizerFast", "TokenizersBackend"  # They give no token types.
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_NO_LIMIT = 1 << 31  # A tokenizer that has no limit gives 1e30.
_AFTER_THE_TRANSFORMER = "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout"


@dataclass(frozen=True)
class Module:
    """One of the steps after the transformer."""

    kind: str
    config: Config
    weights: Mapping[str, Array]


class ModelFiles:
    """All of it blocks, and belongs inside `understanding`."""

    def __init__(self, repository: Repository, reranks: bool) -> None:
        self._repository, self.label, self.reranks = repository, repository.label, reranks
        self.read: list[Path] = []
        listed = self._json("modules.json")
        self.settings: Config = self._json("config_sentence_transformers.json") if listed else {}
        kind = self.settings.get("model_type", "SentenceTransformer")
        if listed and kind != ("CrossEncoder" if reranks else "SentenceTransformer"):
            openers = {"CrossEncoder": "open_reranker", "SentenceTransformer": "open_embedder"}
            advice = f"use {openers[kind]}" if kind in openers else "that is not supported"
            raise ModelError(f"{self.label} is a {kind} model; {advice}")
        for place, entry in enumerate(listed):
            self._check_known(entry["type"], _AFTER_THE_TRANSFORMER if place else ("Transformer",))
        self._folder = posixpath.normpath(listed[0]["path"] if listed else "")
        self.config: Config = self._json(self._folder, "config.json")
        names = (f"sentence_{family}_config.json" for family in _FAMILIES if listed)
        self._transformer: Config = next(
            filter(None, (self._json(self._folder, name) for name in names)), {}
        )
        self._check_transformer()
        self.modules = [self._module(entry) for entry in listed[1:]] if listed else self._default()

    def transformer_repository(self) -> Repository:
        """The oldest layout keeps the transformer's files in a folder of their own."""
        return self._repository.inside("" if self._repository.chosen else self._folder)

    def prompts(self) -> dict[str | None, str]:
        """The key None has the default prompt."""
        named = {"query": None, "document": None} | self.settings.get("prompts", {})
        prompts = {name: "" + (text or "") for name, text in named.items()}
        default = self.settings.get("default_prompt_name")
        if default is not None and default not in prompts:
            raise ModelError(f"{self.label} lacks its own default prompt, {default!r}")
        return {None: prompts.get(default, ""), **prompts}

    def activation(self) -> str:
        """Names the class that a reranker applies last."""
        return str(
            self.settings.get("activation_fn")
            or self.config.get("sentence_transformers", {}).get("activation_fn")
            or self.config.get("sbert_ce_default_activation_function")
            or "torch.nn.Sigmoid"
        )

    def template(self) -> Template:
        if (data := self._bytes(self._folder, "tokenizer.json")) is None:
            raise ModelError(
                f"{self.label} has no tokenizer.json; write one with transformers' "
                "AutoTokenizer.from_pretrained(model).save_pretrained(folder)"
            )
        text, own = data.decode(), self._transformer
        given = own.get("tokenizer_args") or own.get("processor_kwargs") or {}
        stored = tokenizer_settings(functools.partial(self._json, self._folder)) | given
        is_generic = stored.get("tokenizer_class") in _GENERIC_TOKENIZERS
        text = _normalizing(text, {} if is_generic else stored, own.get("do_lower_case"))
        names = stored.get("model_input_names") or ["token_type_ids"] * (not is_generic)
        positions = self.config.get("max_position_embeddings") or self.config.get("n_positions")
        limits = stored.get("model_max_length"), positions, _NO_LIMIT
        max_length = (
            own.get("processing_kwargs", {}).get("text", {}).get("max_length")
            or given.get("model_max_length")
            or own.get("max_seq_length")
            or min(limit for limit in limits if limit and limit > 0)
        )
        return Template(
            Tokenizer(text, f"the tokenizer.json of {self.label}", stored),
            2 if self.reranks else 1,
            int(max_length),
            stored.get("truncation_side") == "left",
            "token_type_ids" in names,
            self.label,
        )

    def _check_known(self, name: str, known: tuple[str, ...]) -> None:
        if not name.startswith("sentence_transformers.") or name.rpartition(".")[2] not in known:
            raise ModelError(
                f"{self.label} has the module {name!r}, which is not supported there; a model is "
                f"a Transformer and then any of {', '.join(_AFTER_THE_TRANSFORMER)}"
            )

    def _check_transformer(self) -> None:
        """Refuses the settings that would change the results, and that we do not follow."""
        own = self._transformer
        task = own.get("transformer_task", "feature-extraction")
        processing = own.get("processing_kwargs", {})
        text = processing.get("common", {}) | processing.get("text", {})
        for name, found in {
            "transformer_task": task not in ("feature-extraction", "sequence-classification"),
            "modality_config": "message" in own.get("modality_config", {}),
            "module_output_name": own.get("module_output_name") == "sentence_embedding",
            "processing_kwargs": text.keys() - {"max_length", "padding", "pad_to_multiple_of"},
            "query_expansion": own.get("query_expansion"),
            "config_kwargs": own.get("config_kwargs"),
            "config_args": own.get("config_args"),
        }.items():
            if found:
                raise ModelError(f"{self.label} sets {name}={own[name]!r}, which is not supported")

    def _default(self) -> list[Module]:
        """Gives the modules of a plain transformers folder."""
        architecture = (self.config.get("architectures") or [""])[0]
        causal = architecture.endswith("ForCausalLM") and self.config.get("is_causal", True)
        pooling = Module("Pooling", {"pooling_mode": "lasttoken" if causal else "mean"}, {})
        return [] if self.reranks else [pooling]

    def _module(self, entry: Config) -> Module:
        kind, folder = entry["type"].rpartition(".")[2], entry["path"]
        config = self._json(folder, "config.json")
        if not config and kind in ("Pooling", "Dense"):
            raise ModelError(f"{self.label} has no {folder}/config.json for its {kind} module")
        return Module(kind, config, self._weights(folder) if kind in ("Dense", "LayerNorm") else {})

    def _weights(self, folder: str) -> dict[str, Array]:
        if (data := self._bytes(folder, "model.safetensors")) is None:
            raise ModelError(
                f"{self.label} has no {folder}/model.safetensors, and pickled weights are never "
                "read; save the model again with sentence-transformers"
            )
        start = 8 + int.from_bytes(data[:8], "little")
        with understanding(f"{folder}/model.safetensors in {self.label}"):
            header = json.loads(data[8:start])
            header.pop("__metadata__", None)
            body = memoryview(data)[start:]
            return {
                name: np.frombuffer(body[slice(*each["data_offsets"])], _FLOATS[each["dtype"]])
                .reshape(each["shape"])
                .astype(np.float32)
                for name, each in header.items()
            }

    def _json(self, *name: str) -> Any:
        """Returns an empty dict for a file that is absent."""
        data = self._bytes(*name)
        with understanding(f"{_joined(*name)} in {self.label}"):
            return {} if data is None else json.loads(data)

    def _bytes(self, *parts: str) -> bytes | None:
        name = _joined(*parts)
        if (path := self._repository.file(name)) is None:
            return None
        self.read.append(path)
        return read_file(path, f"{name} in {self.label}")


def _joined(*parts: str) -> str:
    return posixpath.normpath(posixpath.join(*parts))


@contextmanager
def understanding(what: str) -> Iterator[None]:
    """Reports a file whose contents do not have the expected form."""
    try:
        yield
    except Error:
        raise
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(f"cannot read {what}: {type(error).__name__}: {error}") from error


def _normalizing(text: str, stored: Config, lowers: object) -> str:
    """Applies the settings that overrule a tokenizer.json. Parsing a large one takes long."""
    changes = {own: stored[key] for key, own in _BERT_SETTINGS.items() if key in stored}
    if not (lowers or (changes and '"BertNormalizer"' in text)):
        return text
    file = json.loads(text)
    if (file.get("normalizer") or {}).get("type") == "BertNormalizer":
        if not lowers and changes.items() <= file["normalizer"].items():
            return text
        file["normalizer"] |= changes
    if lowers:
        steps = [{"type": "Lowercase"}, *filter(None, [file.get("normalizer")])]
        file["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return json.dumps(file)
