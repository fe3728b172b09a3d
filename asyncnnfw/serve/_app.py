"""The HTTP routes and status codes of the Open Inference Protocol."""

import re
import zlib
from collections.abc import Mapping
from importlib.metadata import version

import anyio
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import asyncnnfw
from asyncnnfw import InputError, Outputs, Session
from asyncnnfw.serve import _protocol
from asyncnnfw.serve._metrics import Collector

MAX_BODY_BYTES = 64 * 2**20

_JSON_LENGTH = "Inference-Header-Content-Length"
_STATUS: dict[type[Exception], int] = {
    InputError: 400,
    ClientDisconnect: 499,  # Only the server's log sees this.
    asyncnnfw.QueueFullError: 503,
    asyncnnfw.ClosedError: 503,
    asyncnnfw.DeadlineError: 504,
    asyncnnfw.Error: 500,
}


def create_app(
    sessions: Mapping[str, Session], *, max_body_bytes: int = MAX_BODY_BYTES
) -> Starlette:
    """An ASGI app that serves each session as the model of that name.

    The caller opens and closes the sessions. The mapping is read at each request, so a lifespan
    may fill it later. A body of more than ``max_body_bytes``, as sent or inflated, gets 413.
    """
    if max_body_bytes < 1:
        raise InputError(f"max_body_bytes must be at least 1, got {max_body_bytes!r}")
    server = _Server(sessions, max_body_bytes)
    routes = [
        Route(f"/v2/models/{{model}}{version}{path}", endpoint, methods=[method])
        for version in ("", "/versions/{version}")
        for method, path, endpoint in (
            ("POST", "/infer", server.infer),
            ("GET", "/ready", server.model_ready),
            ("GET", "", server.model_metadata),
        )
    ]
    routes += [
        Route("/v2", server.metadata),
        Route("/v2/health/live", server.live),
        Route("/v2/health/ready", server.ready),
        Route("/metrics", server.metrics),
    ]
    handlers = dict.fromkeys([HTTPException, *_STATUS], _error_response)
    return Starlette(routes=routes, exception_handlers=handlers)


create_app.__module__ = "asyncnnfw.serve"


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    status = next(status for kind, status in _STATUS.items() if isinstance(error, kind))
    return JSONResponse({"error": str(error)}, status)


class _Server:
    def __init__(self, sessions: Mapping[str, Session], max_body_bytes: int) -> None:
        self.sessions = sessions
        self.max_body_bytes = max_body_bytes
        self.version = version("asyncnnfw")
        self.registry = CollectorRegistry()
        self.registry.register(Collector(sessions))

    def model(self, request: Request) -> tuple[str, Session]:
        name = request.path_params["model"]
        if name not in self.sessions:
            raise HTTPException(404, f"no model is named {name!r}; there are {[*self.sessions]}")
        if request.path_params.get("version", _protocol.VERSION) != _protocol.VERSION:
            raise HTTPException(404, f"model {name!r} has only version {_protocol.VERSION}")
        return name, self.sessions[name]

    async def metadata(self, request: Request) -> Response:
        return JSONResponse(
            {"name": "asyncnnfw", "version": self.version, "extensions": _protocol.EXTENSIONS}
        )

    async def live(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def ready(self, request: Request) -> Response:
        ready = bool(self.sessions) and not any(s.closed for s in self.sessions.values())
        # The protocol's text has the key "live" here, and KServe's clients read "ready".
        return JSONResponse({"live": True, "ready": ready}, 200 if ready else 503)

    async def model_ready(self, request: Request) -> Response:
        name, session = self.model(request)
        ready = not session.closed
        return JSONResponse({"name": name, "ready": ready}, 200 if ready else 503)

    async def model_metadata(self, request: Request) -> Response:
        name, session = self.model(request)
        return JSONResponse(
            {
                "name": name,
                "versions": [_protocol.VERSION],
                "platform": session.engine,
                "inputs": list(map(_protocol.describe, session.inputs)),
                "outputs": list(map(_protocol.describe, session.outputs)),
            }
        )

    async def metrics(self, request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return Response(encode(self.registry), media_type=content_type)

    async def infer(self, request: Request) -> Response:
        name, session = self.model(request)
        body = memoryview(await self.body(request))
        length = request.headers.get(_JSON_LENGTH, str(len(body)))
        if not re.fullmatch("[0-9]{1,18}", length) or int(length) > len(body):
            raise InputError(f"{_JSON_LENGTH} must be from 0 to {len(body)}, got {length!r}")
        split = int(length)
        inference = _protocol.read_request(body[:split], body[split:], session.outputs)
        outputs = await _run_while_connected(session, inference, request)
        text, binary = _protocol.write_response(name, inference, outputs)
        if not binary:
            return Response(text, media_type="application/json")
        headers = {_JSON_LENGTH: str(len(text))}
        return Response(b"".join([text, *binary]), 200, headers, "application/octet-stream")

    async def body(self, request: Request) -> bytes | bytearray:
        encoding = request.headers.get("Content-Encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise HTTPException(415, f"Content-Encoding must be gzip or deflate, got {encoding!r}")
        self.check_size(int(request.headers.get("Content-Length", 0)))
        body = bytearray()
        async for chunk in request.stream():
            self.check_size(len(body) + len(chunk))
            body += chunk
        if encoding == "identity":
            return body
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # It tells the two formats apart.
        try:
            inflated = inflater.decompress(body, self.max_body_bytes + 1)
        except zlib.error as error:
            raise InputError(f"the body is not {encoding} data: {error}") from None
        self.check_size(len(inflated))
        if not inflater.eof or inflater.unused_data:
            raise InputError(f"the body must be one whole {encoding} stream")
        return inflated

    def check_size(self, size: int) -> None:
        if size > self.max_body_bytes:
            raise HTTPException(413, f"the body is over the limit of {self.max_body_bytes} bytes")


async def _run_while_connected(
    session: Session, inference: _protocol.Inference, request: Request
) -> Outputs:
    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            outputs = await session.run(
                inference.inputs, timeout=inference.timeout, priority=inference.priority
            )
            tasks.cancel_scope.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return outputs
