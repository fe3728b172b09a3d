"""Takes a chat's reply apart, as it comes, into reasoning, answer and calls of tools."""

import re
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from asyncnnfw._generation.calls import CALL, END_CALL, Unfinished, read_calls
from asyncnnfw._generation.settings import StreamSettings, Tool
from asyncnnfw._generation.text import MARKS, mark
from asyncnnfw._generation.values import ToolCall

if TYPE_CHECKING:
    from asyncnnfw._generation.loading import Loaded

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]  # It yields to wait for more text.

THINK, END_THINK = "<think>", "</think>"
# These calls last to the end of the reply: Llama 3's, and Mistral's.
PYTHON_TAG, CALLS = "<|python_tag|>", "[TOOL_CALLS]"
# gpt-oss writes messages, whose headers name a channel and perhaps a tool.
START, CHANNEL, CONSTRAIN, MESSAGE, END = (
    f"<|{word}|>" for word in ("start", "channel", "constrain", "message", "end")
)
_MARKERS = THINK, END_THINK, CALL, END_CALL, PYTHON_TAG, CALLS
_CHANNEL_MARKERS = START, CHANNEL, CONSTRAIN, MESSAGE, END, "<|call|>", "<|return|>"
_RECIPIENT = re.compile("to=functions\\.([^\\s<\ud800-\udfff]+)")
_FIRST_SPACE = re.compile(r"^\s*(?:(\{)\s*)?")


class ReplyForm:
    """How one model writes its replies."""

    def __init__(self, loaded: "Loaded") -> None:
        self._tokenizer = tokenizer = loaded.tokenizer
        ids = {text: token for token, text in tokenizer.added.items() if token < loaded.vocabulary}
        self.has_channels = CHANNEL in ids and MESSAGE in ids
        self.thinks = END_THINK in ids or END_THINK in loaded.template.source
        self.tags_calls = CALL in loaded.template.source
        self.arguments_key = loaded.template.arguments_key
        self._knows_tools = loaded.template.shows_tools
        markers = _MARKERS + _CHANNEL_MARKERS * self.has_channels
        self.special = {m: ids[m] for m in markers if ids.get(m) in tokenizer.special}
        """The ids of the markers that are special tokens. The others come as text."""

    def tools_for(self, settings: StreamSettings) -> dict[str, Tool]:
        """Returns the tools that a reply may call: those that it is shown, or made to call."""
        return settings.callable if self._knows_tools or settings.tool_choice == "required" else {}

    def spell(self, marker: str) -> str:
        """Returns a marker as a Detokenizer gives it."""
        return mark(self.special[marker]) if marker in self.special else marker

    def last_think_marker(self, prompt: Sequence[int]) -> str | None:
        """A template may begin the reasoning, or turn it off by ending it."""
        text = b"".join(map(self._tokenizer.bytes_of, prompt[-16:])).rstrip()
        return next((each for each in (THINK, END_THINK) if text.endswith(each.encode())), None)


