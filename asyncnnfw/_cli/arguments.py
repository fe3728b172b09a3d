"""The commands' arguments."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from asyncnnfw._cli import commands
from asyncnnfw._cli.options import add_session_options, count, counts, port, seconds
from asyncnnfw._cli.output import print_error

_INPUT_HELP = "FILE.npy in the model's order, NAME=FILE.npy or FILE.npz; - is standard input"


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print_error(f"{message} (see `{self.prog} --help`)")
        self.exit(2)


def parse(argv: Sequence[str]) -> Namespace:
    root = _Parser("asyncnnfw", description="Inspect, run, measure and serve models.")
    root.add_argument("--version", action="version", version=f"asyncnnfw {version('asyncnnfw')}")
    subparsers = root.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Callable[..., Any], session: bool = True) -> Callable[..., object]:
        summary = function.__doc__
        added = subparsers.add_parser(function.__name__, help=summary, description=summary)
        added.set_defaults(command=function)
        added.add_argument("--json", action="store_true", help="print JSON, not tables")
        if session:
            add_session_options(added)
        return added.add_argument

    command(commands.devices, session=False)

    add = command(commands.inspect)
    add("model", metavar="MODEL")

    add = command(commands.run)
    add("model", metavar="MODEL")
    add("inputs", nargs="+", metavar="INPUT", help=_INPUT_HELP)
    add("-o", "--output", type=Path, metavar="FILE", help="a .npz, or a .npy for a lone output")

    add = command(commands.bench)
    add("model", metavar="MODEL")
    add("inputs", nargs="*", metavar="INPUT", help=f"{_INPUT_HELP}; made up by default")
    add(
        "--callers",
        type=counts,
        default="1,4,16,64,256",
        metavar="N,N,...",
        help="the numbers of concurrent callers (%(default)s)",
    )
    add("--seconds", type=seconds, default=1.0, help="for each number of callers (%(default)s)")
    add("--plot", type=Path, metavar="FILE", help="draw latency against throughput")

    add = command(commands.tune)
    add("model", metavar="MODEL")
    add("inputs", nargs="*", metavar="INPUT", help=f"{_INPUT_HELP}; made up by default")
    add("--budget", type=seconds, default=10.0, metavar="SECONDS", help="in all (%(default)s)")
    add("--callers", type=count, default=128, metavar="N", help="at most (%(default)s)")
    add("--max-p99", type=seconds, metavar="SECONDS", help="the slowest p99 that may win")

    add = command(commands.serve)
    add("models", nargs="+", metavar="MODEL", help="PATH, named by its stem, or NAME=PATH")
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=port, default=8000, help="0 picks a free one (%(default)s)")
    add(
        "--overflow",
        choices=["reject", "wait"],
        default="reject",
        help="with a full queue, answer 503 or hold the request (%(default)s)",
    )
    add("--max-body-bytes", type=count, metavar="N", help="answer 413 to a larger body (64 MiB)")
    for flag, text in {
        "--max-reply-bytes": "answer 413 rather than send more (256 MiB)",
        "--max-held-bytes": "answer 503 once all bodies and replies take this much (512 MiB)",
        "--max-header-bytes": "answer 431 to a longer URL and headers (64 KiB)",
        "--max-connections": "past this, idle connections give way (4096, if descriptors allow)",
    }.items():
        add(flag, type=count, metavar="N", help=text)
    add("--read-timeout", type=float, metavar="SECONDS", help="end a client that stalls (30)")
    add("--ssl-certfile", metavar="FILE", help="serve over TLS, with this PEM chain")
    add("--ssl-keyfile", metavar="FILE", help="its key, if that is not in the same file")
    add(
        "--drain-seconds",
        type=count,
        default=30,
        metavar="N",
        help="time that requests get to finish after SIGTERM (%(default)s)",
    )
    # Only a parser without subcommands can take inputs that come after flags.
    if argv and argv[0] in subparsers.choices:
        return subparsers.choices[argv[0]].parse_intermixed_args(argv[1:])
    return root.parse_args(argv)
