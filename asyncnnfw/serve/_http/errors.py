"""Gives each error its HTTP status and its JSON body."""

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

import asyncnnfw
from asyncnnfw.serve import _errors

DISCONNECTED = 499  # No client sees it, but the metrics do.

_STATUSES: dict[type, int] = {
    asyncnnfw.InputError: 400,
    _errors.UnauthenticatedError: 401,
    _errors.NotFoundError: 404,
    _errors.TooSlowError: 408,
    _errors.TooLargeError: 413,
    ClientDisconnect: DISCONNECTED,
    **dict.fromkeys([_errors.BusyError, asyncnnfw.QueueFullError, asyncnnfw.ClosedError], 503),
    asyncnnfw.DeadlineError: 504,
    **dict.fromkeys([asyncnnfw.Error, Exception], 500),
}


class HttpError(Exception):
    """Reports a fault that only HTTP has. A host app's handlers would catch an HTTPException."""

    def __init__(self, status_code: int, detail: str) -> None:
        self.status_code, self.detail = status_code, detail


def status_and_message(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException | HttpError):
        return error.status_code, error.detail
    return _errors.explain(error, _STATUSES)


def describe_error(error: Exception) -> tuple[int, bytes]:
    status, message = status_and_message(error)
    return status, orjson.dumps({"error": message})


def error_response(error: Exception) -> Response:
    status, body = describe_error(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return Response(body, status, headers, "application/json")
