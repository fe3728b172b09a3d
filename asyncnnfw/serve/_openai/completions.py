"""Turns the parameters of a completion request into the arguments of `Generator.stream`."""

import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct

from asyncnnfw import InputError
from asyncnnfw._generation.settings import LONGEST_JSON, MOST_LOGPROBS
from asyncnnfw.serve._openai.messages import Messages, as_given_to_a_template
from asyncnnfw.serve._openai.requests import BAD_JSON, ParameterError, check_neutral, parse

_MAX_CHOICES = 128  # For all of a request's prompts together.
_Stop = Annotated[str, Meta(max_length=1024)]
_Count = Annotated[int, Meta(ge=0, le=MOST_LOGPROBS)]


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _NamedSchema(Struct):
    schema: dict[str, Any] = {}


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    schema: dict[str, Any] | None = None  # The clients of llama.cpp give it here.


# Requests share a cache only if they agree on all of these, and give at least one.
_CACHE_KEYS = ("cache_salt", "prompt_cache_key", "user", "safety_identifier")
# These mean just what the settings of the same names do.
_SETTINGS: Mapping[str, Any] = {
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "repetition_penalty"], float),
    "ignore_eos": bool,
    "logit_bias": dict[int, float],
    "stop_token_ids": list[int],
    "temperature": float,
}
_CHAT_SETTINGS: Mapping[str, Any] = {"tools": Any, "tool_choice": Any, "parallel_tool_calls": bool}
_SHARED: Mapping[str, Any] = {
    **_SETTINGS,
    **dict.fromkeys(_CACHE_KEYS, str),
    "max_tokens": Annotated[int, Meta(ge=1)],
    "n": Annotated[int, Meta(ge=1, le=_MAX_CHOICES)],
    "response_format": _Format,
    "top_p": float,
    "top_k": int,
    "seed": Annotated[int, Meta(ge=-(2**63))],
    "stop": _Stop | Annotated[list[_Stop], Meta(max_length=64)],
    "stream": bool,
    "stream_options": _StreamOptions,
}
# Each route honours these parameters, with these types.
_COMPLETION = {**_SHARED, "prompt": Raw, "logprobs": _Count | bool}
_CHAT = {
    **_SHARED,
    **_CHAT_SETTINGS,
    "messages": Messages,
    "max_completion_tokens": _SHARED["max_tokens"],
    "logprobs": bool,
    "top_logprobs": _Count,
    "chat_template_kwargs": dict[str, Any],
    "reasoning_effort": str,
    "verbosity": str,
}
_MAY_BE_LONG = {"prompt", "messages", "stop", *_CACHE_KEYS}
# Clients send many parameters with a value that asks for nothing. Any other value is refused.
_NEUTRAL: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(["best_of", "length_penalty", "repeat_penalty", "typical_p"], (1,)),
    **dict.fromkeys(["min_p", "min_tokens", "mirostat", "top_a", "top_logprobs"], (0,)),
    **dict.fromkeys(["continue_final_message", "echo", "use_beam_search"], (False,)),
    **dict.fromkeys(["add_generation_prompt", "include_reasoning", "skip_special_tokens"], (True,)),
    **dict.fromkeys(["tools", "functions"], ([],)),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    "suffix": ("",),
    "modalities": (["text"],),
}
# These cannot change the answer. The last rows are those of other servers and of chat pages.
_IGNORED = {
    *("metadata", "parallel_tool_calls", "prediction", "service_tier", "store"),
    *("prompt_cache_options", "prompt_cache_retention"),
    *("cache_prompt", "id_slot", "keep_alive", "return_progress", "timings_per_token"),
    *("chat_id", "conversation_id", "id", "request_id", "session_id"),
}
# The settings whose parameters have other names.
_PARAMETERS = {"schema": "response_format", "template_options": "chat_template_kwargs"}


class Completion(NamedTuple):
    choices: list[tuple[Any, dict[str, Any]]]
    """The prompt and the settings of each stream."""
    n: int
    """So many in a row have the same prompt."""
    has_logprobs: bool
    streams: bool
    streams_usage: bool


