"""Makes the ASGI app that a user mounts in a service of their own."""

from collections.abc import Mapping

from starlette.applications import Starlette

from asyncnnfw import Generator, Session
from asyncnnfw.serve._http.app import build_app
from asyncnnfw.serve._limits import MAX_BODY_BYTES, Limits
from asyncnnfw.serve._repository import Repository


def create_app(
    sessions: Mapping[str, Session | Generator], *, max_body_bytes: int = MAX_BODY_BYTES
) -> Starlette:
    """An ASGI app that serves each session or generator as the model of that name.

    The caller opens and closes them. The mapping is read at each request, so a lifespan
    may fill it later. A body of more than ``max_body_bytes``, as sent or inflated, gets 413.
    """
    return build_app(Repository(sessions), Limits(max_body_bytes))


create_app.__module__ = "asyncnnfw.serve"
