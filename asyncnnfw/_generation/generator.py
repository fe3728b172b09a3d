import functools
import os
import time
import warnings
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Literal

import anyio

from asyncnnfw._errors import ClosedError, DeadlineError
from asyncnnfw._generation.grammars import Compiler
from asyncnnfw._generation.options import GeneratorOptions, Precision
from asyncnnfw._generation.prompts import Prompt, in_turn, is_chat
from asyncnnfw._generation.replies import THINK, Reply, ReplyForm
from asyncnnfw._generation.settings import StreamSettings
from asyncnnfw._generation.stream import TokenStream
from asyncnnfw._generation.text import Detokenizer
from asyncnnfw._generation.values import Generation, GeneratorStats
from asyncnnfw._options import Batching, Isolation, Overflow
from asyncnnfw._runtime import tracing
from asyncnnfw._runtime.conversions import Converter
from asyncnnfw._runtime.jobs import Job
from asyncnnfw._runtime.opener import Closable, Opener, load_in_thread, name_of
from asyncnnfw._runtime.threads import in_thread
from asyncnnfw._streaming.entering import StreamBlock

if TYPE_CHECKING:
    from asyncnnfw._generation.loading import Loaded

_NEEDS_ASYNC_WITH = """a generator needs `async with`:
    async with asyncnnfw.open_generator(folder) as generator:"""


class Generator(Closable):
    """A language model being served. Get one from `open_generator`. Any loop may use it."""

    __module__ = "asyncnnfw"
    _NEEDS_ASYNC_WITH = _NEEDS_ASYNC_WITH

    def __init__(self, loaded: "Loaded", name: str | None) -> None:
        self._loaded, self._name = loaded, name
        self._scheduler = loaded.scheduler
        self._form, self._compiler = ReplyForm(loaded), Compiler(loaded)
        self._compiling = Converter(lambda finish: finish())
        self._closed = False

    @property
    def device(self) -> str:
        return self._loaded.device

    @property
    def isolation(self) -> Literal["process", "thread"]:
        """Where the engine runs: in a worker process, or in this one."""
        return self._loaded.isolation

    @property
    def max_length(self) -> int:
        """The most tokens in a prompt and its answer together."""
        return self._loaded.prompts.max_length

    @property
    def has_chat_template(self) -> bool:
        """Whether a prompt may be a list of chat messages."""
        return bool(self._loaded.template.source)

    @property
    def batching(self) -> Batching:
        """Whether streams share steps. `reason` says why not, or why only some do."""
        return self._loaded.batching

    @property
    def closed(self) -> bool:
        return self._closed

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = 256,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        timeout: float | None = None,
        priority: int = 0,
        cache_key: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        schema: Mapping[str, Any] | None = None,
        template_options: Mapping[str, Any] | None = None,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        repetition_penalty: float = 1,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: int | None = None,
        stop_token_ids: Sequence[int] = (),
    ) -> AbstractAsyncContextManager[TokenStream]:
        """Continues text or token ids, or answers a list of chat messages. Use `async with`.

        Leaving the block ends the stream.

        Args:
            prompt: Text, a list of token ids, or a list of messages with a "role" and "content".
            max_tokens: The most tokens to give. None goes on to the end of the context.
            temperature: 0 takes the likeliest token. Above that, tokens are sampled.
            top_k: Samples among only so many of the likeliest tokens.
            top_p: Samples among the fewest tokens whose probabilities add up to so much.
            seed: The same seed, prompt and settings give the same tokens.
            stop: The text ends before the first of these strings that appears.
            ignore_eos: Whether to go on past the model's end tokens.
            timeout: The seconds until the last token, after which it raises `DeadlineError`.
            priority: Higher priorities go first.
            cache_key: Streams with the same key, such as the turns of one chat, skip the beginning
                that their prompts share.
            tools: The functions that a chat's reply may call, described as in OpenAI's API.
            tool_choice: "auto" leaves it to the model. "required", or {"type": "function",
                "function": {"name": ...}}, makes it call one, with arguments that fit.
            parallel_tool_calls: Whether a reply may have several calls.
            schema: A JSON Schema. The answer fits it, or else ends with "length".
            template_options: Variables for the chat template, such as `enable_thinking`.
            presence_penalty: It comes off the logit of each token that the answer has already.
            frequency_penalty: So does this, for each time that the token has come.
            repetition_penalty: It divides the logits of the prompt's and the answer's tokens.
            logit_bias: What to add to the logits of some token ids.
            logprobs: Gives each token its `logprob`, with so many of the likeliest others.
            stop_token_ids: More tokens that end the answer.
        """
        given = dict(locals())
        del given["self"], given["prompt"]
        steps = self._stream(prompt, StreamSettings(self._loaded.vocabulary, **given))
        return StreamBlock(steps, "generator.stream(...)")

    async def run(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = 256,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        timeout: float | None = None,
        priority: int = 0,
        cache_key: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        schema: Mapping[str, Any] | None = None,
        template_options: Mapping[str, Any] | None = None,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        repetition_penalty: float = 1,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: int | None = None,
        stop_token_ids: Sequence[int] = (),
    ) -> Generation:
        async with Generator.stream(**locals()) as stream:
            tokens = [token async for token in stream]
        assert stream.finish_reason
        return Generation(
            "".join(token.text for token in tokens),
            [token.id for token in tokens],
            stream.finish_reason,
            stream.prompt_tokens,
            stream.reused_tokens,
            "".join(token.reasoning for token in tokens),
            tuple(call for token in tokens for call in token.tool_calls),
            tuple(token.logprob for token in tokens if token.logprob),
            stream.timing,
        )

    run.__doc__ = (
        "Returns all that `stream` would give." + str(stream.__doc__).partition("the stream.")[2]
    )

    async def _stream(self, prompt: Prompt, settings: StreamSettings) -> AsyncIterator[TokenStream]:
        span = tracing.span("generate", model=self._name, device=self.device)
        try:
            stream = await self._start(prompt, settings)
        except BaseException as error:
            span.end(error)
            raise
        try:
            yield stream
        finally:
            outcome = stream._leave()
            if span is not tracing.NO_SPAN and (timing := stream.timing):
                counts = "prompt_tokens", "reused_tokens", "generated_tokens"
                span.set(**vars(timing), **{name: getattr(stream, name) for name in counts})
                span.end(None if isinstance(outcome, str) else outcome or GeneratorExit())

    async def _start(self, prompt: Prompt, settings: StreamSettings) -> TokenStream:
        self._scheduler.check_process()
        if self._closed:
            raise ClosedError("the generator is closed")
        start, tokenizer = time.monotonic(), self._loaded.tokenizer
        form, constraint = self._form if is_chat(prompt) else None, None
        with anyio.move_on_after(settings.timeout) as preparing:
            ids = await self._loaded.prompts.ids(prompt, settings)
            think_marker = form.last_think_marker(ids) if form else None
            if settings.is_constrained:
                make = functools.partial(self._compiler.constrain, settings, form, think_marker)
                constraint = await in_turn(self._compiling, make)
        if preparing.cancelled_caught:
            raise DeadlineError("the stream timed out before it was queued", state="waiting")
        # A reply is a text of its own, and does not go on from the prompt's last word.
        context, marked = ((), form.special.values()) if form else (ids, ())
        text = Detokenizer(tokenizer, context, settings.stop, marked)
        tools = form.tools_for(settings) if form else {}
        many_calls, has_schema = settings.parallel_tool_calls, settings.schema is not None
        reply = Reply(form, think_marker == THINK, tools, many_calls, has_schema)
        room, spent = self.max_length - len(ids), time.monotonic() - start
        left = None if settings.timeout is None else settings.timeout - spent
        most = min(settings.max_tokens or room, room)
        ticket = self._scheduler.submit(ids, settings, constraint, most, left)
        return TokenStream(ticket, tokenizer, text, reply, len(ids), spent)

    def stats(self) -> GeneratorStats:
        return GeneratorStats(**self._scheduler.counts())

    async def aclose(self, drain: bool = True) -> None:
        """Refuses new streams, lets accepted ones finish, and releases the engine.

        With `drain=False`, they fail with ClosedError instead. If this call is cancelled, closing
        goes on in the background.
        """
        if self._close(drain):
            await in_thread(self._scheduler.join)

    def __del__(self, warn: Any = warnings.warn) -> None:
        if not self._closed and self._close(drain=True):
            warn("unclosed Generator; use `async with` or aclose()", ResourceWarning, source=self)

    def __repr__(self) -> str:
        return f"<Generator on {self.device}{', closed' * self._closed}>"

    def _close(self, drain: bool) -> bool:
        """Returns false in a forked child, which has nothing to close."""
        if self._scheduler.inherited():
            return False
        self._closed = True
        self._scheduler.close(drain)
        return True


