"""Answers the inference route, under any ASGI server and for any kind of model."""

import asyncio
import re
from collections.abc import Callable, Iterable, Iterator

import anyio
from starlette.types import Receive, Scope, Send

from asyncnnfw import InputError
from asyncnnfw._runtime.calls import running_loop
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw.serve._codec import replies, requests, small, triton
from asyncnnfw.serve._codec.pacing import Steps, paced
from asyncnnfw.serve._http.bodies import CLAIM, RESPONSES, receive_body
from asyncnnfw.serve._http.disconnects import while_connected
from asyncnnfw.serve._limits import Claim, Limits, quoted
from asyncnnfw.serve._models import Model
from asyncnnfw.serve._peers import Peer
from asyncnnfw.serve._repository import Repository

MODEL_PATH = "/v2/models/(?P<model>[^/]+)(?:/versions/(?P<version>[^/]+))?"
INFERENCE_PATH = re.compile(f"{MODEL_PATH}/infer")
JSON_SIZE = b"inference-header-content-length"
_JSON = b"content-type", b"application/json"
_BINARY = b"content-type", b"application/octet-stream"
_CHUNK_BYTES = 2**18


def read_inference(
    model: Model, body: bytes | bytearray, json_size: bytes | None, charge: Callable[[int], None]
) -> Steps[tuple[dict[str, Array], requests.RequestOptions]]:
    """Reads a request. `json_size` is the value of its Inference-Header-Content-Length."""
    if json_size is None:
        return requests.read_request(body, len(body), charge)
    json_size = json_size.strip()
    if not json_size.isdigit() or len(json_size) > 18 or (size := int(json_size)) > len(body):
        raise InputError(
            f"Inference-Header-Content-Length must be from 0 to {len(body)}, "
            f"got {quoted(json_size.decode('latin-1'))}"
        )
    if size == 0:
        return requests.read_bare_tensor(body, triton.step_inputs(model))
    return requests.read_request(body, size, charge)


async def send_reply(
    pieces: list[bytes | memoryview], size: int, json_size: int | None, send: Send
) -> None:
    headers = [(b"content-length", b"%d" % size), _BINARY if json_size else _JSON]
    if json_size:
        headers.append((JSON_SIZE, b"%d" % json_size))
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for chunk in _chunks(pieces) if size > _CHUNK_BYTES else [b"".join(pieces)]:
        size -= len(chunk)
        await send({"type": "http.response.body", "body": chunk, "more_body": size > 0})
        if size:
            await anyio.lowlevel.checkpoint()


def _chunks(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """Yields the bytes in even chunks, so that a server never copies all of a large reply."""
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
    """This is a bare ASGI app, as Starlette's requests cost more than a small model does."""

    def __init__(self, repository: Repository, limits: Limits) -> None:
        self._repository = repository
        self._limit = limits.max_reply_bytes
        self._checks = replies.RequestChecker(limits.max_reply_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        claim: Claim = scope[CLAIM]
        name, version = scope["path_params"]["model"], scope["path_params"].get("version")
        model = self._repository.model(name, version)
        scope[RESPONSES] = model.http
        headers = dict(scope["headers"])
        body = await receive_body(scope, receive, headers)
        json_size = headers.get(JSON_SIZE)
        inputs, options = small.read(body, json_size) or await paced(
            read_inference(model, body, json_size, claim.charge)
        )
        del body
        if running_loop():  # Others that came in this turn are read first, and share a batch.
            await asyncio.sleep(0)
        model = self._repository.model(name, version)  # A reload may have replaced it meanwhile.
        self._checks.check(model, inputs, options)
        peer = Peer(scope.get("client"), scope.get("server"))
        outputs = await while_connected(
            model.run(inputs, options.timeout, options.priority, options.step, peer), receive
        )
        del inputs
        claim.release()
        reply = small.write(name, options, outputs, self._limit) or await paced(
            replies.write_reply(name, options, outputs, self._limit, claim.charge)
        )
        del outputs
        await send_reply(*reply, send)
