"""Checks the arguments of `Generator.stream`. Each error's message begins with its setting."""

import json
import math
import numbers
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, NamedTuple

from asyncnnfw._errors import InputError
from asyncnnfw._generation.options import brief, is_integer

MOST_STOPS = 256
LONGEST_STOP = 1024  # Characters.
MOST_BIASES = 1024
MOST_LOGPROBS = 20
MOST_TOOLS = 128
LONGEST_JSON = 256 * 1024  # Characters of a schema, of all tools, or of the template's options.
_DEEPEST_JSON = 100
_NAME = re.compile(r"[\w.:/-]{1,256}")


class Tool(NamedTuple):
    name: str
    parameters: dict[str, Any]


@dataclass
class StreamSettings:
    """It takes a caller's values, and keeps them checked and copied, in the types below."""

    vocabulary: int
    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    seed: int
    stop: tuple[str, ...]
    stop_token_ids: list[int]
    ignore_eos: bool
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: list[tuple[int, float]]
    logprobs: int | None
    schema: dict[str, Any] | None
    tools: list[Any] | None
    """What the template is shown."""
    tool_choice: str
    """It is "required" for a named tool too, which is then the only one of `callable`."""
    parallel_tool_calls: bool
    template_options: dict[str, Any]
    timeout: float | None
    priority: int
    cache_key: bytes | None

    def __post_init__(self) -> None:
        self.callable: dict[str, Tool] = {}
        self.template_size = 0  # The characters of the tools and the template's options.
        for name in "ignore_eos", "parallel_tool_calls":
            self._check(isinstance(getattr(self, name), bool), name, "True or False")
        self._read_sampling()
        self._read_adjustments()
        self._read_ends()
        self._read_scheduling()
        self._read_tools()
        if self.schema is not None:
            self._check(isinstance(self.schema, Mapping), "schema", "a JSON Schema, as a dict")
            self.schema = checked_json("schema", dict(self.schema))[0]
        options: Any = {} if self.template_options is None else self.template_options
        fits = isinstance(options, Mapping) and options.keys().isdisjoint(["messages", "tools"])
        self._check(fits, "template_options", "a dict without 'messages' or 'tools'")
        self.template_options = self._for_template("template_options", dict(options))
        self.is_constrained = self.schema is not None or self.tool_choice == "required"
        if self.is_constrained:
            # Only the schema may end the text, which would otherwise not fit it.
            self.stop, self.stop_token_ids = (), []

    def _check(self, holds: bool, name: str, expected: str) -> None:
        if not holds:
            raise InputError(f"{name} must be {expected}, got {brief(getattr(self, name))}")

    def _read_sampling(self) -> None:
        for name in "max_tokens", "top_k":
            count = getattr(self, name)
            counts = count is None or (is_integer(count) and count > 0)
            self._check(counts, name, "a whole number of at least 1, or None")
        self._check(0 <= _real(self.temperature) < math.inf, "temperature", "a number, 0 or more")
        self._check(
            self.top_p is None or 0 < _real(self.top_p) <= 1, "top_p", "above 0 and at most 1"
        )
        seed: Any = self.seed
        fits = seed is None or (is_integer(seed) and -(1 << 63) <= seed < 1 << 64)
        self._check(fits, "seed", "a 64-bit integer or None")
        if isinstance(self.logprobs, bool):
            self.logprobs = 0 if self.logprobs else None
        few = self.logprobs is None or (
            is_integer(self.logprobs) and 0 <= self.logprobs <= MOST_LOGPROBS
        )
        self._check(few, "logprobs", f"a whole number from 0 to {MOST_LOGPROBS}, or None")
        self.max_tokens = self.max_tokens and int(self.max_tokens)
        self.top_k, self.top_p = min(int(self.top_k or 0), 1 << 31), float(self.top_p or 1)
        self.seed = int.from_bytes(os.urandom(8)) if seed is None else int(seed) % (1 << 64)

    def _read_adjustments(self) -> None:
        for name in "presence_penalty", "frequency_penalty":
            self._check(-2 <= _real(getattr(self, name)) <= 2, name, "from -2 to 2")
        self._check(
            0.1 <= _real(self.repetition_penalty) <= 10, "repetition_penalty", "from 0.1 to 10"
        )
        bias: Any = {} if self.logit_bias is None else self.logit_bias
        self._check(
            isinstance(bias, Mapping)
            and len(bias) <= MOST_BIASES
            and all(self._is_id(key) and -100 <= _real(each) <= 100 for key, each in bias.items()),
            "logit_bias",
            f"a dict of at most {MOST_BIASES} ids below {self.vocabulary}, each with a bias from "
            "-100 to 100",
        )
        self.logit_bias = list(bias.items())

    def _read_ends(self) -> None:
        given: Any = self.stop
        stops = (given,) if isinstance(given, str) else () if given is None else given
        self._check(
            _are_few(stops)
            and all(isinstance(s, str) and 0 < len(s) <= LONGEST_STOP for s in stops),
            "stop",
            f"at most {MOST_STOPS} strings, each of 1 to {LONGEST_STOP} characters",
        )
        ids: Any = () if self.stop_token_ids is None else self.stop_token_ids
        self._check(
            _are_few(ids) and all(map(self._is_id, ids)),
            "stop_token_ids",
            f"a list of at most {MOST_STOPS} ids below {self.vocabulary}",
        )
        self.stop, self.stop_token_ids = tuple(stops), list(ids)

    def _read_scheduling(self) -> None:
        timed = self.timeout is None or not math.isnan(_real(self.timeout))
        self._check(timed, "timeout", "seconds or None")
        ranked = is_integer(self.priority) and -(1 << 63) <= self.priority < 1 << 63
        self._check(ranked, "priority", "a 64-bit integer")
        key: Any = self.cache_key
        self._check(isinstance(key, str | None), "cache_key", "text or None")
        self.timeout = None if self.timeout is None else float(self.timeout)
        self.cache_key = sha256(key.encode(errors="surrogatepass")).digest() if key else None

    def _read_tools(self) -> None:
        tools: Any = () if self.tools is None else self.tools
        few = isinstance(tools, list | tuple) and len(tools) <= MOST_TOOLS
        self._check(few, "tools", f"a list of at most {MOST_TOOLS}")
        self.tools = self._for_template("tools", tools) or None
        for tool in map(_tool, self.tools or ()):
            if self.callable.setdefault(tool.name, tool) is not tool:
                raise InputError(f"tools must have different names, got {brief(tool.name)} twice")
        choice: Any = self.tool_choice
        match choice:
            case "auto":
                pass
            case "none":
                self.tools, self.callable = None, {}
            case "required" if self.callable:
                pass
            case {"type": "function", "function": {"name": str(name)}} if name in self.callable:
                self.callable = {name: self.callable[name]}
                self.tool_choice, self.parallel_tool_calls = "required", False
            case _:
                named = "{'type': 'function', 'function': {'name': ...}} for one of them"
                expected = f"'auto' or 'none' or, if there are tools, 'required' or {named}"
                self._check(False, "tool_choice", expected)

    def _for_template(self, name: str, value: object) -> Any:
        copy, size = checked_json(name, value) if value else (value, 0)
        self.template_size += size
        return copy

    def _is_id(self, value: object) -> bool:
        return is_integer(value) and 0 <= value < self.vocabulary


