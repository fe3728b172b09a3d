"""Turns the body of a completion request into the arguments of `Generator.stream`."""

import codecs
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct

from asyncnnfw import InputError
from asyncnnfw.serve._limits import quoted

# This fits half a million tokens of English, and keeps parsing, which never pauses, short.
MAX_BODY_BYTES = 2 * 2**20

BAD_JSON = msgspec.MsgspecError, ValueError, RecursionError
_MAX_PARAMETERS = 256
_MAX_MESSAGES = 4096
_MAX_NEUTRAL_BYTES = 256
_NULL = Raw(b"null")
_Stop = Annotated[str, Meta(max_length=1024)]


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Part(Struct, gc=False):
    type: str
    text: str = ""


class _Message(Struct, gc=False):
    role: str
    content: str | Annotated[list[_Part], Meta(max_length=_MAX_MESSAGES)] | None = None
    name: str | None = None
    tool_calls: Raw = _NULL
    function_call: Raw = _NULL
    audio: Raw = _NULL


# Requests share a cache only if they agree on all of these, and give at least one.
_CACHE_KEYS = ("cache_salt", "prompt_cache_key", "user", "safety_identifier")
_SHARED: Mapping[str, Any] = {
    **dict.fromkeys(_CACHE_KEYS, str),
    "max_tokens": Annotated[int, Meta(ge=1)],
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "seed": Annotated[int, Meta(ge=-(2**63))],
    "stop": _Stop | Annotated[list[_Stop], Meta(max_length=64)],
    "ignore_eos": bool,
    "stream": bool,
    "stream_options": _StreamOptions,
}
# Each route honours these parameters, with these types.
_COMPLETION = {**_SHARED, "prompt": Raw}
_CHAT = {
    **_SHARED,
    "messages": Annotated[list[_Message], Meta(min_length=1, max_length=_MAX_MESSAGES)],
    "max_completion_tokens": _SHARED["max_tokens"],
}
# Clients send many parameters with a value that asks for nothing. Any other value is refused.
_NEUTRAL: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(["n", "best_of", "repetition_penalty"], (1,)),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "top_logprobs", "min_p"], (0,)),
    **dict.fromkeys(["logprobs", "echo"], (False,)),
    **dict.fromkeys(["tools", "functions"], ([],)),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    "logit_bias": ({},),
    "suffix": ("",),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}
# These cannot change the answer.
_IGNORED = {
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_retention",
    "service_tier",
    "store",
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class ParameterError(InputError):
    def __init__(self, parameter: str, fault: str) -> None:
        super().__init__(f"{quoted(parameter)} {fault}")
        self.parameter = parameter[:100]


class Completion(NamedTuple):
    prompt: Any
    options: dict[str, Any]
    streams: bool
    streams_usage: bool


def decode(body: bytes | bytearray) -> tuple[str, dict[str, Raw]]:
    """Returns the model's name, and every parameter that is not null.

    They stay unparsed until their type is known, because a million empty lists take seconds.
    """
    try:
        given = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=dict[str, Raw])
    except BAD_JSON as error:
        raise InputError(f"the body is not a JSON object: {error}") from None
    if len(given) > _MAX_PARAMETERS:
        raise InputError(f"a request may have {_MAX_PARAMETERS} parameters, got {len(given)}")
    given = {key: value for key, value in given.items() if value != _NULL}
    if "model" not in given:
        raise ParameterError("model", "is required, as a name that /v1/models lists")
    return _parse("model", given.pop("model"), str), given


def _parse(key: str, value: Raw, kind: Any) -> Any:
    try:
        return msgspec.json.decode(value, type=kind)
    except BAD_JSON as error:
        raise ParameterError(key, f"is wrong: {error}") from None


def read_completion(given: Mapping[str, Raw], is_chat: bool) -> Completion:
    honoured = _CHAT if is_chat else _COMPLETION
    values = {}
    for key, value in given.items():
        if key in honoured:
            values[key] = _parse(key, value, honoured[key])
        elif key not in _IGNORED:
            _check_neutral(key, value)
    if (required := "messages" if is_chat else "prompt") not in values:
        raise ParameterError(required, "is required")
    prompt = list(map(_message, values["messages"])) if is_chat else _prompt(values["prompt"])
    stop, top_k, seed = values.get("stop", []), values.get("top_k"), values.get("seed")
    top_p = values.get("top_p")
    if top_p == 0:  # It leaves only the likeliest token.
        top_p, top_k = None, 1
    # The defaults are those of OpenAI's API, and not those of `Generator.stream`.
    most = values.get("max_tokens", None if is_chat else 16)
    keys = [values.get(key, "") for key in _CACHE_KEYS]
    options = {
        "cache_key": msgspec.json.encode(keys).decode() if any(keys) else None,
        "max_tokens": values.get("max_completion_tokens", most),
        "temperature": values.get("temperature", 1.0),
        "top_p": top_p,
        "top_k": None if top_k in (-1, 0) else top_k,  # Other servers take either as "all".
        "seed": seed and seed % 2**64,
        "stop": list(filter(None, [stop] if isinstance(stop, str) else stop)),
        "ignore_eos": values.get("ignore_eos", False),
    }
    usage = values.get("stream_options", _StreamOptions()).include_usage
    return Completion(prompt, options, values.get("stream", False), bool(usage))


def _is_one_of(key: str, raw: Raw, values: tuple[object, ...]) -> bool:
    if len(raw) > _MAX_NEUTRAL_BYTES:
        return False
    value = _parse(key, raw, Any)
    # Python has 0 == False, but `logprobs: 0` asks for those of the tokens that were chosen.
    return any(value == v and isinstance(value, bool) == isinstance(v, bool) for v in values)


def _check_neutral(key: str, value: Raw) -> None:
    if not _is_one_of(key, value, neutral := _NEUTRAL.get(key, ())):
        instead = f", or give {msgspec.json.encode(neutral[0]).decode()}" if neutral else ""
        raise ParameterError(
            key, f"is not supported, and could change the answer; leave it out{instead}"
        )


def _prompt(raw: Raw) -> Any:
    with suppress(*BAD_JSON):
        return msgspec.json.decode(raw, type=str | list[int])
    with suppress(*BAD_JSON):  # Some clients always send a list of prompts.
        return msgspec.json.decode(raw, type=tuple[str | list[int]])[0]
    raise ParameterError(
        "prompt", "must be one text, or one list of token ids; send a request for each prompt"
    )


def _message(message: _Message) -> dict[str, str]:
    extras = message.tool_calls, message.function_call, message.audio
    if not all(raw is _NULL or _is_one_of("messages", raw, (None, [])) for raw in extras):
        raise ParameterError("messages", "has a tool call or audio; only text is supported")
    if message.role not in _ROLES:
        fault = f"has the role {quoted(message.role)}; the roles are {', '.join(_ROLES)}"
        raise ParameterError("messages", fault)
    content = message.content
    if isinstance(content, list):
        if others := [part.type for part in content if part.type != "text"]:
            fault = f"has content of type {quoted(others[0])}; only text is supported"
            raise ParameterError("messages", fault)
        content = "".join(part.text for part in content)
    if content is None:
        raise ParameterError("messages", "has one with no content")
    named = {"name": message.name} if message.name else {}
    return {"role": _ROLES[message.role], "content": content, **named}
