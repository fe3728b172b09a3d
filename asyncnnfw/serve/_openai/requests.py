"""Reads the body of a request under /v1, and its parameters."""

import codecs
from typing import Any

import msgspec
from msgspec import Raw

from asyncnnfw import InputError
from asyncnnfw.serve._limits import quoted

# This fits half a million tokens of English, and keeps parsing, which never pauses, short.
MAX_BODY_BYTES = 2 * 2**20

BAD_JSON = msgspec.MsgspecError, ValueError, RecursionError
_MAX_PARAMETERS = 256
_MAX_NEUTRAL_BYTES = 256
NULL = Raw(b"null")


class ParameterError(InputError):
    def __init__(self, parameter: str, fault: str) -> None:
        super().__init__(f"{quoted(parameter)} {fault}")
        self.parameter = parameter[:100]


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
    given = {key: value for key, value in given.items() if value != NULL}
    if "model" not in given:
        raise ParameterError("model", "is required, as a name that /v1/models lists")
    return parse("model", given.pop("model"), str), given


def parse(key: str, value: Raw, kind: Any) -> Any:
    try:
        return msgspec.json.decode(value, type=kind)
    except BAD_JSON as error:
        raise ParameterError(key, f"is wrong: {error}") from None


def check_neutral(key: str, raw: Raw, neutral: tuple[object, ...]) -> None:
    """Refuses a parameter that is not supported, unless its value asks for nothing."""
    if len(raw) > _MAX_NEUTRAL_BYTES or parse(key, raw, Any) not in neutral:
        instead = f", or give {msgspec.json.encode(neutral[0]).decode()}" if neutral else ""
        raise ParameterError(
            key, f"is not supported, and could change the answer; leave it out{instead}"
        )
