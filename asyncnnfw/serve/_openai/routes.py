"""Answers the routes under /v1 that list models and generate text."""

import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack
from typing import Any

import anyio
from anyio.lowlevel import checkpoint
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from asyncnnfw import ClosedError, Error, Generator, InputError, TokenStream
from asyncnnfw.serve._http.bodies import RESPONSES, read_body
from asyncnnfw.serve._http.disconnects import while_connected
from asyncnnfw.serve._models import TextModel
from asyncnnfw.serve._openai import replies, requests
from asyncnnfw.serve._openai.completions import Completion, read_completion, with_parameter
from asyncnnfw.serve._repository import Repository

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx would hold the events back.
]


def openai_routes(repository: Repository) -> list[Route]:
    created = int(time.time())

    def describe(name: str) -> dict[str, object]:
        fields = {"id": name, "object": "model", "created": created, "owned_by": "asyncnnfw"}
        length = repository.text_model(name).max_length
        return fields | {"max_model_len": length, "parameters": repository.parameters(name)}

    async def models(request: Request) -> Response:
        return JSONResponse(
            {"object": "list", "data": list(map(describe, repository.names_of(TextModel)))}
        )

    async def model(request: Request) -> Response:
        try:
            return JSONResponse(describe(request.path_params["model"]))
        except Exception as error:
            return replies.error_response(error)

    return [
        Route("/v1/models", models),
        Route("/v1/models/{model:path}", model),
        Route("/v1/completions", _Completions(repository, is_chat=False), methods=["POST"]),
        Route("/v1/chat/completions", _Completions(repository, is_chat=True), methods=["POST"]),
    ]


class _Completions:
    """This is a bare ASGI app, so one block holds a stream from admission to its last event."""

    def __init__(self, repository: Repository, is_chat: bool) -> None:
        self._repository, self._is_chat = repository, is_chat

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await read_body(Request(scope, receive), requests.MAX_BODY_BYTES)
            name, given = requests.decode(body)
            # Only a known name may become a metric's label.
            self._repository.of_kind(name, Generator)
            scope[RESPONSES] = self._repository.http.models[name]
            asked = read_completion(given, self._is_chat)
            del body, given
            await while_connected(self._answer(name, asked, send), receive)
        except ClientDisconnect:
            return
        except Exception as error:
            await replies.error_response(error)(scope, receive, send)

    async def _answer(self, name: str, asked: Completion, send: Send) -> None:
        async with AsyncExitStack() as stack:
            streams: list[TokenStream] = []
            for prompt, settings in asked.choices:
                if streams:
                    await checkpoint()
                streams.append(await self._enter(stack, name, prompt, settings))
            reply = replies.Reply(name, self._is_chat, asked, streams)
            await (_stream if asked.streams else _whole)(reply, streams, send)

    async def _enter(
        self, stack: AsyncExitStack, name: str, prompt: Any, settings: dict[str, Any]
    ) -> TokenStream:
        while True:
            generator = self._repository.of_kind(name, Generator)
            try:
                return await stack.enter_async_context(generator.stream(prompt, **settings))
            except InputError as error:
                raise with_parameter(error) from None
            except ClosedError:
                # A reload may replace the generator while a long prompt is being tokenized.
                if self._repository.of_kind(name, Generator) is generator:
                    raise


async def _whole(reply: replies.Reply, streams: Sequence[TokenStream], send: Send) -> None:
    async def keep(index: int) -> None:
        async for token in streams[index]:
            reply.keep(index, token)

    await _for_each(keep, len(streams))
    body = reply.whole()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await _start(send, headers)
    await _write(send, body, more=False)


async def _stream(reply: replies.Reply, streams: Sequence[TokenStream], send: Send) -> None:
    sending, has_begun = anyio.Lock(fast_acquire=True), False

    async def write(chunk: bytes) -> None:
        nonlocal has_begun
        async with sending:
            if not has_begun:
                has_begun, chunk = True, reply.opening() + chunk
                await _start(send, _EVENT_HEADERS[:])
            if chunk:
                await _write(send, chunk)

    async def pass_on(index: int) -> None:
        async for token in streams[index]:
            await write(reply.token(index, token))
        await write(reply.token(index, None))

    try:
        await _for_each(pass_on, len(streams))
        ending = reply.ending()
    except Error as error:
        if not has_begun:  # Until the first token has come, an error can still have its status.
            raise
        ending = replies.event(replies.describe_error(error)[1])
    await _write(send, ending, more=False)


async def _for_each(read: Callable[[int], Coroutine[Any, Any, None]], count: int) -> None:
    """Reads the streams at once, since one that is not read pauses. The first error ends all."""
    try:
        async with anyio.create_task_group() as tasks:
            for index in range(1, count):
                tasks.start_soon(read, index)
            await read(0)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _start(send: Send, headers: list[tuple[bytes, bytes]]) -> None:
    await _send(send, {"type": "http.response.start", "status": 200, "headers": headers})


async def _write(send: Send, body: bytes, more: bool = True) -> None:
    await _send(send, {"type": "http.response.body", "body": body, "more_body": more})


async def _send(send: Send, message: Message) -> None:
    try:
        await send(message)
    except OSError:  # Some ASGI servers tell of a disconnect in this way.
        raise ClientDisconnect from None
