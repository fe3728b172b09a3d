from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn, get_args

from asyncnnfw._cli import commands
from asyncnnfw._cli.options import add_session_options, count, counts, port, seconds, wait
from asyncnnfw._cli.output import print_error
from asyncnnfw._options import Isolation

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

    _add_generation_arguments(command(commands.generate, session=False))

    add = command(commands.export, session=False)
    add("model", metavar="MODEL", help="an hf:// name or a Hugging Face folder")
    add("-o", "--output", type=Path, metavar="FILE", help="by default, only the cache is filled")

    add = command(commands.quantize, session=False)
    add("model", metavar="MODEL", help="a float ONNX or TFLite file, or an hf:// name")
    add("examples", nargs="*", metavar="EXAMPLE", help="a real request, as a .npz or a lone .npy")
    add("--max-error", type=float, default=0.25, metavar="SHARE", help="or inf (%(default)s)")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the model to write")

    add = command(commands.compile)
    add("model", metavar="MODEL")
    add("-o", "--output", required=True, metavar="FILE", help="FILE.parts is written beside it")

    _add_server_arguments(command(commands.serve))

    # Only a parser without subcommands can take inputs that come after flags.
    if not argv or argv[0] not in subparsers.choices:
        return root.parse_args(argv)
    parser = subparsers.choices[argv[0]]
    args: Namespace = parser.parse_intermixed_args(argv[1:])
    if args.command is commands.serve and not (args.models or args.config):
        parser.error("give a MODEL, or --config")
    if args.command is commands.generate and args.raw and args.system:
        parser.error("--raw uses no chat template, so it cannot take --system")
    return args


def _add_generation_arguments(add: Callable[..., object]) -> None:
    add("folder", metavar="MODEL", help="a language model's folder or hf:// name")
    add("prompt", metavar="PROMPT", help="a user's message; - is standard input")
    add("--raw", action="store_true", help="continue the prompt, even if the model can chat")
    add("--system", metavar="TEXT", help="a system message")
    add("--max-tokens", type=count, metavar="N", help="at most (256)")
    add("--temperature", type=float, metavar="T", help="0 takes the likeliest token (0)")
    add("--top-k", type=count, metavar="N", help="sample among so many tokens")
    add("--top-p", type=float, metavar="P", help="sample among this much of the probability")
    add("--seed", type=int, metavar="N", help="random by default")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--isolation", choices=get_args(Isolation), default="auto", help="where the engine runs")
    add("--device", default="cpu", help="cpu or gpu (%(default)s)")
    add("--precision", default="float32", help="float32 or int8 (%(default)s)")
    add("--threads", type=count, metavar="N", help="all the CPUs by default")


def _add_server_arguments(add: Callable[..., object]) -> None:
    add("models", nargs="*", metavar="MODEL", help="a PATH or an hf:// name, or NAME=PATH")
    add("--config", type=Path, metavar="FILE", help="TOML: models of any kind, and functions")
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=port, default=8000, help="0 picks a free one (%(default)s)")
    add("--grpc-port", type=port, metavar="PORT", help="serve gRPC too; 0 picks a free port")
    add("--ssl-certfile", type=Path, metavar="FILE", help="serve both protocols over TLS")
    add("--ssl-keyfile", type=Path, metavar="FILE", help="if the key is not in the first file")
    add(
        "--overflow",
        choices=["reject", "wait"],
        default="reject",
        help="with a full queue, answer 503 or hold the request (%(default)s)",
    )
    add(
        "--log-level",
        type=str.lower,
        choices=["debug", "info", "warning", "error", "critical"],
        default="warning",
        help="info adds an access log; error leaves out the requests that get 4xx (%(default)s)",
    )
    for flag, default, text in (
        ("--max-body-bytes", None, "answer 413 to a larger body (64 MiB)"),
        ("--max-reply-bytes", None, "answer 413 in place of a larger reply (256 MiB)"),
        ("--max-held-bytes", None, "for all bodies and replies together (512 MiB)"),
        ("--max-header-bytes", None, "answer 431 to a longer URL and headers (64 KiB)"),
        ("--max-connections", None, "past this, idle ones give way (4096, if descriptors allow)"),
        ("--max-grpc-streams", 1024, "past this, idle ones give way (%(default)s)"),
        ("--max-sequences", 1024, "that each model keeps the state of (%(default)s)"),
        ("--drain-seconds", 30, "time that requests get to finish after SIGTERM (%(default)s)"),
    ):
        add(flag, type=count, default=default, metavar="N", help=text)
    add("--read-timeout", type=wait, metavar="SECONDS", help="for a request that stalls (30)")
    add(
        "--sequence-idle-seconds",
        type=wait,
        default=60,
        metavar="SECONDS",
        help="after which a sequence loses its state (%(default)s)",
    )
