"""The tokens that transformers adds to a tokenizer.json, from the files that lie beside it."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_LISTED = "added_tokens_decoder"
_OTHERS = "extra_special_tokens", "additional_special_tokens"
_USUAL = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
_ADDED = re.compile(r'"added_tokens"\s*:\s*(?=\[)')

Token = dict[str, Any]


def tokenizer_settings(read: Callable[[str], Mapping[str, Any]]) -> dict[str, Any]:
    """Gives tokenizer_config.json, with what older models keep in two more files.

    `read` gives a JSON file's contents by its name, and nothing if it is absent.
    """
    config, named = read("tokenizer_config.json"), read("special_tokens_map.json")
    if _LISTED in config:
        return {**named, **config}
    settings = {**config, **named}
    special = {token["content"] for token in _named(settings)}
    settings[_LISTED] = {
        str(number): {"content": text, "special": text in special, "yields": True}
        for text, number in read("added_tokens.json").items()
    }
    return settings


def unlisted_tokens(settings: Mapping[str, Any], id_of: Callable[[str], int | None]) -> set[str]:
    named = {token["content"] for token in _named(settings)} - {""}
    listed = {token["content"] for token in _listed(settings)}
    return {spelling for spelling in named - listed if id_of(spelling) is None}


def with_listed_tokens(
    text: str, settings: Mapping[str, Any], id_of: Callable[[str], int | None], size: int
) -> str:
    """Adds the settings' tokens to a tokenizer.json, which has `size` tokens that `id_of` finds.

    Only its list of added tokens is parsed, since a whole large file would hold the GIL for long.
    """
    own: list[Token] = []
    before, after = '{"added_tokens": ', ", " + text.partition("{")[2]
    if found := _ADDED.search(text):
        own, end = json.JSONDecoder().raw_decode(text, found.end())
        before, after = text[: found.end()], text[end:]
    tokens = {token["content"]: token for token in own}
    for token in *_listed(settings), *_named(settings):
        spelling = token["content"]
        if not spelling or (token.get("yields") and spelling in tokens):
            continue
        # Like transformers, this gives a new token the next id, whichever one it is listed with.
        if (number := tokens.get(spelling, {}).get("id", id_of(spelling))) is None:
            number, size = size, size + 1
        usual = {"normalized": not token.get("special")}
        flags = {flag: bool(token.get(flag, usual.get(flag))) for flag in _FLAGS}
        tokens[spelling] = {"id": number, "content": spelling, **flags}
    for spelling in (token["content"] for token in _named(settings, others=False)):
        if spelling in tokens:
            tokens[spelling] = tokens[spelling] | {"special": True}
    if list(tokens.values()) == own:
        return text
    return before + json.dumps(sorted(tokens.values(), key=lambda token: token["id"])) + after


def _listed(settings: Mapping[str, Any]) -> list[Token]:
    listed = settings.get(_LISTED) or {}
    return [listed[number] for number in sorted(listed, key=int)]


def _named(settings: Mapping[str, Any], others: bool = True) -> Iterator[Token]:
    """Gives the special tokens. Each yields to a token of its spelling that is there already."""
    own = [key for key in settings if key.endswith("_token") and key not in _USUAL]
    values = [settings.get(key) for key in (*_USUAL, *own)]
    rest = next(filter(None, map(settings.get, _OTHERS)), None)
    if isinstance(rest, dict):
        values += rest.values()
    elif isinstance(rest, list) and others:
        values += rest
    for value in values:
        token = value if isinstance(value, dict) else {"content": value}
        if isinstance(token.get("content"), str):
            yield token | {"special": True, "yields": True}
