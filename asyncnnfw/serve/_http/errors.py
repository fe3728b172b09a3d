"""The status and the body that each error gets."""

import logging

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

import asyncnnfw
from asyncnnfw.serve._limits import Refusal
from asyncnnfw.serve._repository import NotFoundError

DISCONNECTED = 499  # No client sees it, but the metrics do.

STATUSES: dict[type[Exception], int] = {
    asyncnnfw.InputError: 400,
    NotFoundError: 404,
    ClientDisconnect: DISCONNECTED,
    asyncnnfw.QueueFullError: 503,
    asyncnnfw.ClosedError: 503,
    asyncnnfw.DeadlineError: 504,
    asyncnnfw.Error: 500,
}
_MAX_MESSAGE = 4096  # An engine's message may quote an input.

logger = logging.getLogger("asyncnnfw.serve")


def status_and_message(error: Exception) -> tuple[int, str]:
    """One that is none of ours is logged, and the client is not told what it was."""
    message = str(error)
    if isinstance(error, Refusal):
        status = error.status
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, tuple(STATUSES)):
        status = next(status for kind, status in STATUSES.items() if isinstance(error, kind))
    else:
        logger.error("A request failed", exc_info=error)
        status, message = 500, "the server failed on this request; its log has the cause"
    return status, message[:_MAX_MESSAGE].encode(errors="backslashreplace").decode()


def describe_error(error: Exception) -> tuple[int, bytes]:
    status, message = status_and_message(error)
    return status, orjson.dumps({"error": message})


def error_response(error: Exception) -> Response:
    status, body = describe_error(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return Response(body, status, headers, "application/json")
