"""Reads the bodies of /v1/embeddings and /v1/rerank. docs/protocol.md lists their limits."""

import codecs
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from asyncnnfw import InputError
from asyncnnfw.serve._codec.pacing import Steps
from asyncnnfw.serve._limits import SMALL_BYTES, quoted
from asyncnnfw.serve._openai.requests import BAD_JSON, ParameterError

MAX_INPUTS = 2048  # This is OpenAI's limit too.
# Finding where the inputs begin and end cannot pause, and nor can reading one of them.
MAX_BODY_BYTES = 8 * 2**20
MAX_INPUT_BYTES = 2**20
MAX_QUERY = 2**14  # These characters are tokenized again with each document.

_Count = Annotated[int, Meta(ge=1)]
_ONE_INPUT = re.compile(rb'"|\[\s*[\d-]')
_FIELD = re.compile(r"Object (contains unknown|missing required) field `(.*)`|.* `\$\.(\w+)", re.S)


class Asked(Struct, kw_only=True, forbid_unknown_fields=True):
    model: str
    truncate: bool | None = None
    user: str | None = None


class Embedding(Asked):
    input: Raw
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: _Count | None = None
    prompt_name: Annotated[str, Meta(max_length=100)] | None = None


class Reranking(Asked):
    query: Annotated[str, Meta(max_length=MAX_QUERY)]
    documents: Raw
    top_n: _Count | None = None
    return_documents: bool | None = None
    # Cohere's clients may send these, with a value that asks for nothing.
    rank_fields: tuple[Literal["text"]] | None = None
    max_chunks_per_doc: None = None
    max_tokens_per_doc: None = None


class _Document(Struct, gc=False):
    text: str


_Kind = TypeVar("_Kind", bound=Asked)
_INPUT = msgspec.json.Decoder(str | list[int])
_DOCUMENT = msgspec.json.Decoder(str | _Document)
_ITEMS = msgspec.json.Decoder(list[Raw])
# A list is measured only after it has been read, but this stops at the first item too many.
_FEW_ITEMS = msgspec.json.Decoder(
    msgspec.defstruct(
        "FewItems",
        [(f"item{number}", Raw, None) for number in range(MAX_INPUTS + 1)],
        array_like=True,
    )
)


def decode(body: bytes | bytearray, kind: type[_Kind]) -> _Kind:
    """Reads the parameters, and leaves the list of inputs unparsed."""
    try:
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=kind)
    except BAD_JSON as error:
        if not (field := _FIELD.match(str(error))):
            raise InputError(f"the body is not a JSON object: {error}") from None
        faults = {
            "contains unknown": "is not supported, and could change the answer; leave it out",
            "missing required": "is required",
        }
        fault = faults.get(field[1], f"is wrong: {error}")
        raise ParameterError(field[3] or field[2], fault) from None


def read_inputs(asked: Embedding, charge: Callable[[int], None]) -> Steps[list[str | list[int]]]:
    raw = asked.input
    items = [raw] if _ONE_INPUT.match(raw) else _split("input", raw)
    if not items:
        raise ParameterError("input", "is an empty list; give at least one text")
    return (yield from _read("input", items, _INPUT, "a text or a list of token ids", charge))


def read_documents(asked: Reranking, charge: Callable[[int], None]) -> Steps[list[str]]:
    items = _split("documents", asked.documents)
    expected = 'a text or an object with "text"'
    documents = yield from _read("documents", items, _DOCUMENT, expected, charge)
    return [each if isinstance(each, str) else each.text for each in documents]


def _split(key: str, raw: Raw) -> list[Raw]:
    try:
        if len(raw) <= SMALL_BYTES:
            items = _ITEMS.decode(raw)
        else:
            fields = msgspec.structs.astuple(_FEW_ITEMS.decode(raw))
            items = [item for item in fields if item is not None]
    except BAD_JSON:
        start = bytes(memoryview(raw)[:101]).decode(errors="replace")
        expected = "a text or a list" if key == "input" else "a list"
        raise ParameterError(key, f"must be {expected}, got {quoted(start)}") from None
    if len(items) > MAX_INPUTS:
        raise ParameterError(key, f"may have {MAX_INPUTS} items at most; send them in parts")
    return items


def _read(
    key: str,
    items: list[Raw],
    decoder: msgspec.json.Decoder[Any],
    expected: str,
    charge: Callable[[int], None],
) -> Steps[list[Any]]:
    values = []
    for index, item in enumerate(items):
        if len(item) > MAX_INPUT_BYTES:
            fault = f"has {len(item)} bytes at index {index}, and the limit is {MAX_INPUT_BYTES}"
            raise ParameterError(key, f"{fault}; split that text")
        try:
            values.append(value := decoder.decode(item))
        except BAD_JSON as error:
            raise ParameterError(key, f"needs {expected} at index {index}: {error}") from None
        charge(40 * len(value) if isinstance(value, list) else len(item))  # An int is an object.
        yield
    return values
