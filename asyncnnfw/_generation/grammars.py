"""Writes the grammar of a reply that must fit a schema or call a tool, and compiles it."""

import functools
import importlib
import json
from typing import TYPE_CHECKING, Any

from asyncnnfw._errors import InputError, UnsupportedError, needs_extra
from asyncnnfw._generation import replies
from asyncnnfw._generation.calls import CALL, END_CALL
from asyncnnfw._generation.constraints import Constraint, Vocabulary
from asyncnnfw._generation.replies import CHANNEL, END_THINK, MESSAGE, THINK, ReplyForm
from asyncnnfw._generation.settings import StreamSettings, Tool, levels

if TYPE_CHECKING:
    from asyncnnfw._generation.loading import Loaded

# llguidance 1.9 takes a time that is quadratic in an object's properties, and overflows its stack
# on a chain of a few thousand references.
MOST_PARTS = 1000
# Left to write any amount of white space, a small model may write nothing else.
_SPACE = r" |\n[ \t]{0,24}"
# With the escape \u, it could give a property twice, and the second time with any value.
_JSON_OPTIONS = {"whitespace_pattern": _SPACE, "json_allowed_escapes": 'nrbtf\\"'}
_EXACT = 2**53  # llguidance reads a schema's numbers as floats.
_BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
_TERMINALS = r"""
TEXT: /(?s:.*)/
GAP: /[ \n]{1,2}/
"""
_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


class Compiler:
    """Its work blocks, and one thread at a time may use it."""

    def __init__(self, loaded: "Loaded") -> None:
        self._loaded = loaded

    def constrain(
        self, settings: StreamSettings, form: ReplyForm | None, think_marker: str | None
    ) -> Constraint:
        grammar = _Writer(settings, form).write(think_marker)
        try:
            return self._vocabulary.constrain(grammar.encode())
        except InputError as error:
            name = "schema" if settings.schema is not None else "tools"
            cause = str(error).rpartition("JSON schema: ")[2]
            raise InputError(f"{name} cannot be enforced: {cause:.300}") from None

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        with needs_extra("generate"):
            library = importlib.import_module("llguidance._lib").__file__
        tokenizer, ends = self._loaded.tokenizer, self._loaded.end_tokens
        probe = tokenizer.encode('{"a b": [1]}', False)
        if (
            b"".join(map(tokenizer.bytes_of, probe)).strip()
            != tokenizer.decode(probe).strip().encode()
        ):
            raise UnsupportedError("a schema needs a tokenizer whose text is its tokens, joined")
        tokens = []
        for token in range(self._loaded.vocabulary):
            text = tokenizer.bytes_of(token)
            is_special = token in tokenizer.special or token in ends
            # To llguidance, the byte 0xFF begins a special token. UTF-8 never holds it.
            tokens.append(b"\xff" + text if is_special else b"" if b"\xff" in text else text)
        return Vocabulary(str(library).encode(), tokens, ends)


