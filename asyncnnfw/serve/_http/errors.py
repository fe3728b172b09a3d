"""Gives each error its HTTP status and its JSON body."""

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

import asyncnnfw
from asyncnnfw.serve import _errors
from asyncnnfw.serve._observing import current_observation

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
_OPENAI_CODES = {
    _errors.NotFoundError: "model_not_found",
    _errors.UnauthenticatedError: "invalid_api_key",
}


class HttpError(Exception):
    """Reports a fault that only HTTP has. A host app's handlers would catch an HTTPException."""

    def __init__(self, status_code: int, detail: str) -> None:
        self.status_code, self.detail = status_code, detail


def status_and_message(error: Exception) -> tuple[int, str]:
    """Also tells the request's Observation, which will log it."""
    if isinstance(error, HTTPException | HttpError):
        status, message = error.status_code, error.detail
    else:
        status, message = _errors.explain(error, _STATUSES)
    if status != DISCONNECTED and (observation := current_observation.get()):
        observation.fail(error, message, is_clients_fault=status < 500)
    return status, message


def describe_error(error: Exception, path: str) -> tuple[int, bytes]:
    """Under /v1, the body has the form that OpenAI's clients read."""
    status, message = status_and_message(error)
    if not f"{path}/".startswith("/v1/"):
        return status, orjson.dumps({"error": message})
    fields = {
        "message": message,
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": getattr(error, "parameter", None) if status == 400 else None,
        "code": _OPENAI_CODES.get(type(error)),
    }
    return status, orjson.dumps({"error": fields})


def error_response(error: Exception, path: str) -> Response:
    status, body = describe_error(error, path)
    headers = error.headers if isinstance(error, HTTPException) else None
    return Response(body, status, headers, "application/json")
