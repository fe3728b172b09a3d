"""The types of flags, and the flags that stand for options of open_session."""

import contextlib
import json
import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any, get_args

from asyncnnfw import BatchPolicy, InputError
from asyncnnfw._cli.files import read_request
from asyncnnfw._options import Isolation


def _ranged(kind: type[float], least: float, most: float, wanted: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= (value := kind(text)) <= most:
                return value
        raise ArgumentTypeError(f"expected {wanted}, got {text!r}")

    return parse


count = _ranged(int, 1, math.inf, "a whole number from 1 up")
seconds = _ranged(float, 0, 1e9, "a number of seconds")
wait = _ranged(float, 1e-3, 1e9, "a number of seconds above 0")
port = _ranged(int, 0, 65535, "a port from 0 to 65535")


def counts(text: str) -> list[float]:
    return [count(part) for part in text.split(",")]


def _literal(text: str) -> object:
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return text


def _setting(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    return key, _literal(value)


def _axis(text: str) -> tuple[str, int | None]:
    name, _, axis = text.rpartition("=")
    try:
        return name, None if name and axis.lower() == "none" else int(axis)
    except ValueError:
        raise ArgumentTypeError(f"expected AXIS, NAME=AXIS or NAME=none, got {text!r}") from None


def _axes(flags: list[tuple[str, int | None]] | None) -> int | dict[str, int | None] | None:
    axes = dict(flags or ())
    if "" in axes and len(axes) > 1:
        raise InputError("give --axis once for all tensors, or each time with a name")
    return axes.get("", axes or None)


def size_of(text: str) -> int | range | None:
    """Reads a number, "n", or a range such as "1..512". Raises ValueError for anything else."""
    least, dots, most = text.partition("..")
    return None if text == "n" else range(int(least), int(most) + 1) if dots else int(text)


def _input_shape(text: str) -> tuple[str, list[int | range | None]]:
    name, equals, sizes = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if equals:
            return name, [size_of(part) for part in sizes.split(",") if part]
    raise ArgumentTypeError(f"expected such as image=1,3,224,224 or ids=n,1..512, got {text!r}")


def add_session_options(command: ArgumentParser) -> None:
    add = command.add_argument_group("session options").add_argument

    def repeated(flag: str, metavar: str | None, text: str, **more: Any) -> None:
        add(flag, action="append", metavar=metavar, help=f"{text}; may be repeated", **more)

    add("--engine", help="onert, litert, onnxruntime, openvino, armnn or torch; chosen by default")
    repeated("--device", None, "cpu (the default), gpu, npu or gpu:1")
    add("--workers", type=count, metavar="N", help="replicas on each device")
    add("--threads", type=count, metavar="N", help="engine threads for each worker")
    add("--no-batching", action="store_const", const=False, dest="batching", help="run singly")
    add("--max-batch-size", type=count, metavar="ROWS", help="the largest batch")
    add("--max-delay", type=seconds, metavar="SECONDS", help="time that a batch may wait to fill")
    add("--pad", type=_literal, metavar="VALUE", help="fill value that lets lengths share a batch")
    verify = "test: batch a model that is not proved, if it passes a trial"
    add("--verify", choices=("proof", "test"), help=verify)
    axis = "the batch axis, or one tensor's; NAME=none for a shared input"
    repeated("--axis", "[NAME=]AXIS", axis, type=_axis)
    repeated("--example", "FILE", "a request to verify batching with, as a .npz or a lone .npy")
    add("--max-queue", type=count, metavar="N", help="requests that may wait for a worker")
    add("--signature", metavar="NAME", help="the default is the file's first")
    repeated("--select-output", "NAME", "compute only the outputs that are named")
    shape = "an input's shape, such as n,3,224,224 or n,1..512"
    repeated("--input-shape", "NAME=SIZES", shape, type=_input_shape)
    add("--float-io", action="store_const", const=True, help="floats in and out if quantized")
    add("--isolation", choices=get_args(Isolation), help="thread: in this process, with no guard")
    add("--max-run-seconds", type=float, metavar="SECONDS", help="end a longer run (serve: 60)")
    setting = "a setting of the engine that --engine names"
    repeated("--engine-option", "KEY=VALUE", setting, type=_setting)


def session_options(args: Namespace) -> dict[str, Any]:

    def given(**values: Any) -> dict[str, Any]:
        return {name: value for name, value in values.items() if value is not None}

    policy = given(
        max_size=args.max_batch_size,
        max_delay=args.max_delay,
        pad=args.pad,
        axis=_axes(args.axis),
        verify=args.verify,
    )
    if policy and args.batching is False:
        raise InputError(
            "--no-batching rules out --max-batch-size, --max-delay, --pad, --verify and --axis"
        )
    return given(
        engine=args.engine,
        device=args.device,
        workers=args.workers,
        threads=args.threads,
        batching=BatchPolicy(**policy) if policy else args.batching,
        examples=args.example and [read_request([path]) for path in args.example],
        max_queue=args.max_queue,
        signature=args.signature,
        outputs=args.select_output,
        input_shapes=args.input_shape and dict(args.input_shape),
        float_io=args.float_io,
        isolation=args.isolation,
        max_run_seconds=args.max_run_seconds,
        engine_options=args.engine_option and dict(args.engine_option),
    )