class Reply:
    """Is given text with marks, and keeps the parts that are certain until they are taken.

    With no `form`, all of the text is the answer. Whatever looks like a call but is none of
    `tools` stays in the answer too.
    """

    def __init__(
        self,
        form: ReplyForm | None,
        is_thinking: bool,
        tools: Mapping[str, Tool],
        many_calls: bool,
        has_schema: bool,
    ) -> None:
        self.has_calls = False
        self._tools, self._many_calls = tools, many_calls
        self._has_schema = has_schema
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[ToolCall] = []
        self._held, self._is_whole = "", False
        self._reading = self._read(form, is_thinking) if form else self._pass(self._text)

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    @property
    def is_over(self) -> bool:
        """Whether it has made the one call that it may."""
        return self.has_calls and not self._many_calls

    def add(self, text: str, is_last: bool = False) -> tuple[str, str, tuple[ToolCall, ...]]:
        """Returns the answer, the reasoning and the calls that have become certain."""
        self._held, self._is_whole = self._held + text, is_last
        next(self._reading, None)
        parts = self._printed(self._text), self._printed(self._reasoning), tuple(self._calls)
        del self._text[:], self._reasoning[:], self._calls[:]
        return parts

    def _read(self, form: ReplyForm, is_thinking: bool) -> Reading[None]:
        spell = form.spell
        if form.has_channels and (yield from self._begins(spell(CHANNEL), spell(START), "to=")):
            yield from self._read_channels(form)
            return
        if not is_thinking and (is_thinking := (yield from self._begins(spell(THINK)))):
            self._cut_after(spell(THINK))
        if is_thinking:
            yield from self._drop_space()
            self._cut_after((yield from self._pass(self._reasoning, spell(END_THINK))))
            yield from self._drop_space()
        if self._tools and not form.tags_calls and (yield from self._begins('{"name"', '{"type"')):
            yield from self._read_calls("", "")
        closers = {spell(CALL): spell(END_CALL), spell(PYTHON_TAG): "", spell(CALLS): ""}
        # An answer that fits a schema may spell a call within a string.
        if not self._tools or (self._has_schema and not (yield from self._begins(*closers))):
            yield from self._pass(self._text)
            return
        while not self.is_over and (opener := (yield from self._pass(self._text, *closers))):
            yield from self._read_calls(opener, closers[opener])
        self._text += [] if self.has_calls else [self._held]  # It is white space.

    def _read_calls(self, opener: str, closer: str) -> Reading[None]:
        start = end = self._held.index(opener) + len(opener)
        while True:
            end = yield from self._find([closer] if closer else [], end)
            text, is_closed = MARKS.sub("", self._held[start:end]), end < len(self._held)
            try:
                calls = read_calls(text, self._tools, bool(opener), is_closed)
            except Unfinished:
                if is_closed:
                    end += len(closer)  # An argument spells the closer.
                    continue
                calls = []
            return self._accept(calls, self._cut(end + len(closer)))

    def _read_channels(self, form: ReplyForm) -> Reading[None]:
        message, *ends = map(form.spell, (MESSAGE, *_CHANNEL_MARKERS[-3:]))
        written: set[bool] = set()
        while not self.is_over and (at := (yield from self._find([message]))) < len(self._held):
            header, start = self._held[:at], at + len(message)
            if recipient := _RECIPIENT.search(header):
                body = self._cut((yield from self._find(ends, start)))[start:]
                calls = []
                with suppress(Unfinished):
                    calls = read_calls(recipient[1] + body.strip(), self._tools, is_marked=True)
                self._accept(calls, body)
                continue
            self._cut(start)
            is_reasoning = "analysis" in header
            part = self._reasoning if is_reasoning else self._text
            part += "\n" * (is_reasoning in written)
            written.add(is_reasoning)
            yield from self._pass(part, *ends)

    def _accept(self, calls: list[ToolCall], text: str) -> None:
        if calls:
            self._calls += calls if self._many_calls else calls[:1]
            self.has_calls = True
        else:
            self._text.append(text)

    def _begins(self, *starts: str) -> Reading[bool]:
        """Waits until it is known whether the text, but for white space, begins so."""
        while True:
            text = _FIRST_SPACE.sub(r"\1", self._held)
            if text.startswith(starts):
                return True
            if self._is_whole or not any(start.startswith(text) for start in starts):
                return False
            yield

    def _find(self, markers: Sequence[str], start: int = 0) -> Reading[int]:
        """Waits for one of the markers, or for the end, and returns its place."""
        while True:
            places = [at for marker in markers if (at := self._held.find(marker, start)) >= 0]
            if places or self._is_whole:
                return min(places, default=len(self._held))
            yield

    def _pass(self, part: list[str], *markers: str) -> Reading[str]:
        """Adds to a part until a marker, which it returns, or the end.

        The marker and the white space before either are left. With no markers, nothing is.
        """
        while True:
            text = self._held
            found = sorted((at, marker) for marker in markers if (at := text.find(marker)) >= 0)
            end = found[0][0] if found else len(text)
            if not (found or self._is_whole):
                near = range(max(end - max(map(len, markers), default=0), 0), end)
                end = next((i for i in near if any(m.startswith(text[i:]) for m in markers)), end)
            part.append(self._cut(len(text[:end].rstrip()) if markers else end))
            if found or self._is_whole:
                return found[0][1] if found else ""
            yield

    def _drop_space(self) -> Reading[None]:
        while not (self._held.strip() or self._is_whole):
            self._held = ""
            yield
        self._held = self._held.lstrip()

    def _cut(self, end: int) -> str:
        text, self._held = self._held[:end], self._held[end:]
        return text

    def _cut_after(self, marker: str) -> None:
        self._cut(self._held.find(marker) + len(marker))

    @staticmethod
    def _printed(part: list[str]) -> str:
        return MARKS.sub("", "".join(part))
