"""Wraps a tokenizer.json, for versions of `tokenizers` both before and after 1.0."""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from asyncnnfw._errors import ModelError, needs_extra
from asyncnnfw._text.added import unlisted_tokens, with_listed_tokens

with needs_extra("text"):
    import tokenizers

# GPT-2's vocabulary and its heirs spell each byte as a visible character.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_LEVEL = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + i): byte for i, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


class Tokenizer:
    """It neither pads nor truncates, whatever its file says. Any thread may use it."""

    def __init__(self, text: str, label: str, settings: Mapping[str, Any] | None = None) -> None:
        """`settings` are those of `tokenizer_settings`, which may list more tokens."""
        self._label = label
        self._load(text)
        try:
            self.unlisted = unlisted_tokens(settings or {}, self.id_of)
            """The special tokens that the settings name, and that no file gives an id."""
            complete = with_listed_tokens(text, settings or {}, self.id_of, self.size)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"cannot read the tokens listed beside {label}: {error!r}") from None
        if complete != text:
            self._load(complete)

    def _load(self, text: str) -> None:
        self.source = text
        """The text of a tokenizer.json that has all of its tokens."""
        self._encode: Callable[..., Any]  # Only the functions for batches release the GIL.
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(text)
            if hasattr(loaded, "compile"):  # From version 1.0.
                loaded = loaded.compile()
                self._encode = functools.partial(loaded.encode_batch, padding=None, truncation=None)
                added = loaded.added_tokens
            else:
                loaded.no_truncation()
                loaded.no_padding()
                self._encode, added = loaded.encode_batch_fast, loaded.get_added_tokens_decoder()
        except Exception as error:  # The library has no class of its own.
            raise ModelError(f"cannot read {self._label}: {error}") from None
        self._loaded = loaded
        self.size: int = loaded.get_vocab_size()
        self.added: Mapping[int, str] = {token: each.content for token, each in added.items()}
        """The tokens that are looked for in a text before it is cut into words."""
        self.special = {token for token, each in added.items() if each.special}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._encode([text], add_special_tokens=add_special_tokens)[0].ids)

    def encode_plain(self, texts: list[str]) -> list[list[int]]:
        """Encodes several texts, on several threads, and adds no special tokens."""
        return [each.ids for each in self._encode(texts, add_special_tokens=False)]

    def encode_with_types(self, *texts: str) -> tuple[list[int], list[int]]:
        """Returns the ids and the type ids of one text or a pair, with their special tokens."""
        (encoded,) = self._encode([texts if len(texts) > 1 else texts[0]], add_special_tokens=True)
        return list(encoded.ids), list(encoded.type_ids)

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._loaded.decode(list(ids), skip_special_tokens=True)
        return text

    def id_of(self, spelling: str) -> int | None:
        token: int | None = self._loaded.token_to_id(spelling)
        return token

    def unprinted(self, token: int) -> str | None:
        """Returns the spelling of a token that `decode` leaves out, and None for any other."""
        if token in self.special:
            return self.added[token]
        return "" if self._loaded.id_to_token(token) is None else None

    def bytes_of(self, token: int) -> bytes:
        """Returns the UTF-8 that a token adds to a text, or the spelling of a special one."""
        spelling: str = self._loaded.id_to_token(token) or ""
        if token in self.special:
            return spelling.encode()
        if self._is_byte_level:
            with suppress(KeyError):  # An added token may be spelled as it is.
                return bytes(map(_BYTE_LEVEL.__getitem__, spelling))
        elif _BYTE_TOKEN.fullmatch(spelling) and self.decode([token]) != spelling:
            return bytes.fromhex(spelling[3:5])
        return (spelling if self._is_byte_level else spelling.replace("▁", " ")).encode()

    @functools.cached_property
    def _is_byte_level(self) -> bool:
        return (space := self.id_of("Ġ")) is not None and self.decode([space]) == " "

    def respelled(self, spellings: Mapping[str, str]) -> Self:
        """Returns a copy in which added tokens have new spellings, and the old are plain text."""
        file = json.loads(self.source) | {"post_processor": None}
        model = file["model"]
        for token in file["added_tokens"]:
            if new := spellings.get(token["content"]):
                token.update(content=new, normalized=False, single_word=False)
        if isinstance(vocabulary := model["vocab"], dict):
            model["vocab"] = {spellings.get(word, word): n for word, n in vocabulary.items()}
        else:
            model["vocab"] = [[spellings.get(word, word), score] for word, score in vocabulary]
        if model.get("unk_token") in spellings:
            model["unk_token"] = spellings[model["unk_token"]]
        if "merges" in model:
            pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
            model["merges"] = [
                [a, b] for a, b in pairs if spellings.keys().isdisjoint((a, b, a + b))
            ]
        return type(self)(json.dumps(file), self._label)
