"""A tokenizer has the tokens that transformers would give it, whichever file lists them."""

import json

import pytest
from support.decoders import byte_tokenizer
from support.needs import package

from asyncnnfw import ModelError
from asyncnnfw._generation.folder import read_json
from asyncnnfw._text.added import tokenizer_settings
from asyncnnfw._text.tokenizer import Tokenizer

TEXT = "a <|end|> b <one> c <two> d<three>z"
CONFIG, MAP = "tokenizer_config.json", "special_tokens_map.json"


def listed(tokens, **more):
    return {CONFIG: {"added_tokens_decoder": tokens, **more}}


FILES = {
    "listed": listed({"261": {"content": "<two>"}, "260": {"content": "<one>", "special": True}}),
    "listed with a gap": listed({"300": {"content": "<one>", "lstrip": True}}),
    "listed with other flags": listed(
        {"256": {"content": "<|end|>", "rstrip": True, "special": True}}
    ),
    "listed and named": listed({"260": {"content": "<one>"}}, pad_token="<one>"),
    "named": {CONFIG: {"pad_token": "<two>", "bos_token": "<one>", "image_token": "<three>"}},
    "named, and in the vocabulary": {CONFIG: {"unk_token": "z"}},
    "additional": {CONFIG: {"additional_special_tokens": ["<two>", "<one>"]}},
    "extra": {CONFIG: {"extra_special_tokens": {"tool_token": "<three>"}}},
    "in the older files": {
        CONFIG: {"pad_token": "<three>"},
        MAP: {"pad_token": {"content": "<two>", "lstrip": True}},
        "added_tokens.json": {"<one>": 260},
    },
    "with flags that tokenizer.json overrules": {
        CONFIG: {"bos_token": "<|start|>", "eos_token": "<|end|>", "add_bos_token": True}
    },
}


def load(folder, text):
    return Tokenizer(text, "it", tokenizer_settings(lambda name: read_json(folder / name)))


@pytest.mark.parametrize("files", FILES.values(), ids=FILES)
def test_ids_and_text_are_those_of_transformers(tmp_path, files):
    (tmp_path / "tokenizer.json").write_text(byte_tokenizer())
    for name, contents in files.items():
        (tmp_path / name).write_text(json.dumps(contents))
    theirs = package("transformers").PreTrainedTokenizerFast.from_pretrained(tmp_path)
    ours, ids = load(tmp_path, byte_tokenizer()), theirs(TEXT)["input_ids"]
    for tokenizer in ours, Tokenizer(ours.source, "its source"):
        assert tokenizer.encode(TEXT, True) == ids
        assert tokenizer.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    "tokens", [[1], {"x": {"content": "a"}}, {"1": "a"}, {"1": {"content": 5}}]
)
def test_a_list_of_another_form_is_an_error(tmp_path, tokens):
    (tmp_path / CONFIG).write_text(json.dumps(listed(tokens)[CONFIG]))
    with pytest.raises(ModelError, match="cannot read the tokens listed beside it"):
        load(tmp_path, byte_tokenizer())
