"""Writes the JSON of a completion, either whole or as the chunks of a stream."""

import secrets
import time
from typing import Any

import msgspec
from starlette.responses import Response

from asyncnnfw import TokenStream
from asyncnnfw.serve._errors import NotFoundError
from asyncnnfw.serve._http.errors import status_and_message
from asyncnnfw.serve._openai.requests import ParameterError


class Reply:
    def __init__(self, model: str, is_chat: bool, streams_usage: bool) -> None:
        self._is_chat, self._streams_usage = is_chat, streams_usage
        self._head: dict[str, object] = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, text: str, tokens: TokenStream) -> bytes:
        message = {"role": "assistant", "content": text}
        fields: dict[str, Any] = {"message": message} if self._is_chat else {"text": text}
        choices = [_choice(fields, tokens.finish_reason)]
        return msgspec.json.encode(self._head | {"choices": choices, "usage": _usage(tokens)})

    def opening(self) -> bytes:
        return self._chunk({"role": "assistant", "content": ""}) if self._is_chat else b""

    def text(self, text: str) -> bytes:
        return self._chunk({"content": text})

    def ending(self, tokens: TokenStream) -> bytes:
        usage = self._event([], _usage(tokens)) if self._streams_usage else b""
        return self._chunk({}, tokens.finish_reason) + usage + event(b"[DONE]")

    def _chunk(self, delta: dict[str, str], finish_reason: str | None = None) -> bytes:
        text = delta.get("content", "")
        fields: dict[str, Any] = {"delta": delta} if self._is_chat else {"text": text}
        return self._event([_choice(fields, finish_reason)], None)

    def _event(self, choices: list[object], usage: object) -> bytes:
        chunk: dict[str, object] = self._head | {"choices": choices}
        if self._is_chat:
            chunk["object"] = "chat.completion.chunk"
        if self._streams_usage:
            chunk["usage"] = usage
        return event(msgspec.json.encode(chunk))


def event(data: bytes) -> bytes:
    """Makes a server-sent event. JSON holds no line break, so the data takes one line."""
    return b"data: %b\n\n" % data


def describe_error(error: Exception) -> tuple[int, bytes]:
    status, message = status_and_message(error)
    fields = {
        "message": message,
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": error.parameter if isinstance(error, ParameterError) else None,
        "code": "model_not_found" if isinstance(error, NotFoundError) else None,
    }
    return status, msgspec.json.encode({"error": fields})


def error_response(error: Exception) -> Response:
    status, body = describe_error(error)
    return Response(body, status, media_type="application/json")


def _choice(fields: dict[str, Any], finish_reason: str | None) -> object:
    return {"index": 0, **fields, "logprobs": None, "finish_reason": finish_reason}


def _usage(tokens: TokenStream) -> object:
    return {
        "prompt_tokens": tokens.prompt_tokens,
        "completion_tokens": tokens.generated_tokens,
        "total_tokens": tokens.prompt_tokens + tokens.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": tokens.reused_tokens},
    }