def read_completion(given: Mapping[str, Raw], is_chat: bool) -> Completion:
    honoured = _CHAT if is_chat else _COMPLETION
    values = {}
    for key, value in given.items():
        if key in honoured:
            # White space and escapes make JSON longer than the settings' own limit counts it.
            if key not in _MAY_BE_LONG and len(value) > 2 * LONGEST_JSON:
                raise ParameterError(key, f"may have {LONGEST_JSON} characters, got {len(value)}")
            values[key] = parse(key, value, honoured[key])
        elif key not in _IGNORED:
            check_neutral(key, value, _NEUTRAL.get(key, ()))
    if (required := "messages" if is_chat else "prompt") not in values:
        raise ParameterError(required, "is required")
    asked, n = values[required], values.get("n", 1)
    prompts = [list(map(as_given_to_a_template, asked))] if is_chat else _prompts(asked)
    if (count := len(prompts) * n) > _MAX_CHOICES:
        raise ParameterError("prompt", f"and 'n' may ask for {_MAX_CHOICES} choices, got {count}")
    settings, seed = _settings(values, is_chat), values.get("seed")
    if n > 1:  # With a key of their own, the choices compute their prompt once.
        settings["cache_key"] = settings["cache_key"] or secrets.token_hex(16)
    choices = [
        (prompt, settings | {"seed": None if seed is None else (seed + i) % 2**64})
        for prompt in prompts
        for i in range(n)
    ]
    usage = values.get("stream_options", _StreamOptions()).include_usage
    has_logprobs = settings["logprobs"] is not None
    return Completion(choices, n, has_logprobs, values.get("stream", False), bool(usage))


def with_parameter(error: InputError) -> InputError:
    """Names the parameter at fault in an error of `Generator.stream`, which begins with it."""
    setting, _, fault = str(error).partition(" ")
    parameter = _PARAMETERS.get(setting, setting)
    return ParameterError(parameter, fault) if parameter in _CHAT | _COMPLETION else error


def _settings(values: Mapping[str, Any], is_chat: bool) -> dict[str, Any]:
    stop, top_k, top_p = values.get("stop", []), values.get("top_k"), values.get("top_p")
    if top_p == 0:  # It leaves only the likeliest token.
        top_p, top_k = None, 1
    keys = [values.get(key, "") for key in _CACHE_KEYS]
    logprobs = values.get("logprobs", False)
    if values.get("top_logprobs") and not logprobs:
        raise ParameterError("top_logprobs", "needs 'logprobs' to be true")
    # A template that does not know one of these ignores it.
    options = {key: values[key] for key in ("reasoning_effort", "verbosity") if key in values}
    # The defaults are those of OpenAI's API, and not those of `Generator.stream`.
    most = values.get("max_tokens", None if is_chat else 16)
    return {
        "temperature": 1.0,
        **{key: values[key] for key in (*_SETTINGS, *_CHAT_SETTINGS) if key in values},
        "cache_key": msgspec.json.encode(keys).decode() if any(keys) else None,
        "max_tokens": values.get("max_completion_tokens", most),
        "top_p": top_p,
        "top_k": None if top_k in (-1, 0) else top_k,  # Other servers take either as "all".
        "stop": list(filter(None, [stop] if isinstance(stop, str) else stop)),
        "logprobs": None if logprobs is False else values.get("top_logprobs", logprobs),
        "schema": _schema(values.get("response_format", _Format("text"))),
        "template_options": options | values.get("chat_template_kwargs", {}),
    }


def _schema(wanted: _Format) -> dict[str, Any] | None:
    if wanted.type == "text":
        return None
    if wanted.type == "json_schema" and not wanted.json_schema and wanted.schema is None:
        raise ParameterError("response_format", "needs 'json_schema', with a 'schema' in it")
    given = wanted.json_schema.schema if wanted.json_schema else wanted.schema
    return given or {"type": "object"}


def _prompts(raw: Raw) -> list[Any]:
    with suppress(*BAD_JSON):
        return [msgspec.json.decode(raw, type=str | list[int])]
    with suppress(*BAD_JSON):
        if len(listed := msgspec.json.decode(raw, type=list[Raw])) > _MAX_CHOICES:
            return listed
        return [msgspec.json.decode(each, type=str | list[int]) for each in listed]
    raise ParameterError("prompt", "must be a text or a list of token ids, or a list of either")
