"""The inference route, for any ASGI server and any kind of model."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator

import anyio
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from asyncnnfw import InputError, Outputs
from asyncnnfw._runtime.calls import running_loop
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw.serve._http.bodies import CLAIM, LIMITS, TALLY, receive_body
from asyncnnfw.serve._limits import Claim, brief
from asyncnnfw.serve._models import Model
from asyncnnfw.serve._repository import Repository
from asyncnnfw.serve._wire import replies, requests, small, triton
from asyncnnfw.serve._wire.pacing import Steps, T, paced

JSON_SIZE = b"inference-header-content-length"
_CHUNK_BYTES = 2**18
# Watching for a disconnect costs a task, which a request that ends sooner than this is spared.
_UNWATCHED_SECONDS = 0.02


def read_inference(
    model: Model, body: bytes | bytearray, json_size: bytes | None, take: Callable[[int], None]
) -> Steps[tuple[dict[str, Array], requests.Terms]]:
    """`json_size` is the value of that header."""
    if json_size is None:
        return requests.read_request(body, len(body), take)
    json_size = json_size.strip()
    if not json_size.isdigit() or len(json_size) > 18 or (size := int(json_size)) > len(body):
        raise InputError(
            f"Inference-Header-Content-Length must be from 0 to {len(body)}, "
            f"got {brief(json_size.decode('latin-1'))}"
        )
    if size == 0:
        return requests.read_bare_tensor(body, triton.step_inputs(model))
    return requests.read_request(body, size, take)


def headers_of(reply: replies.Reply) -> list[tuple[bytes, bytes]]:
    length = b"content-length", b"%d" % reply.size
    if reply.json_size is None:
        return [length, (b"content-type", b"application/json")]
    json_size = JSON_SIZE, b"%d" % reply.json_size
    return [length, (b"content-type", b"application/octet-stream"), json_size]


async def send_reply(reply: replies.Reply, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": headers_of(reply)})
    left = reply.size
    for chunk in _chunks(reply.pieces) if left > _CHUNK_BYTES else [b"".join(reply.pieces)]:
        left -= len(chunk)
        await send({"type": "http.response.body", "body": chunk, "more_body": left > 0})
        if left:
            await anyio.lowlevel.checkpoint()


def _chunks(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """The same bytes in even chunks, so that a server never copies all of a large reply."""
    parts: list[memoryview] = []
    room = _CHUNK_BYTES
    for whole in pieces:
        piece = memoryview(whole)
        while len(piece) >= room:
            yield b"".join([*parts, piece[:room]])
            parts, piece, room = [], piece[room:], _CHUNK_BYTES
        parts.append(piece)
        room -= len(piece)
    if room < _CHUNK_BYTES:
        yield b"".join(parts)


class InferenceRoute:
    """A bare ASGI app, since Starlette's requests and responses cost more than a small model."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        claim: Claim = scope[CLAIM]
        name, terms, outputs = await self._run(scope, receive)
        claim.release()  # The body and the inputs have gone.
        limit = scope[LIMITS].max_reply_bytes
        if whole := small.write(name, terms, outputs, limit):
            reply = replies.Reply([whole[0]], len(whole[0]), whole[1])
        else:
            reply = await paced(replies.write_reply(name, terms, outputs, limit, claim.take))
        del outputs
        await send_reply(reply, send)

    async def _run(self, scope: Scope, receive: Receive) -> tuple[str, requests.Terms, Outputs]:
        address = scope["path_params"]["model"], scope["path_params"].get("version")
        model = self._repository.model(*address)
        scope[TALLY] = model.http
        headers = dict(scope["headers"])
        body = await receive_body(scope, receive, headers)
        json_size = headers.get(JSON_SIZE)
        inputs, terms = small.read(body, json_size) or await paced(
            read_inference(model, body, json_size, scope[CLAIM].take)
        )
        del body
        model = self._repository.model(*address)  # A reload may have replaced it meanwhile.
        replies.check_wanted(model, terms)
        replies.check_expected_size(model, inputs, scope[LIMITS].max_reply_bytes)
        running = model.run(inputs, terms.timeout, terms.priority, terms.step)
        return model.name, terms, await while_connected(running, receive)


async def while_connected(running: Awaitable[T], receive: Receive) -> T:
    """Cancels it, and raises ClientDisconnect, if the client leaves. The body has been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        connected.cancel()

    with anyio.CancelScope() as connected:
        if (loop := running_loop()) is None:
            try:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(watch)
                    result = await running
                    tasks.cancel_scope.cancel()
                    return result
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        else:
            watchers: list[asyncio.TimerHandle | asyncio.Task[None]] = [
                loop.call_later(
                    _UNWATCHED_SECONDS, lambda: watchers.append(loop.create_task(watch()))
                )
            ]
            try:
                return await running
            finally:
                while watchers:
                    watchers.pop().cancel()
    raise ClientDisconnect
