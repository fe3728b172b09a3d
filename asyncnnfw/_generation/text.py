"""Turns a stream's ids into text that never holds half a character or part of a stop string."""

import os
from collections.abc import Sequence
from typing import Protocol

_BROKEN = "\ufffd"  # What a tokenizer gives for the bytes of an unfinished character.
_CONTEXT = 6  # Tokens of the prompt. They decide, for one, whether the first word has a space.
_LONGEST_WAIT = 256  # Tokens. If none of so many ends a character, the model is not writing text.


class Vocabulary(Protocol):
    def decode(self, ids: Sequence[int]) -> str: ...
    def unprinted(self, token: int) -> str | None: ...


class TextMaker:
    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.stopped = False
        """Whether a stop string has come."""
        self._decode, self._unprinted = vocabulary.decode, vocabulary.unprinted
        self._stops = stops
        # A token's text depends on its neighbours, so new ids are decoded after some old ones.
        self._old = list(prompt[-_CONTEXT:])
        # Some tokenizers spoil a whole run of bytes that begins within a character.
        while (text := self._decode(self._old)).startswith(_BROKEN):
            del self._old[0]
        self._old_text = text
        self._new: list[int] = []
        self._unfinished = ""  # The text of `_new`, while that ends within a character.
        self._held = ""  # It may be the start of a stop string.

    @property
    def is_holding(self) -> bool:
        """Whether `finish` could give any text."""
        return bool(self._held or self._unfinished)

    def add(self, token: int) -> str:
        """The text that has become certain."""
        if (spelling := self._unprinted(token)) is not None:
            self.stopped = spelling in self._stops
            return self.finish() if self.stopped else ""
        self._new.append(token)
        text = self._decode(self._old + self._new)
        fresh = text[len(os.path.commonprefix([self._old_text, text])) :]  # noqa: RUF071
        if (not fresh or fresh.endswith(_BROKEN)) and len(self._new) < _LONGEST_WAIT:
            self._unfinished = fresh.rstrip(_BROKEN)
            # A stop string ends the stream at once, whatever follows it.
            return self._release(self._unfinished) if self._has_stop(self._unfinished) else ""
        self._old, self._new, self._unfinished = self._new, [], ""
        self._old_text = self._decode(self._old)
        return self._release(fresh)

    def finish(self) -> str:
        """What was held back. The bytes of an unfinished character are dropped."""
        text, self._held, self._unfinished = self._held + self._unfinished, "", ""
        return text

    def _has_stop(self, fresh: str) -> bool:
        text = self._held + fresh
        return any(stop in text for stop in self._stops)

    def _release(self, fresh: str) -> str:
        text = self._held + fresh
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped = True
            self._held = self._unfinished = ""
            return text[: min(starts)]
        certain = 0
        while certain < len(text) and not self._begins_stop(text[certain:]):
            certain += 1
        self._held = text[certain:]
        return text[:certain]

    def _begins_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
