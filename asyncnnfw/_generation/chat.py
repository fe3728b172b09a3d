"""Turns a chat into token ids, so that only the template can write a marker.

A marker is a token that gives a chat its structure, such as <|im_end|>. A template may cut, join or
change the messages, so searching them for markers would not do. Instead it renders a second copy,
in which the characters that markers begin and end with are masked. The markers there are its own.
"""

import functools
import itertools
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from asyncnnfw._generation.template import ChatTemplate, Messages
from asyncnnfw._text.tokenizer import Tokenizer

# Masks are rare ideographs that the chat does not hold. Unlike a surrogate, one survives `repr`.
_FIRST_MASK = 0x20000
_BRACKETED = re.compile(r"[^\w\s].*\w.*[^\w\s]")


class ChatEncoder:
    """Any thread may use it."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer
        # Not every model marks these as special. Other added tokens are mere words or spaces.
        written = " ".join([template.source, *template.variables.values()])
        self._markers = {
            token: text
            for token, text in tokenizer.added.items()
            if (token in tokenizer.special and text.strip())
            or (text in written and _BRACKETED.fullmatch(text))
        }
        spellings = sorted(self._markers.values(), key=len, reverse=True)
        self._any_marker = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._edges = {ord(text.strip()[end]) for text in spellings for end in (0, -1)}
        self._aliases = {text: secrets.token_hex(16) for text in spellings}

    def encode(
        self,
        messages: Messages,
        encode: Callable[[Tokenizer, str], list[int]],
        variables: Mapping[str, Any],
    ) -> list[int]:
        """The texts in `variables`, such as the tools, stay text as those of the messages do."""
        given: list[Any] = [self._template.adapt(messages), variables]
        text = self._template.render(*given)
        ids = encode(self._tokenizer, text)
        own = found = self._markers_in(ids)
        used = set(text)
        unused = (code for code in itertools.count(_FIRST_MASK) if chr(code) not in used)
        masks = dict(zip(self._edges, unused, strict=False))
        # Templates read words, such as the roles. So a letter is masked only in a whole marker.
        symbols = {code: mask for code, mask in masks.items() if not chr(code).isalnum()}
        if (masked := self._masked(given, masks, symbols)) != given:
            text = self._template.render(*masked)
            blanked = text.translate(dict.fromkeys(masks.values(), "."))
            own = self._markers_in(self._tokenizer.encode(blanked, False))
        # A tokenizer may also normalize other text into a marker.
        if found == own and len(found) <= len(self._any_marker.findall(text)):
            return ids
        text = self._any_marker.sub(lambda marker: self._aliases[marker[0]], text)
        return encode(self._by_aliases, text.translate({m: c for c, m in masks.items()}))

    def _markers_in(self, ids: Sequence[int]) -> list[int]:
        return [token for token in ids if token in self._markers]

    @functools.cached_property
    def _by_aliases(self) -> Tokenizer:
        """This tokenizer knows the markers only by unguessable spellings. Few chats need it."""
        return self._tokenizer.respelled(self._aliases)

    def _masked(self, given: Any, masks: Mapping[int, int], symbols: Mapping[int, int]) -> Any:
        def mask(value: Any) -> Any:
            if isinstance(value, str):
                value = value.translate(symbols)
                return self._any_marker.sub(lambda marker: marker[0].translate(masks), value)
            if isinstance(value, Mapping):
                return {mask(key): mask(each) for key, each in value.items()}
            return list(map(mask, value)) if isinstance(value, list | tuple) else value

        return mask(given)
