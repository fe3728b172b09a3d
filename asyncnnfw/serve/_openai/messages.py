"""Reads the messages of a chat request."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from asyncnnfw._generation.settings import MOST_TOOLS
from asyncnnfw.serve._limits import quoted
from asyncnnfw.serve._openai.requests import NULL, ParameterError

_MAX_MESSAGES = 4096
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}


class _Part(Struct, gc=False):
    type: str
    text: str = ""


class _Function(Struct, gc=False):
    name: str
    arguments: str = "{}"


class _Call(Struct, gc=False):
    function: _Function
    id: str = ""


class _Message(Struct, gc=False):
    role: str
    content: str | Annotated[list[_Part], Meta(max_length=_MAX_MESSAGES)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[_Call], Meta(max_length=MOST_TOOLS)] | None = None
    tool_call_id: str | None = None
    function_call: Raw = NULL
    audio: Raw = NULL


Messages = Annotated[list[_Message], Meta(min_length=1, max_length=_MAX_MESSAGES)]


def as_given_to_a_template(message: _Message) -> dict[str, Any]:
    if message.function_call != NULL or message.audio != NULL:
        fault = "has a function_call or audio; only text and tool_calls are supported"
        raise ParameterError("messages", fault)
    if message.role not in _ROLES:
        fault = f"has the role {quoted(message.role)}; the roles are {', '.join(_ROLES)}"
        raise ParameterError("messages", fault)
    content = message.content
    if isinstance(content, list):
        if others := [part.type for part in content if part.type != "text"]:
            fault = f"has content of type {quoted(others[0])}; only text is supported"
            raise ParameterError("messages", fault)
        content = "".join(part.text for part in content)
    if content is None and message.role != "assistant":
        raise ParameterError("messages", "has one with no content")
    names = "name", "reasoning_content", "tool_calls", "tool_call_id"
    more = {name: msgspec.to_builtins(value) for name in names if (value := getattr(message, name))}
    return {"role": _ROLES[message.role], "content": content or "", **more}
