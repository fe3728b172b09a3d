"""Renders a chat with the model's own template, as transformers would."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn, TypeAlias

from asyncnnfw._errors import Error, InputError, ModelError, needs_extra
from asyncnnfw._generation.calls import CALL, END_CALL
from asyncnnfw._generation.folder import ModelFolder, read_json
from asyncnnfw._generation.settings import LONGEST_JSON, checked_json

with needs_extra("generate"):
    import jinja2
    import jinja2.sandbox

Messages: TypeAlias = Sequence[Mapping[str, Any]]

# transformers adds these tags to mark the assistant's words for training. They change no text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}

# What a template does with these shows what it knows of tools.
_ARGUMENT = {"type": "string", "description": "A word."}
_PARAMETERS = {"type": "object", "properties": {"word": _ARGUMENT}, "required": ["word"]}
_FUNCTION = {"name": "probed_tool", "description": "A tool.", "parameters": _PARAMETERS}
_CALLED = {"name": "probed_tool", "arguments": {"word": "probed_call"}}
_CALL = {"id": "123456789", "type": "function", "function": _CALLED}
_PROBE: Messages = [
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {
        "role": "tool",
        "content": "probed_result",
        "tool_call_id": "123456789",
        "name": "probed_tool",
    },
]


class ChatTemplate:
    """Any thread may use it. A missing or broken template fails only chats, not plain text."""

    def __init__(self, folder: ModelFolder) -> None:
        sources = _sources(folder)
        self.source = "\n".join(sources.values())
        self.variables = folder.special_tokens()
        self._compiled: dict[str, jinja2.Template | str] = {}
        for name, source in sources.items():
            try:
                self._compiled[name] = _compile(source)
            except jinja2.TemplateError as error:
                fault = f"the chat template in {str(folder.path)!r} is wrong: {error}"
                self._compiled[name] = fault
        self.shows_tools = "probed_tool" in self._probe(_PROBE[:1])
        after_call = self._probe(_PROBE[:2]) or self._probe(_PROBE)
        self._shows_calls = "probed_call" in after_call
        self._shows_results = "probed_result" in self._probe(_PROBE)
        two_calls = [_PROBE[0], {**_PROBE[1], "tool_calls": [_CALL] * 2}, _PROBE[2], _PROBE[2]]
        self._takes_one_call = self._shows_calls and self._probe(two_calls).count("probed_call") < 2
        self.arguments_key = "parameters" if '"parameters": {"word"' in after_call else "arguments"

    def adapt(self, messages: Messages) -> Messages:
        """Gives calls the form that templates take, and makes text of what this one would lose."""
        adapted: list[dict[str, Any]] = []
        after_result = False
        for message in map(dict, _one_call_a_turn(messages) if self._takes_one_call else messages):
            if calls := message.pop("tool_calls", None):
                calls = [{**call, "function": _parsed(call["function"])} for call in calls]
                if self._shows_calls:
                    message["tool_calls"] = calls
                else:
                    line = f"{CALL}{{}}{END_CALL}" if CALL in self.source else "{}"
                    texts = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
                    lines = map(line.format, texts)
                    message["content"] = "\n".join(filter(None, [message["content"], *lines]))
            is_result = message.get("role") == "tool" and not self._shows_results
            # Such templates may insist that the user and the assistant take turns.
            if after_result and (is_result or message["role"] == "user"):
                adapted[-1]["content"] += "\n" + message["content"]
            else:
                adapted.append(message | {"role": "user"} if is_result else message)
            after_result = is_result
        return adapted

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        """Returns the text up to where the assistant's reply begins."""
        name = "tool_use" if variables.get("tools") and "tool_use" in self._compiled else "default"
        if not (template := self._compiled.get(name)):
            raise InputError("the model has no chat template, so give the prompt as text")
        if isinstance(template, str):
            raise ModelError(template)
        try:
            usual = {"messages": messages, "add_generation_prompt": True, "tools": None}
            return template.render({**self.variables, **usual, **variables})
        except jinja2.exceptions.SecurityError as error:
            raise ModelError(
                f"the chat template does what Jinja's sandbox forbids: {error}"
            ) from None
        except Exception as error:  # A template is code, and may raise anything.
            raise InputError(f"the chat template refuses these messages: {error!s:.300}") from None

    def _probe(self, messages: Messages) -> str:
        with suppress(Error):
            tools = [{"type": "function", "function": _FUNCTION}]
            return self.render(messages, {"tools": tools})
        return ""


def _one_call_a_turn(messages: Messages) -> Iterator[Mapping[str, Any]]:
    """Gives each call a message of its own, just before its result."""
    turn: Mapping[str, Any] = {}
    calls: list[Any] = []
    for message in (*messages, {}):
        is_result = message.get("role") == "tool"
        calls.sort(key=lambda call: call.get("id") != message.get("tool_call_id"))
        for _ in calls[: 1 if is_result else None]:
            yield {**turn, "tool_calls": [calls.pop(0)]}
            turn = {"role": turn["role"], "content": ""}
        if message.get("tool_calls"):
            turn, calls = message, [*message["tool_calls"]]
        elif message:
            yield message


def _parsed(function: Mapping[str, Any]) -> dict[str, Any]:
    """OpenAI's clients send a call's arguments as JSON, and templates take them as a dict."""
    arguments = function["arguments"]
    if isinstance(arguments, str) and len(arguments) <= LONGEST_JSON:
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments or "{}")
    return {"name": function["name"], "arguments": checked_json("a call", arguments)[0]}


def _sources(folder: ModelFolder) -> dict[str, str]:
    """Returns the usual template, and any that the model has for chats with tools."""
    found = {name: folder.text(f) for name, f in _FILES.items() if (folder.path / f).exists()}
    if not found:
        settings = {**folder.tokenizer_config, **read_json(folder.path / "chat_template.json")}
        source = settings.get("chat_template")
        listed = source if isinstance(source, list) else [{"name": "default", "template": source}]
        for each in listed:
            match each:
                case {"name": "default" | "tool_use" as name, "template": str(text)}:
                    found[name] = text
    return {name: text for name, text in found.items() if text}


def _compile(source: str) -> jinja2.Template:
    """Uses the settings and helpers that templates on the Hugging Face Hub are written for."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: object, **options: Any) -> str:  # Jinja's own filter escapes for HTML.
        return json.dumps(value, **{"ensure_ascii": False, **options})

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    plain = _GENERATION_TAG.sub(
        lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if 1'}{tag[3]}", source
    )
    return environment.from_string(plain)
