"""Turns a stream's ids into text.

Special tokens are no part of an answer, but a stop string or the form of a reply may depend on one.
Such a token stands in the text as its *mark*: a pair of surrogates, which no valid text holds.
"""

import os
import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncnnfw._text.tokenizer import Tokenizer

_BROKEN = "\ufffd"  # What a tokenizer gives for the bytes of an unfinished character.
_CONTEXT = 6  # So many of the prompt's tokens decide, say, whether the first word has a space.
_LONGEST_WAIT = 256  # Tokens. If none of so many ends a character, the model is not writing text.
MARKS = re.compile("[\ud800-\udfff]")


def mark(token: int) -> str:
    return chr(0xD800 + token // 1024) + chr(0xDC00 + token % 1024)


class Detokenizer:
    """Gives text that never holds half a character or part of a stop string.

    The text continues that of `prompt`. It has the marks of `marked`, and may have others.
    """

    def __init__(
        self,
        tokenizer: "Tokenizer",
        prompt: Sequence[int],
        stops: Sequence[str],
        marked: Collection[int] = (),
    ) -> None:
        self.stopped = False  # Whether a stop string has come.
        self._decode, self._unprinted = tokenizer.decode, tokenizer.unprinted
        self._marked, self._stops = {*marked}, [*stops]
        if stops:
            self._mark_stops(tokenizer)
        # A token's text depends on its neighbours, so new ids are decoded after some old ones.
        self._old: list[int] = []
        for token in prompt[-_CONTEXT:]:
            self._old = [] if token in tokenizer.special else [*self._old, token]
        # Some tokenizers spoil a whole run of bytes that begins within a character.
        while (text := self._decode(self._old)).startswith(_BROKEN):
            del self._old[0]
        self._old_text = text
        self._new: list[int] = []
        self._unfinished = ""  # The text of `_new`, while that ends within a character.
        self._held = ""  # It may be the start of a stop string.

    @property
    def is_holding(self) -> bool:
        return bool(self._held or self._unfinished)

    def add(self, token: int) -> str:
        """Returns the text that has become certain."""
        if self._unprinted(token) is not None:
            if token not in self._marked:
                return ""
            fresh, self._new, self._unfinished = self._unfinished + mark(token), [], ""
            return self._release(fresh)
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

    def finish(self, end_token: int | None = None) -> str:
        """Returns what was held back, unless the end token makes a stop string of it.

        The bytes of an unfinished character are dropped.
        """
        text = self.add(end_token) if end_token is not None and end_token in self._marked else ""
        text, self._held, self._unfinished = text + self._held + self._unfinished, "", ""
        return text

    def _mark_stops(self, tokenizer: "Tokenizer") -> None:
        """A stop string that spells special tokens matches them, and also their spelling."""
        stops, joined = self._stops, "\0".join(self._stops)
        spelled = [token for token in tokenizer.special if tokenizer.added[token] in joined]
        for token in sorted(spelled, key=lambda token: -len(tokenizer.added[token])):
            stops = [stop.replace(tokenizer.added[token], mark(token)) for stop in stops]
        self._marked.update(spelled)
        self._stops = [*{*self._stops, *stops}]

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