class _Writer:
    def __init__(self, settings: StreamSettings, form: ReplyForm | None) -> None:
        self._settings, self._form = settings, form
        self._rules: list[str] = []

    def write(self, think_marker: str | None) -> str:
        settings, form = self._settings, self._form
        if not form:
            start = self._json("schema", settings.schema)
        elif form.has_channels:
            start = self._channels(form)
        else:
            start = f"{self._reasoning(form, think_marker)} ({' | '.join(self._answers(form))})"
        return "\n".join([f"start: {start}", *self._rules, _TERMINALS])

    def _reasoning(self, form: ReplyForm, think_marker: str | None) -> str:
        rest = f"{self._text_until(END_THINK)} GAP?"
        if think_marker == THINK:
            return rest
        return f"({self._marker(THINK)} {rest})?" if form.thinks and not think_marker else ""

    def _answers(self, form: ReplyForm) -> list[str]:
        settings, marker = self._settings, self._marker
        answers = []
        if tools := form.tools_for(settings).values():
            calls = []
            for tool in tools:
                head = "{", '"name":', json.dumps(tool.name, ensure_ascii=False) + ","
                words = (*head, f'"{form.arguments_key}":')
                name = self._rule(" ".join(f"{_quoted(word)} GAP?" for word in words), "WORDS")
                calls.append(f'{name} {self._arguments(tool)} "}}"')
            call = self._rule(" | ".join(calls))
            if form.tags_calls:
                rest = f"GAP? {call} GAP? {marker(END_CALL)}"
                more = f"(GAP? {marker(CALL)} {rest})*" * settings.parallel_tool_calls
                answers.append(f"{marker(CALL)} {rest} {more}")
            else:
                tag = replies.PYTHON_TAG
                answers.append(f"{marker(tag)}? {call}" if tag in form.special else call)
        if settings.tool_choice != "required":
            answers.append(self._json("schema", settings.schema))
        return answers

    def _channels(self, form: ReplyForm) -> str:
        settings, marker = self._settings, self._marker
        channel, message = marker(CHANNEL), marker(MESSAGE)
        kind = f'(" "? {marker(replies.CONSTRAIN)} "json" | " json")? {message}'
        answers = [
            f"{_quoted(f'commentary to=functions.{tool.name}')} {kind} {self._arguments(tool)}"
            for tool in form.tools_for(settings).values()
        ]
        if settings.tool_choice != "required":
            answers.append(f'"final" {kind} {self._json("schema", settings.schema)}')
        reasoning = f'"analysis" {message} {self._text_until(replies.END)} {marker(replies.START)}'
        return f'{channel} ({reasoning} "assistant" {channel})? ({" | ".join(answers)})'

    def _arguments(self, tool: Tool) -> str:
        schema = {**tool.parameters} if self._settings.tool_choice == "required" else {}
        if schema.setdefault("type", "object") != "object":
            raise InputError(f"tools must take objects, and {tool.name!r:.100} does not")
        # A function cannot take arguments that it does not have.
        match schema:
            case {"properties": dict(known)} if schema.keys() <= _PLAIN_OBJECT:
                required = schema.get("required", [])
                if isinstance(required, list) and all(str(name) in known for name in required):
                    schema["additionalProperties"] = False
        return self._json("tools", schema)

    def _json(self, name: str, schema: Any) -> str:
        _make_enforceable(name, schema)
        # A caller's own options could turn checks off.
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS})}")

    def _marker(self, marker: str) -> str:
        special = self._form.special if self._form else {}
        return f"<[{special[marker]}]>" if marker in special else _quoted(marker)

    def _text_until(self, marker: str) -> str:
        is_special = self._form and marker in self._form.special
        return self._rule(f"TEXT {self._marker(marker)}", options="" if is_special else "[lazy]")

    def _rule(self, body: str, kind: str = "rule", options: str = "") -> str:
        """Adds a rule, and returns its name. One whose name is in capitals is a single word."""
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _make_enforceable(name: str, schema: object) -> None:
    """Refuses what llguidance would get wrong or be slow on, and narrows huge ranges of numbers."""
    size = 0
    for part in (each for level in levels(schema) for each in level if isinstance(each, dict)):
        required = part["required"] if isinstance(part.get("required"), list) else ()
        size += 1 + len(required) + sum(isinstance(value, bool) for value in part.values())
        if size > MOST_PARTS:
            raise InputError(f"{name} may have {MOST_PARTS} parts in a schema, and has more")
        # llguidance would let one key come again and again.
        if type(least := part.get("minProperties")) is int and least > len(required) + 1:
            raise InputError(f"{name} cannot be enforced: minProperties is not supported")
        lists = (each for level in levels([part.get("const"), part.get("enum")]) for each in level)
        numbers = [n for each in lists for n in (each.values() if type(each) is dict else each)]
        for key, sign in _BOUNDS.items():
            if type(bound := part.get(key)) is int:
                numbers.append(narrowed := sign * min(sign * bound, _EXACT))
                part[key] = narrowed
        if any(type(number) is int and abs(number) > _EXACT for number in numbers):
            raise InputError(f"{name} cannot be enforced: it needs an integer beyond 2**53")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
