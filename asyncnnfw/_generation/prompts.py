"""Checks a prompt, and turns it into token ids without holding up the loop."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar, cast

import numpy as np

from asyncnnfw._errors import InputError
from asyncnnfw._generation.options import brief, is_integer
from asyncnnfw._generation.settings import StreamSettings
from asyncnnfw._generation.values import ToolCall
from asyncnnfw._runtime import loops
from asyncnnfw._runtime.calls import running_loop
from asyncnnfw._runtime.conversions import Converter

if TYPE_CHECKING:
    from asyncnnfw._generation.chat import ChatEncoder
    from asyncnnfw._text.tokenizer import Tokenizer

T = TypeVar("T")
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int] | np.ndarray[Any, Any]

_SHORT = 2000  # Encoding so many characters takes about a millisecond.
_FOR_EACH_MESSAGE = 50  # A template takes as long for a message as so many characters do.
_FIRST_LOOK = 6  # Characters for each token of the context. Few texts that fit are longer.
_CUT_TOKENS = 64  # The most that cutting a text in mid-word is taken to add.


class PromptEncoder:
    def __init__(
        self, tokenizer: "Tokenizer", chat: "ChatEncoder", vocabulary: int, max_length: int
    ) -> None:
        self.max_length = max_length
        self._tokenizer, self._chat = tokenizer, chat
        self._vocabulary = vocabulary
        self._converter = Converter(lambda finish: finish())

    async def ids(self, prompt: Any, settings: StreamSettings) -> list[int]:
        if not is_chat(prompt) and (settings.tools or settings.template_options):
            name = "tools" if settings.tools else "template_options"
            raise InputError(f"{name} go to the chat template, so the prompt must be messages")
        if isinstance(prompt, np.ndarray) and prompt.ndim == 1:
            self._check_length(len(prompt))
            prompt = prompt.tolist()
        if not isinstance(prompt, str | list | tuple | range):
            raise InputError(
                "prompt must be text, a list of chat messages or a list of token ids, "
                f"got {brief(prompt)}"
            )
        if not prompt:
            raise InputError("the prompt is empty")
        if isinstance(prompt, str):
            size, make = len(prompt), functools.partial(self._encode, self._tokenizer, prompt, True)
        elif is_chat(prompt):
            self._check_length(len(prompt), "messages")
            messages = [_message(each, place) for place, each in enumerate(prompt)]
            size = settings.template_size + sum(map(_size, messages))
            variables = {**settings.template_options, "tools": settings.tools}
            make = functools.partial(self._chat.encode, messages, self._encode, variables)
        else:
            return self._checked(prompt)
        return make() if size <= _SHORT else await in_turn(self._converter, make)

    def _encode(
        self, tokenizer: "Tokenizer", text: str, add_special_tokens: bool = False
    ) -> list[int]:
        """Reads ever more of the text, so that one which is far too long is refused quickly."""
        size = _FIRST_LOOK * (self.max_length + _CUT_TOKENS)
        while True:
            part = text[:size]
            try:
                part.encode()
            except UnicodeEncodeError as error:
                raise InputError(f"the prompt is not valid Unicode: {error}") from None
            ids = tokenizer.encode(part, add_special_tokens)
            if size >= len(text):
                return self._checked(ids)
            if len(ids) > self.max_length + _CUT_TOKENS:
                self._check_length(len(ids), f"tokens in its first {size} characters")
            size *= 2

    def _checked(self, ids: Sequence[Any]) -> list[int]:
        if not ids:
            raise InputError("the prompt has no tokens")
        self._check_length(len(ids))
        for place, value in enumerate(ids):
            if not ((type(value) is int or is_integer(value)) and 0 <= value < self._vocabulary):
                raise InputError(
                    f"token {place} of the prompt is {brief(value)}, which is not an id of the "
                    f"model's vocabulary, 0 to {self._vocabulary - 1}"
                )
        return list(map(int, ids))

    def _check_length(self, count: int, what: str = "tokens") -> None:
        if count > self.max_length:
            raise InputError(
                f"the prompt has {count} {what}, and the context holds {self.max_length} tokens; "
                "shorten it"
            )


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _message(message: Any, place: int) -> dict[str, Any]:
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        message, content = dict(message), message.get("content")
        if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        # Templates take a message that has this key for one that has calls.
        if calls := message.pop("tool_calls", None):
            listed = calls if isinstance(calls, list | tuple) else [calls]
            message["tool_calls"] = [_call(call, place) for call in listed]
            content = "" if content is None else content
        if isinstance(content, str):
            return {**message, "content": content}
    raise InputError(
        f"message {place} must be like {{'role': 'user', 'content': 'some text'}}, "
        f"got {brief(message)}"
    )


def _call(call: object, place: int) -> dict[str, Any]:
    match call:
        case ToolCall(id, name, arguments):
            return {
                "id": id,
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
        case {"function": {"name": str(), "arguments": str() | dict()}}:
            return {"type": "function", **cast(Mapping[str, Any], call)}
    raise InputError(
        f"a call in message {place} must be a ToolCall, or like "
        f"{{'id': ..., 'function': {{'name': ..., 'arguments': ...}}}}, got {brief(call)}"
    )


def _size(message: Mapping[str, Any]) -> int:
    """Estimates the work for a message, in characters. That for a call is not known yet."""
    texts = (len(value) for value in message.values() if isinstance(value, str))
    return sum(texts) + _FOR_EACH_MESSAGE + _SHORT * ("tool_calls" in message)


def _is_text_part(part: object) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    )


async def in_turn(converter: Converter, make: Callable[[], T]) -> T:
    """Calls `make` on the converter's thread, unless the caller has gone by then."""
    turn = _Turn(make)
    try:
        converter.add(turn)
        await turn.done.wait()
    finally:
        turn.make = None
    if turn.errors:
        raise turn.errors.pop()
    return turn.results.pop()


class _Turn(Generic[T]):
    def __init__(self, make: Callable[[], T]) -> None:
        self.make: Callable[[], T] | None = make
        self.results: list[T] = []
        self.errors: list[BaseException] = []
        loop = running_loop()
        self.done = loops.new_event(loop)
        self._announce = functools.partial(loops.call_soon_from_any_thread(loop), self.done.set)

    def run(self) -> None:
        try:
            if make := self.make:
                self.results.append(make())
        except BaseException as error:  # A panic in the tokenizer is no Exception.
            self.errors.append(error.with_traceback(None))

    def finish(self) -> None:
        self._announce()
