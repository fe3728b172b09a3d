import os
from collections import deque
from collections.abc import Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Self

from anyio.lowlevel import checkpoint

from asyncnnfw._errors import StateError
from asyncnnfw._generation.scheduler import Ticket
from asyncnnfw._generation.values import FinishReason, Token
from asyncnnfw._streaming.tasks import TIME_SLICE

if TYPE_CHECKING:
    from asyncnnfw._text.tokenizer import Tokenizer

_BROKEN = "\ufffd"  # What a tokenizer gives for the bytes of an unfinished character.
_CONTEXT = 6  # So many of the prompt's tokens decide, say, whether the first word has a space.
_LONGEST_WAIT = 256  # Tokens. If none of so many ends a character, the model is not writing text.


class Detokenizer:
    """Turns ids into text that never holds half a character or part of a stop string."""

    def __init__(self, tokenizer: "Tokenizer", prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.stopped = False  # Whether a stop string has come.
        self._decode, self._unprinted = tokenizer.decode, tokenizer.unprinted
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
        return bool(self._held or self._unfinished)

    def add(self, token: int) -> str:
        """Returns the text that has become certain."""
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
        """Returns what was held back. The bytes of an unfinished character are dropped."""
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


class TokenStream:
    """The tokens of one stream. Get it from `Generator.stream`, and read it on the same loop."""

    __module__ = "asyncnnfw"

    def __init__(self, ticket: Ticket, text: Detokenizer, prompt_tokens: int) -> None:
        self._ticket = ticket
        self._text = text
        self._prompt_tokens = prompt_tokens
        self._generated_tokens = 0
        self._ready: deque[Token] = deque()
        # While text is held back, so is the latest token, to carry that text if no other comes.
        self._carrier: Token | None = None
        self._outcome: FinishReason | Exception | None = None
        self._due = perf_counter() + TIME_SLICE  # When the reader must next give way.

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why it ended, once the last token has been read."""
        return self._outcome if isinstance(self._outcome, str) and not self._ready else None

    @property
    def prompt_tokens(self) -> int:
        return self._prompt_tokens

    @property
    def reused_tokens(self) -> int:
        """How many of the prompt's tokens had their cache from an earlier stream."""
        return self._ticket.reused_tokens

    @property
    def generated_tokens(self) -> int:
        """How many tokens have been read so far."""
        return self._generated_tokens

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Token:
        # A reader that is slower than the model never has to wait.
        if perf_counter() > self._due:
            await checkpoint()
            self._due = perf_counter() + TIME_SLICE
        while not self._ready:
            if isinstance(self._outcome, Exception):
                # A new one each time, since one that is kept would keep its readers' frames.
                raise type(self._outcome)(*self._outcome.args)
            if self._outcome:
                raise StopAsyncIteration
            if not self._take():
                await self._ticket.news().wait()
        self._generated_tokens += 1
        return self._ready.popleft()

    def _take(self) -> bool:
        """Reads from the scheduler. Returns whether it had anything."""
        token = self._ticket.read()
        if token is not None:
            self._pass_on("")
            self._carrier = Token(token, self._text.add(token))
            if not self._text.is_holding:
                self._pass_on("")
        if self._text.stopped:
            self._end("stop")
        elif self._ticket.exhausted:
            outcome = self._ticket.outcome()
            # After a failure, nobody knows whether the held text was the start of a stop string.
            self._pass_on(self._text.finish() if isinstance(outcome, str) else "")
            self._end(outcome)
        return token is not None or self._outcome is not None

    def _pass_on(self, more_text: str) -> None:
        if self._carrier:
            self._ready.append(Token(self._carrier.id, self._carrier.text + more_text))
            self._carrier = None

    def _end(self, outcome: FinishReason | Exception) -> None:
        if self._outcome is None:
            self._outcome = outcome
            self._ticket.leave(stopped=outcome == "stop")

    def _leave(self) -> None:
        self._end(StateError("the stream's block has been left; read its tokens inside the block"))
