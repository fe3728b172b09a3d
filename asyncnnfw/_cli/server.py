"""Runs the `serve` command, which opens ports, loads models, and reloads or stops on signals."""

import dataclasses
import functools
import os
import signal
import socket
from argparse import Namespace
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Protocol

import anyio

from asyncnnfw import InputError
from asyncnnfw._cli.config import read_specs
from asyncnnfw._cli.options import session_options
from asyncnnfw._cli.output import showing_progress
from asyncnnfw._cli.reports import report_bad_config, report_change, report_reload, report_start
from asyncnnfw._errors import needs_extra
from asyncnnfw._options import SERVER_RUN_SECONDS
from asyncnnfw._runtime.threads import in_thread
from asyncnnfw.serve._http.server import MAX_CONNECTIONS, HttpServer, connection_limit, tls_context
from asyncnnfw.serve._limits import Limits
from asyncnnfw.serve._loader import Loader, open_loader
from asyncnnfw.serve._models import Servable
from asyncnnfw.serve._repository import Repository
from asyncnnfw.serve._specs import Spec

TOKEN_VARIABLE = "ASYNCNNFW_TOKEN"


class _Server(Protocol):
    async def serve(self) -> None: ...

    def stop(self) -> None:
        """Lets requests finish, and then `serve` returns. A second call does not wait for them."""


async def run_server(args: Namespace) -> None:
    flags = {"overflow": args.overflow, "max_run_seconds": SERVER_RUN_SECONDS}
    flags |= session_options(args)
    specs = read_specs(args.models, args.config, flags)
    # The arguments are read once, because a folder that has gone would get another name.
    given = {name: spec for name, spec in specs.items() if not spec.where}
    read = functools.partial(read_specs, [], args.config, flags, given)
    served: dict[str, Servable] = {}
    repository = Repository(
        served, max_sequences=args.max_sequences, sequence_idle_seconds=args.sequence_idle_seconds
    )
    repository.starting, repository.loading = True, list(specs)

    async def load(loader: Loader) -> None:
        with showing_progress():
            await loader.start(specs)
        report_start(addresses, repository, args.json)
        async for _ in hangups:
            await _reload(loader, repository, read)

    # All of these come before the slow part: a taken port fails at once, health checks are
    # answered, and SIGHUP cannot kill us.
    with (
        _listen(args.host, args.port) as listener,
        anyio.open_signal_receiver(signal.SIGHUP) as hangups,
        anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as stops,
    ):
        servers, addresses = _servers(args, repository, listener)
        try:
            async with open_loader(repository, served) as loader:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(_serve, servers, tasks.cancel_scope.cancel)
                    async with anyio.create_task_group() as loading:
                        loading.start_soon(load, loader)
                        await anext(stops)
                        loading.cancel_scope.cancel()
                    await _stop(servers, stops)
        except ExceptionGroup as errors:
            raise _first(errors) from None


def _first(error: Exception) -> Exception:
    return _first(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family)


def _token() -> bytes | None:
    if TOKEN_VARIABLE not in os.environ:
        return None
    token = os.environ[TOKEN_VARIABLE].strip()
    if not (token and token.isascii() and token.isprintable()):
        raise InputError(
            f"{TOKEN_VARIABLE} must be one or more printable ASCII characters; "
            "to serve with no token, unset it"
        )
    return token.encode()


def _servers(
    args: Namespace, repository: Repository, listener: socket.socket
) -> tuple[list[_Server], dict[str, str]]:
    """Returns the servers and their addresses, with HTTP's as "url" and gRPC's as "grpc"."""
    if args.ssl_keyfile and not args.ssl_certfile:
        raise InputError("--ssl-keyfile needs --ssl-certfile")
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Limits)}
    limits = Limits(**{name: value for name, value in given.items() if value is not None})
    tls, token = args.ssl_certfile and tls_context(args.ssl_certfile, args.ssl_keyfile), _token()
    host, port = listener.getsockname()[:2]
    host = f"[{host}]" if ":" in host else host
    addresses = {"url": f"{'https' if tls else 'http'}://{host}:{port}"}
    servers: list[_Server] = []
    if args.grpc_port is not None:
        with needs_extra("grpc"):
            from asyncnnfw.serve._grpc.relay import DESCRIPTORS
            from asyncnnfw.serve._grpc.server import GrpcServer
        # Each protocol gets half of the descriptors, so that neither can starve the other.
        wanted = limits.max_connections or MAX_CONNECTIONS
        half = connection_limit(2 * DESCRIPTORS * wanted) // 2
        limits = dataclasses.replace(limits, max_connections=min(wanted, half))
        try:
            grpc_listener = _listen(listener.getsockname()[0], args.grpc_port)
        except OSError as error:
            raise InputError(f"gRPC cannot listen on {host}:{args.grpc_port}: {error}") from None
        addresses["grpc"] = f"{host}:{grpc_listener.getsockname()[1]}"
        grpc = GrpcServer(
            repository,
            grpc_listener,
            dataclasses.replace(limits, max_connections=max(1, half // DESCRIPTORS)),
            tls=tls and tls_context(args.ssl_certfile, args.ssl_keyfile),
            token=token,
            drain_seconds=args.drain_seconds,
            max_streams=args.max_grpc_streams,
        )
        servers.append(grpc)
    http = HttpServer(
        repository, listener, limits, tls=tls, token=token, drain_seconds=args.drain_seconds
    )
    return [http, *servers], addresses


async def _serve(servers: Sequence[_Server], then: Callable[[], object]) -> None:
    async with anyio.create_task_group() as tasks:
        for server in servers:
            tasks.start_soon(server.serve)
    then()


async def _stop(servers: Sequence[_Server], further_signals: AsyncIterator[int]) -> None:
    while True:
        for server in servers:
            server.stop()
        await anext(further_signals)


async def _reload(
    loader: Loader, repository: Repository, read: Callable[[], Mapping[str, Spec]]
) -> None:
    try:
        specs = await in_thread(read)
    except Exception as error:  # No file may end a server that is reloading.
        repository.reloads["", "failed"] += 1
        report_bad_config(error)
    else:
        report_reload(await loader.update(specs, functools.partial(report_change, repository)))
