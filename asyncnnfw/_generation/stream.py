"""The tokens of one stream, as its caller reads them."""

from collections import deque
from time import perf_counter
from typing import Self

from anyio.lowlevel import checkpoint

from asyncnnfw._errors import StateError
from asyncnnfw._generation.scheduler import Ticket
from asyncnnfw._generation.text import TextMaker
from asyncnnfw._generation.values import FinishReason, Token
from asyncnnfw._streaming.tasks import TIME_SLICE


class TokenStream:
    """What entering `Generator.stream` gives. Read it with `async for`, on the same loop."""

    __module__ = "asyncnnfw"

    def __init__(self, ticket: Ticket, text: TextMaker, prompt_tokens: int) -> None:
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
        """Those of the prompt whose cache came from an earlier stream."""
        return self._ticket.reused_tokens

    @property
    def generated_tokens(self) -> int:
        """Those that have been read."""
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
