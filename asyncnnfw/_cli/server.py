"""The `serve` command: a socket, the sessions, and the signals that reload and stop them."""

import asyncio
import dataclasses
import os
import signal
import socket
import sys
from argparse import Namespace
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path

import anyio

from asyncnnfw import Error, InputError, Session, open_session
from asyncnnfw._cli.files import split_name
from asyncnnfw._cli.options import session_options
from asyncnnfw._cli.output import print_error, print_json, print_line
from asyncnnfw.serve._http.server import HttpServer, tls_context
from asyncnnfw.serve._limits import Limits
from asyncnnfw.serve._repository import Repository


def _named(models: Sequence[str]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for given, path in map(split_name, models):
        name = path.absolute().stem if given is None else given
        if name in ("", ".", "..") or "/" in name:
            raise InputError(f"{name!r} cannot name a model in a URL; give NAME=PATH with no '/'")
        if name in paths:
            raise InputError(f"two models are named {name!r}; tell them apart with NAME=PATH")
        paths[name] = path
    return paths


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family)


async def _reload_on(
    hangups: AsyncIterator[int], sessions: Mapping[str, Session], paths: Mapping[str, Path]
) -> None:
    async for _ in hangups:
        for name, session in sessions.items():
            try:
                await session.reload(paths[name])
            except Error as error:
                print_error(f"{name} keeps its old model: {error}")
            else:
                print(f"Reloaded {name}", file=sys.stderr, flush=True)


async def run_server(args: Namespace) -> None:
    paths, options = _named(args.models), session_options(args)
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Limits)}
    limits = Limits(**{name: value for name, value in given.items() if value is not None})
    if args.ssl_keyfile and not args.ssl_certfile:
        raise InputError("--ssl-keyfile needs --ssl-certfile")
    tls = tls_context(args.ssl_certfile, args.ssl_keyfile) if args.ssl_certfile else None
    if os.environ.get("ASYNCNNFW_TOKEN") == "":
        raise InputError("ASYNCNNFW_TOKEN is empty; set it to a secret, or unset it")
    async with AsyncExitStack() as stack:
        # Both come before the slow part: a taken port fails at once, and SIGHUP cannot kill us.
        listener = stack.enter_context(_listen(args.host, args.port))
        hangups = stack.enter_context(anyio.open_signal_receiver(signal.SIGHUP))
        sessions = {
            name: await stack.enter_async_context(
                open_session(path, overflow=args.overflow, **options)
            )
            for name, path in paths.items()
        }
        server = HttpServer(
            Repository(sessions),
            listener,
            limits,
            tls=tls,
            token=os.environb.get(b"ASYNCNNFW_TOKEN"),
            drain_seconds=args.drain_seconds,
        )
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, server.stop)

        host, port = listener.getsockname()[:2]
        scheme = "https" if tls else "http"
        url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
        if args.json:
            print_json({"url": url, "models": list(sessions)})
        else:
            print_line(f"Serving {', '.join(sessions)} at {url}")

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_reload_on, hangups, sessions, paths)
            await server.serve()
            tasks.cancel_scope.cancel()
        for session in sessions.values():
            await session.aclose(drain=False)  # What is still queued has lost its client.
