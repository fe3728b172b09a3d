import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from asyncnnfw import Embedder, Generator, Reranker
from asyncnnfw._cli.log import stderr
from asyncnnfw._cli.output import batching_summary, print_error, print_json, print_line
from asyncnnfw.serve._functions import Function
from asyncnnfw.serve._loader import Change
from asyncnnfw.serve._models import engine_of
from asyncnnfw.serve._repository import Repository


@contextmanager
def _if_anyone_reads() -> Iterator[None]:
    """A server outlives its terminal, and a script that reads only its first line."""
    try:
        yield
    except OSError:
        # What is left in the buffer would fail again at exit, and so would a function's `print`.
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def _summary(repository: Repository, name: str) -> str:
    served = repository.served[name]
    if isinstance(served, Function):
        return "a function"
    place = "a worker process" if served.isolation == "process" else "this process"
    if isinstance(served, Generator):
        where = f"{engine_of(served)} on {served.device}, in {place}"
        return f"a generator, {where}; batching: {batching_summary(served)}"
    devices = ", ".join(served.stats().devices)
    kinds: dict[type, str] = {Embedder: "an embedder, ", Reranker: "a reranker, "}
    kind = kinds.get(type(served), "")
    return f"{kind}{served.engine} on {devices}, in {place}; batching: {batching_summary(served)}"


@_if_anyone_reads()
def report_start(addresses: Mapping[str, str], repository: Repository, as_json: bool) -> None:
    summaries = {name: _summary(repository, name) for name in repository.served}
    if as_json:
        print_json({**addresses, "models": list(summaries), "summaries": summaries})
        return
    # Scripts take the URL from the end of the first line.
    print_line(f"Serving {', '.join(summaries)} at {addresses['url']}")
    if "grpc" in addresses:
        print_line(f"gRPC is at {addresses['grpc']}")
    for name, summary in summaries.items():
        print_line(f"{name}: {summary}")


def report_bad_config(error: Exception) -> None:
    print_error(f"nothing was reloaded: {error}", stderr)


def report_change(repository: Repository, change: Change) -> None:
    name, kind, error = change
    if error:
        print_error(
            f"{name} {'is not added' if kind == 'Added' else 'keeps its old model'}: {error}",
            stderr,
        )
        return
    print_line(f"{kind} {name}", stderr)
    if kind != "Removed":
        print_line(f"{name}: {_summary(repository, name)}", stderr)


def report_reload(changes: Sequence[Change]) -> None:
    failed = sum(change.error is not None for change in changes)
    print_line(f"The reload is over: {len(changes) - failed} changed, {failed} failed", stderr)
