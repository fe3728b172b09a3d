"""Reads a request's body within the limits, under any ASGI server."""

import zlib
from time import monotonic

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope

from asyncnnfw import InputError
from asyncnnfw.serve._codec.pacing import Steps, paced
from asyncnnfw.serve._errors import TooLargeError
from asyncnnfw.serve._http.errors import HttpError
from asyncnnfw.serve._limits import SMALL_BYTES, Claim, Limits, next_deadline, quoted, too_slow

# These are keys of the ASGI scope. Our own server sets CLAIM, already charged for the body,
# and OBSERVATION.
LIMITS, CLAIM, RESPONSES, BUFFERED, OBSERVATION = (
    f"asyncnnfw.{key}" for key in ("limits", "claim", "responses", "buffered", "observation")
)
_INFLATED_IN_A_STEP = 2**18


def check_body_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLargeError(f"the body is over the limit of {limit} bytes")


async def read_body(request: Request, limit: int | None = None) -> bytes | bytearray:
    """Returns the inflated body. `limit` can only lower the server's own limit."""
    return await receive_body(request.scope, request.receive, dict(request.headers.raw), limit)


async def receive_body(
    scope: Scope, receive: Receive, headers: dict[bytes, bytes], limit: int | None = None
) -> bytes | bytearray:
    limits: Limits = scope[LIMITS]
    limit = min(limit or limits.max_body_bytes, limits.max_body_bytes)
    encoding = headers.get(b"content-encoding", b"identity").lower().decode("latin-1")
    if encoding not in ("identity", "gzip", "deflate"):
        raise HttpError(415, f"Content-Encoding must be gzip or deflate, got {quoted(encoding)}")
    # The server has checked that it is a number, but `int` refuses thousands of leading zeros.
    size = int(headers.get(b"content-length", b"").lstrip(b"0") or 0)
    check_body_size(size, limit)
    body: bytes | bytearray
    if BUFFERED in scope:
        body = (await receive())["body"]
        check_body_size(len(body), limit)
    elif 0 < size <= SMALL_BYTES:  # It holds little, and a timer costs more than a small model.
        body = await _collect(receive, limit, scope[CLAIM])
    else:
        body = await _collect_in_time(receive, limit, limits.read_timeout, scope[CLAIM])
    if encoding == "identity":
        return body
    return await paced(_inflate(memoryview(body), encoding, limit, scope[CLAIM]))


async def _collect(receive: Receive, limit: int, claim: Claim) -> bytes | bytearray:
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        chunk: bytes = message.get("body", b"")
        check_body_size(len(body) + len(chunk), limit)
        claim.charge(len(chunk))
        is_last = not message.get("more_body")
        if is_last and not body:
            return chunk
        body += chunk
        if is_last:
            return body
    raise ClientDisconnect


async def _collect_in_time(
    receive: Receive, limit: int, timeout: float, claim: Claim
) -> bytes | bytearray:
    deadline = monotonic() + timeout

    async def receive_and_extend() -> Message:
        nonlocal deadline
        message = await receive()
        deadline = next_deadline(deadline, len(message.get("body", b"")), timeout)
        waiting.deadline = anyio.current_time() + deadline - monotonic()
        return message

    with anyio.move_on_after(timeout) as waiting:
        return await _collect(receive_and_extend, limit, claim)
    raise too_slow(timeout)


def _inflate(data: memoryview, encoding: str, limit: int, claim: Claim) -> Steps[bytearray]:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # It tells the two formats apart.
    body = bytearray()
    while not inflater.eof:
        piece: bytes | memoryview = inflater.unconsumed_tail
        if not piece:
            piece, data = data[: _INFLATED_IN_A_STEP // 4], data[_INFLATED_IN_A_STEP // 4 :]
        try:
            inflated = inflater.decompress(piece, _INFLATED_IN_A_STEP)
        except zlib.error as error:
            raise InputError(f"the body is not {encoding} data: {error}") from None
        if not (piece or inflated):
            break
        check_body_size(len(body) + len(inflated), limit)
        claim.charge(len(inflated))
        body += inflated
        yield
    if not inflater.eof or inflater.unused_data or data:
        raise InputError(f"the body must be one whole {encoding} stream")
    return body
