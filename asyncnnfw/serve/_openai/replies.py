"""Writes the JSON of a completion, either whole or as the chunks of a stream."""

import json
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
from starlette.responses import Response

from asyncnnfw import Logprob, Token, TokenStream, ToolCall
from asyncnnfw.serve._errors import NotFoundError
from asyncnnfw.serve._http.errors import status_and_message
from asyncnnfw.serve._openai.completions import Completion
from asyncnnfw.serve._openai.requests import ParameterError

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class Reply:
    """A choice's `index` is its stream's place in `streams`."""

    def __init__(
        self, model: str, is_chat: bool, asked: Completion, streams: Sequence[TokenStream]
    ) -> None:
        self._is_chat, self._asked, self._streams = is_chat, asked, streams
        self._head: dict[str, object] = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        # The calls and the characters that each choice has had.
        self._calls, self._lengths = [0] * len(streams), [0] * len(streams)
        self._parts: list[list[Token]] = [[] for _ in streams]
        self._logprobs: list[list[Any]] = [[] for _ in streams]

    def keep(self, index: int, token: Token) -> None:
        """Keeps a token for `whole`, which would hold up the loop if it did this work."""
        self._parts[index].append(replace(token, logprob=None) if token.logprob else token)
        self._logprobs[index] += self._describe_logprob(index, token)

    def whole(self) -> bytes:
        choices = []
        for index, tokens in enumerate(self._parts):
            text = "".join(token.text for token in tokens)
            reasoning = "".join(token.reasoning for token in tokens)
            calls = [_call(call) for token in tokens for call in token.tool_calls]
            message = _fields("", reasoning, calls) | {"content": text or (None if calls else "")}
            fields = (
                {"message": {"role": "assistant"} | message} if self._is_chat else {"text": text}
            )
            reason = self._streams[index].finish_reason
            choices.append(self._choice(index, fields, self._logprobs[index], reason))
        return msgspec.json.encode(self._head | {"choices": choices, "usage": self._usage()})

    def opening(self) -> bytes:
        indices = range(len(self._streams) * self._is_chat)
        return b"".join(self._chunk(i, {"role": "assistant", "content": ""}) for i in indices)

    def token(self, index: int, token: Token | None) -> bytes:
        """Makes the chunk for a token, if it adds anything. None stands for a choice's end."""
        if not token:
            return self._chunk(index, {}, reason=self._streams[index].finish_reason)
        numbered = enumerate(token.tool_calls, self._calls[index])
        calls = [{"index": place} | _call(call) for place, call in numbered]
        self._calls[index] += len(calls)
        delta = _fields(token.text, token.reasoning, calls)
        logprobs = self._describe_logprob(index, token)
        return self._chunk(index, delta, logprobs) if delta or logprobs else b""

    def ending(self) -> bytes:
        usage = self._event([], self._usage()) if self._asked.streams_usage else b""
        return usage + event(b"[DONE]")

    def _chunk(
        self,
        index: int,
        delta: dict[str, Any],
        logprobs: Sequence[Any] = (),
        reason: str | None = None,
    ) -> bytes:
        fields = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
        return self._event([self._choice(index, fields, logprobs, reason)], None)

    def _event(self, choices: list[object], usage: object) -> bytes:
        chunk: dict[str, object] = self._head | {"choices": choices}
        if self._is_chat:
            chunk["object"] = "chat.completion.chunk"
        if self._asked.streams_usage:
            chunk["usage"] = usage
        return event(msgspec.json.encode(chunk))

    def _choice(
        self, index: int, fields: dict[str, Any], logprobs: Sequence[Any], reason: str | None
    ) -> object:
        table: dict[str, object] | None = None
        if self._asked.has_logprobs and self._is_chat:
            table = {"content": logprobs, "refusal": None}
        elif self._asked.has_logprobs:
            columns = enumerate(("tokens", "token_logprobs", "top_logprobs", "text_offset"))
            table = {name: [row[i] for row in logprobs] for i, name in columns}
        return {"index": index, **fields, "logprobs": table, "finish_reason": reason}

    def _describe_logprob(self, index: int, token: Token) -> list[Any]:
        offset = self._lengths[index]
        self._lengths[index] += len(token.text)
        if not token.logprob:
            return []
        chosen, *top = map(_logprob, (token.logprob, *token.logprob.top))
        if self._is_chat:
            return [msgspec.Raw(msgspec.json.encode(chosen | {"top_logprobs": top}))]
        ranked = {each["token"]: each["logprob"] for each in (*top, chosen)}
        return [(chosen["token"], chosen["logprob"], ranked, offset)]

    def _usage(self) -> object:
        n, streams = self._asked.n, self._streams
        prompts = [streams[i : i + n] for i in range(0, len(streams), n)]
        read = sum(same[0].prompt_tokens for same in prompts)
        reused = sum(min(each.reused_tokens for each in same) for same in prompts)
        written = sum(each.generated_tokens for each in streams)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": reused},
        }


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


def _fields(text: str, reasoning: str, calls: list[dict[str, Any]]) -> dict[str, Any]:
    fields = {"content": text, "reasoning_content": reasoning, "tool_calls": calls}
    return {name: value for name, value in fields.items() if value}


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def _logprob(logprob: Logprob) -> dict[str, Any]:
    text = logprob.bytes.decode(errors="backslashreplace")
    return {"token": text, "logprob": max(logprob.value, _LEAST_LOGPROB), "bytes": [*logprob.bytes]}
