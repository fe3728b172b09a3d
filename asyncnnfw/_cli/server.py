"""The `serve` command: a socket, the sessions, and the signals that reload and stop them."""

import signal
import socket
import sys
from argparse import Namespace
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
import uvicorn

from asyncnnfw import Error, InputError, Session, open_session
from asyncnnfw._cli.files import split_name
from asyncnnfw._cli.options import session_options
from asyncnnfw._cli.output import print_error, print_json, print_line
from asyncnnfw.serve._app import MAX_BODY_BYTES, create_app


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
        config = uvicorn.Config(
            create_app(sessions, max_body_bytes=args.max_body_bytes or MAX_BODY_BYTES),
            log_level="warning",
            timeout_graceful_shutdown=args.drain_seconds,
        )
        server = uvicorn.Server(config)
        # After draining, uvicorn raises the signal again for the handler that it found. The
        # default one would end the process before the sessions close.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)

        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        if args.json:
            print_json({"url": url, "models": list(sessions)})
        else:
            print_line(f"Serving {', '.join(sessions)} at {url}")

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_reload_on, hangups, sessions, paths)
            await server.serve([listener])
            tasks.cancel_scope.cancel()
        for session in sessions.values():
            await session.aclose(drain=False)  # What is still queued has lost its client.