class GeneratorOpener(Opener[Generator]):
    """What `open_generator` returns: await it, or enter it with `async with`."""

    __module__ = "asyncnnfw"
    _NEEDS_ASYNC_WITH = _NEEDS_ASYNC_WITH


def open_generator(
    folder: str | os.PathLike[str],
    *,
    device: str = "cpu",
    precision: Precision = "float32",
    threads: int | None = None,
    max_streams: int = 16,
    max_length: int | None = None,
    max_queue: int = 1024,
    overflow: Overflow = "wait",
    max_reuse_bytes: int = 512 << 20,
    share_cache: bool = False,
    engine_options: Mapping[str, object] | None = None,
    isolation: Isolation = "auto",
    max_run_seconds: float | None = None,
) -> GeneratorOpener:
    """Loads a language model, finds out how its streams can share steps, and starts its worker.

    Use it with `async with`, or await it and later await `generator.aclose()`.

    Args:
        folder: An `hf://` name or a folder, with a decoder-only model and its tokenizer. A model
            with no ONNX file is exported from its safetensors, once.
        device: "cpu" or "gpu".
        precision: "float32" runs the model as it is. "int8" quantizes a float model, once.
        threads: The threads of each step. By default, the cores that sessions are not using.
        max_streams: How many streams run at once.
        max_length: The most tokens in a prompt and its answer. By default, the model's context.
        max_queue: How many streams may wait for their turn.
        overflow: What a stream does when the queue is full: "wait", or "reject", which raises
            `QueueFullError`.
        max_reuse_bytes: The memory for the beginnings of recent prompts. 0 turns reuse off.
        share_cache: Whether every stream may reuse any other's cache, whatever its `cache_key`.
        engine_options: ONNX Runtime's own settings.
        isolation: "auto" and "process" run the engine in a worker process, where a crash fails one
            stream. "thread" runs it in this process, with no guard.
        max_run_seconds: A step that lasts longer is ended, and the stream at fault gets an
            `InferenceError`. It needs a worker process.
    """
    given = dict(locals())
    del given["folder"]
    options = GeneratorOptions(**given)

    def load(job: Job) -> "Loaded":
        # Imported on this thread, because that is slow enough to hold up a loop.
        from asyncnnfw._generation import loading

        return loading.load(folder, options, job)

    async def open_generator() -> Generator:
        return Generator(await load_in_thread(load, folder), name_of(folder))

    return GeneratorOpener(open_generator())