def checked_json(name: str, value: object) -> tuple[Any, int]:
    """Returns a copy that holds only what JSON can, and its length as JSON."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} must be valid as JSON: {error!s:.200}") from None
    if len(text) > LONGEST_JSON:
        raise InputError(f"{name} may have {LONGEST_JSON} characters as JSON, got {len(text)}")
    copy = json.loads(text)
    if sum(1 for _ in levels(copy)) > _DEEPEST_JSON:
        raise InputError(f"{name} may be nested {_DEEPEST_JSON} deep at most")
    return copy, len(text)


def levels(value: object) -> Iterator[list[Any]]:
    """Gives the lists and dicts at each depth of a JSON value."""
    level: list[Any] = [value]
    while level := [each for each in level if type(each) in (dict, list)]:
        yield level
        level = [item for each in level for item in (each.values() if type(each) is dict else each)]


def _tool(given: object) -> Tool:
    match given:
        case {"type": "function", "function": {"name": str(name), **rest}}:
            parameters = rest.get("parameters") or {"properties": {}}
            if _NAME.fullmatch(name) and isinstance(parameters, dict):
                return Tool(name, parameters)
    example = "{'type': 'function', 'function': {'name': 'a_name', 'parameters': a_schema}}"
    raise InputError(f"tools must each be like {example}, got {brief(given)}")


def _are_few(values: Any) -> bool:
    return isinstance(values, list | tuple | set | frozenset) and len(values) <= MOST_STOPS


def _real(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return math.nan
