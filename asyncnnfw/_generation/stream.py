import copy
from collections import deque
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Self

from anyio.lowlevel import checkpoint

from asyncnnfw._errors import StateError
from asyncnnfw._generation.replies import Reply
from asyncnnfw._generation.scheduler import Ticket
from asyncnnfw._generation.text import Detokenizer
from asyncnnfw._generation.values import FinishReason, GenerationTiming, Logprob, Token
from asyncnnfw._streaming.tasks import TIME_SLICE

if TYPE_CHECKING:
    from asyncnnfw._text.tokenizer import Tokenizer


class TokenStream:
    """The tokens of one stream. Get it from `Generator.stream`, and read it on the same loop."""

    __module__ = "asyncnnfw"

    def __init__(
        self,
        ticket: Ticket,
        tokenizer: "Tokenizer",
        text: Detokenizer,
        reply: Reply,
        prompt_tokens: int,
        preparing: float,
    ) -> None:
        self._ticket, self._tokenizer, self._text, self._reply = ticket, tokenizer, text, reply
        self._preparing = preparing  # The seconds from the call until it was queued.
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

    @property
    def timing(self) -> GenerationTiming | None:
        """Where its time went, once it has ended."""
        if self._outcome is None:
            return None
        queued, first_token, total = self._ticket.seconds()
        return GenerationTiming(queued, self._preparing + first_token, self._preparing + total)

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
                raise copy.copy(self._outcome)
            if self._outcome:
                raise StopAsyncIteration
            if not self._take():
                await self._ticket.news().wait()
        self._generated_tokens += 1
        return self._ready.popleft()

    def _take(self) -> bool:
        """Reads from the scheduler. Returns whether it had anything."""
        if read := self._ticket.read():
            token, logprobs = read
            self._pass_on()
            parts = self._reply.add(self._text.add(token))
            self._carrier = Token(token, *parts, self._logprob(logprobs) if logprobs else None)
            if not (self._text.is_holding or self._reply.is_holding):
                self._pass_on()
        if self._text.stopped or self._reply.is_over:
            self._finish("stop", "")
        elif self._ticket.exhausted:
            if isinstance(outcome := self._ticket.outcome(), str):
                self._finish(outcome, self._text.finish(self._ticket.end_token()))
            else:
                # Nobody knows whether the held text was the start of a stop string or a call.
                self._pass_on()
                self._end(outcome)
        return bool(read) or self._outcome is not None

    def _logprob(self, logprobs: list[tuple[int, float]]) -> Logprob:
        chosen, *top = (Logprob(id, self._tokenizer.bytes_of(id), value) for id, value in logprobs)
        return replace(chosen, top=tuple(top))

    def _finish(self, reason: FinishReason, last_text: str) -> None:
        text, reasoning, calls = self._reply.add(last_text, is_last=True)
        if last := self._carrier:
            more = last.text + text, last.reasoning + reasoning, last.tool_calls + calls
            self._carrier = Token(last.id, *more, last.logprob)
        self._pass_on()
        self._end("tool_calls" if reason == "stop" and self._reply.has_calls else reason)

    def _pass_on(self) -> None:
        if self._carrier:
            self._ready.append(self._carrier)
            self._carrier = None

    def _end(self, outcome: FinishReason | Exception) -> None:
        if self._outcome is None:
            self._outcome = outcome
            self._ticket.leave(stopped=isinstance(outcome, str))

    def _leave(self) -> FinishReason | Exception | None:
        """Returns how it had ended, if it had."""
        outcome = self._outcome
        self._end(StateError("the stream's block has been left; read its tokens inside the block"))
        return outcome
