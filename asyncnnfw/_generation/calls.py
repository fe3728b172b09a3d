"""Reads calls of tools, in the notations that models write them in."""

import json
import re
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from asyncnnfw._generation.settings import Tool
from asyncnnfw._generation.values import ToolCall

CALL, END_CALL = "<tool_call>", "</tool_call>"

_LARGEST = sys.float_info.max
_BETWEEN = re.compile(r"[\s;,]*")
_NAME_FIRST = re.compile(r"([\w.:/-]+)(?:\[ARGS\])?(?=\{)")  # Mistral's later models.
# A call whose arguments are each between tags, and one argument: Qwen 3.5's, and GLM's.
_TAGGED = [
    (
        re.compile(r"<function=([^>]+)>(.*)</function>", re.DOTALL),
        re.compile(r"\s*<parameter=([^>]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL),
    ),
    (
        re.compile(r"([\w.:/-]+)(\s*<arg_key>.*|)", re.DOTALL),
        re.compile(r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*", re.DOTALL),
    ),
]


class Unfinished(Exception):
    """The text ends within a string."""


def read_calls(
    text: str, tools: Mapping[str, Tool], is_marked: bool, is_closed: bool = False
) -> list[ToolCall]:
    """Returns none, unless the whole text is calls of these tools.

    With no marker before it, only JSON with a name and arguments is a call. With none after it,
    only JSON shows that it has not been cut short.
    """
    text = text.strip()
    try:
        found = (is_closed and _tagged(text, tools)) or [*_in_json(text, is_marked)]
        # An escape in JSON may stand for half a character.
        json.dumps(found, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        if str(error).startswith("Unterminated string"):
            raise Unfinished from None
        return []
    if not all(isinstance(n, str) and n in tools and isinstance(a, dict) for n, a in found):
        return []
    # Mistral's template insists on ids of nine letters and digits.
    return [ToolCall(secrets.token_hex(5)[:9], name, arguments) for name, arguments in found]


def _in_json(text: str, is_marked: bool) -> Iterator[tuple[Any, Any]]:
    at = 0
    while at < len(text):
        named = _NAME_FIRST.match(text, at) if is_marked else None
        value, at = _JSON.raw_decode(text, named.end() if named else at)
        at = next(_BETWEEN.finditer(text, at)).end()
        if named:
            yield named[1], value
            continue
        for each in value if isinstance(value, list) else [value]:
            call = each if isinstance(each, dict) else {}
            arguments = call.get("arguments", call.get("parameters", {} if is_marked else None))
            yield call.get("name"), _JSON.decode(arguments) if type(arguments) is str else arguments


def _tagged(text: str, tools: Mapping[str, Tool]) -> list[tuple[Any, Any]]:
    for whole, argument in _TAGGED:
        if (call := whole.fullmatch(text)) and (tool := tools.get(call[1])):
            rest, at, arguments = call[2].strip(), 0, {}
            while found := argument.match(rest, at):
                arguments[found[1]], at = _typed(found[2], found[1], tool), found.end()
            return [(tool.name, arguments)] * (at == len(rest))
    return []


def _typed(text: str, name: str, tool: Tool) -> Any:
    """Between tags, a string has no quotes. So only the schema tells "1" from 1."""
    properties = tool.parameters.get("properties")
    pending, seen = [properties.get(name) if isinstance(properties, dict) else None], set()
    kinds, values = [], []
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            kinds += _listed(schema.get("type"))
            values += [schema.get("const"), *_listed(schema.get("enum"))]
            pending += (s for key in ("anyOf", "oneOf", "allOf") for s in _listed(schema.get(key)))
            target: Any = tool.parameters if "$ref" in schema else None
            for key in str(schema.get("$ref")).split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            pending.append(target)
    is_null = "null" in kinds and text in ("null", "None")
    if is_null or not ("string" in kinds or text in values):
        with suppress(ValueError):
            return _JSON.decode({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


# JSON can spell a number that no float holds, and cannot spell infinity.
_JSON = json.JSONDecoder(
    parse_constant=_refuse, parse_float=lambda text: max(-_LARGEST, min(float(text), _LARGEST))
)
