"""The commands. The docstring of each is its line in `asyncnnfw --help`."""

import asyncio
import contextlib
import dataclasses
import functools
import io
import math
import mmap
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import numpy as np

import asyncnnfw
from asyncnnfw import BatchPolicy, Session, TensorInfo
from asyncnnfw._cli import files
from asyncnnfw._cli.options import session_options
from asyncnnfw._cli.output import (
    batching_summary,
    print_json,
    print_line,
    print_table,
    progress,
    showing_progress,
)
from asyncnnfw._errors import needs_extra
from asyncnnfw._models.graph import Declared
from asyncnnfw._models.readers import onnx, ort
from asyncnnfw._models.source import is_ort
from asyncnnfw._runtime.jobs import Job, run_job
from asyncnnfw._tensors.made_up import made_up_requests
from asyncnnfw._tuning.measuring import measure


async def _open(args: Namespace) -> Session:
    """Reads the command's inputs into `args.request`, and gives them as an example too."""
    options = session_options(args)
    args.request = files.read_request(args.inputs) if getattr(args, "inputs", None) else None
    if args.request is not None:
        more: dict[str, Any] = {"examples": [*options.get("examples", ()), args.request]}
        # A request that cannot be an example may still run, and if not it gets its own error.
        with contextlib.suppress(asyncnnfw.InputError):
            return await asyncnnfw.open_session(args.model, **options | more)
    return await asyncnnfw.open_session(args.model, **options)


# What a model writes must not be able to drive the terminal.
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _in_session(
    body: Callable[[Namespace, Session], Coroutine[Any, Any, None]],
) -> Callable[[Namespace], None]:
    async def opened(args: Namespace) -> None:
        with showing_progress():
            session = await _open(args)
        async with session:
            await body(args, session)

    return functools.wraps(body)(lambda args: asyncio.run(opened(args)))


def _figures(requests_per_second: float, p50: float, p99: float) -> list[str]:
    if math.isnan(requests_per_second):
        return ["", "", ""]
    return [f"{requests_per_second:,.0f}", f"{p50 * 1e3:.3f}", f"{p99 * 1e3:.3f}"]


_FIGURES = ["Requests/s", "p50 (ms)", "p99 (ms)"]


def devices(args: Namespace) -> None:
    """List the engines and devices that are usable here, and why the others are not."""
    found = asyncnnfw.devices()
    if args.json:
        print_json(found)
        return
    print_table(
        ["Engine", "Device", "Usable", "Detail"],
        ([d.engine, d.device, "yes" if d.usable else "no", d.detail] for d in found),
    )


@_in_session
async def inspect(args: Namespace, session: Session) -> None:
    """Show a model's tensors, signatures and engine, and whether it batches."""
    if args.json:
        fields = ("engine", "signatures", "batching", "inputs", "optional_inputs", "outputs")
        print_json({field: getattr(session, field) for field in fields})
        return

    declared = _declared_shapes(args.model)

    def row(role: str, tensor: TensorInfo) -> list[object]:
        scale = tensor.scale and f"{tensor.scale:.9g}"
        shape = _shape_text(tensor, declared(tensor.name))
        return [role, tensor.name, tensor.dtype, shape, scale, tensor.zero_point]

    print_line(f"Engine: {session.engine}")
    print_line(f"Signatures: {', '.join(session.signatures) or 'none'}")
    print_line(f"Batching: {batching_summary(session)}")
    print()
    print_table(
        ["", "Name", "Type", "Shape", "Scale", "Zero point"],
        [row("input", t) for t in session.inputs]
        + [row("optional input", t) for t in session.optional_inputs]
        + [row("output", t) for t in session.outputs],
    )


@_in_session
async def run(args: Namespace, session: Session) -> None:
    """Run one request from .npy or .npz files."""
    if args.output:
        files.check_destination(args.output, len(session.outputs))
    outputs = await session.run(args.request)
    if args.output:
        files.write_outputs(args.output, outputs)
    if args.json:
        print_json(dict(outputs.items()))
        return
    print_table(
        ["Output", "Type", "Shape", "Values"],
        (
            [name, array.dtype, array.shape, np.array2string(array.ravel(), threshold=16)]
            for name, array in outputs.items()
        ),
    )


@_in_session
async def bench(args: Namespace, session: Session) -> None:
    """Measure throughput and latency at several numbers of callers."""
    if args.plot:
        with needs_extra("plot"):
            from asyncnnfw._tuning.plot import check_format, plot
        check_format(args.plot)
    requests: list[Any] = [args.request] if args.inputs else made_up_requests(session.inputs, 16)
    first, names = requests[0], [info.name for info in session.inputs]
    pairs = first.items() if isinstance(first, dict) else zip(names, first, strict=False)
    used = {name: array.shape for name, array in pairs}
    curve, sizes = {}, {}
    with progress() as bar:
        task = bar.add_task("Measuring", total=len(args.callers))
        for callers in args.callers:
            await measure(session.run, requests, callers, args.seconds / 10)  # to warm up
            before = session.stats().batch_size
            curve[callers] = await measure(session.run, requests, callers, args.seconds)
            after = session.stats().batch_size
            sizes[callers] = (after.total - before.total) / (after.count - before.count)
            bar.advance(task)
    if args.json:
        loads = [{"callers": n, **curve[n]._asdict(), "mean_batch_size": sizes[n]} for n in curve]
        about = {"engine": session.engine, "batching": session.batching}
        print_json(about | {"input_shapes": used, "loads": loads})
    else:
        print_line(f"Engine: {session.engine}")
        print_line(f"Batching: {batching_summary(session)}")
        listed = ", ".join(f"{name} {shape}" for name, shape in used.items())
        print_line(f"Inputs{'' if args.inputs else ', made up'}: {listed}")
        print()
        rows = ([n, *_figures(*load), f"{sizes[n]:.1f}"] for n, load in curve.items())
        print_table(["Callers", *_FIGURES, "Mean batch"], rows)
    if args.plot:
        plot({args.model: {session.engine: curve}}, args.plot)


def tune(args: Namespace) -> None:
    """Race the set-ups that this machine offers, and print the winner's options."""
    options = session_options(args)
    if args.inputs:
        options["examples"] = [*options.get("examples", ()), files.read_request(args.inputs)]
    race = asyncnnfw.tune(
        args.model,
        **options,
        budget=args.budget,
        max_p99=args.max_p99,
        callers=args.callers,
    )
    with progress() as bar:
        bar.add_task("Tuning", total=None)
        tuning = asyncio.run(race)

    if args.json:
        fields = ("trials", "options", "inconclusive")
        print_json({field: getattr(tuning, field) for field in fields})
    else:
        raced = [t for t in tuning.trials if not math.isnan(t.requests_per_second)]
        print_table(
            ["Options", "Callers", *_FIGURES],
            (
                [_code(t.options), t.callers, *_figures(t.requests_per_second, t.p50, t.p99)]
                for t in raced
            ),
        )
        if dropped := [[_code(t.options), t.dropped] for t in tuning.trials if t.dropped]:
            print()
            print_table(["Dropped", "Why"], dropped)
    if tuning.options is None:
        raise asyncnnfw.Error("every set-up was dropped; see the reasons, or raise --max-p99")
    if args.json:
        return
    print()
    if tuning.inconclusive:
        print_line(f"The result is inconclusive: {tuning.inconclusive} (--budget).")
    else:
        print_line(f"open_session({args.model!r}, {_code(tuning.options)})")


def _code(options: dict[str, Any]) -> str:
    """Writes the options as Python, leaving out a policy's defaults and the examples' values."""

    def code(name: str, value: object) -> str:
        if not isinstance(value, BatchPolicy):
            return "[...]" if name == "examples" else repr(value)
        given = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
        changed = {key: each for key, each in given.items() if each != getattr(BatchPolicy(), key)}
        return f"BatchPolicy({_code(changed)})"

    return ", ".join(f"{name}={code(name, value)}" for name, value in options.items())


def export(args: Namespace) -> None:
    """Fetch a Hugging Face model, and export it to ONNX if it has no such file."""
    from asyncnnfw._opening.repositories import resolved

    with showing_progress():
        if path := args.output:
            asyncio.run(asyncnnfw.export(args.model, path))
        elif (path := asyncio.run(run_job(lambda job: resolved(args.model, job)))) is args.model:
            raise asyncnnfw.InputError(f"{path!r} is no hf:// name or Hugging Face folder")
    if args.json:
        print_json({"path": str(path)})
    else:
        print_line(str(path))


def quantize(args: Namespace) -> None:
    """Write a model in int8, calibrated on example requests if there are any."""
    examples = [files.read_request([path]) for path in args.examples] or None
    with showing_progress():
        report = asyncio.run(
            asyncnnfw.quantize(args.model, args.output, examples=examples, max_error=args.max_error)
        )
    if args.json:
        print_json(report)
        return
    share = report.size / report.original_size
    print_line(f"Wrote {args.output}: {report.size:,} bytes, {share:.0%} of the original")
    print_line(f"Form: {report.form}")
    print()
    print_table(["Output", "Error"], ([name, f"{e:.2%}"] for name, e in report.errors.items()))


def compile(args: Namespace) -> None:
    """Write a device's compiled form of a model, which opens without compiling."""
    options = session_options(args)
    if len(devices := options.pop("device", ())) != 1:
        raise asyncnnfw.InputError("say which one device to compile for, such as --device npu")
    job = asyncnnfw.compile_model(args.model, args.output, device=devices[0], **options)
    with showing_progress():
        written = asyncio.run(job)
    if args.json:
        paths = {"path": str(written.path), "parts": str(written.parts)}
        print_json(dataclasses.asdict(written) | paths)
        return
    print_line(f"Wrote {written.path} and {written.parts}: {written.size:,} bytes")
    print_line(f"Engine: {written.engine}")
    for name, sizes in ("Batch sizes", written.batch_sizes), ("Lengths", written.lengths):
        if sizes:
            print_line(f"{name}: {', '.join(map(str, sizes))}")


def serve(args: Namespace) -> None:
    """Serve models over HTTP and gRPC, with the Open Inference Protocol."""
    with needs_extra("serve"):
        import uvloop

        from asyncnnfw._cli.log import logging_to_stderr
        from asyncnnfw._cli.server import run_server
    with logging_to_stderr(args.log_level):
        uvloop.run(run_server(args))


def generate(args: Namespace) -> None:
    """Print a language model's answer to a prompt, token by token."""
    asyncio.run(_generate(args))


async def _generate(args: Namespace) -> None:
    text = args.prompt
    if text == "-":
        text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    names = "max_tokens", "temperature", "top_k", "top_p", "seed", "stop"
    settings = {name: value for name in names if (value := getattr(args, name)) is not None}
    options = {
        name: getattr(args, name) for name in ("device", "precision", "threads", "isolation")
    }
    with showing_progress():
        generator = await asyncnnfw.open_generator(
            args.folder, max_streams=1, max_reuse_bytes=0, **options
        )
    async with generator:
        chat = [{"role": "system", "content": args.system}] if args.system else []
        is_chat = text and not args.raw and (chat or generator.has_chat_template)
        prompt = [*chat, {"role": "user", "content": text}] if is_chat else text
        if args.json:
            print_json(await generator.run(prompt, **settings))
            return
        on_terminal = sys.stdout.isatty()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        async with generator.stream(prompt, **settings) as tokens:
            async for token in tokens:
                shown = _CONTROL_CODES.sub("", token.text) if on_terminal else token.text
                print(shown, end="", flush=True)
        print()


def _declared_shapes(path: str) -> Callable[[str], Declared | None]:
    """Finds the names that an ONNX file gives its dynamic axes."""
    from asyncnnfw._opening.repositories import resolved

    # Any other file raises errors of a dozen unrelated types.
    with contextlib.suppress(Exception), Path(resolved(path, Job())).open("rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        read = ort.read if is_ort(data) else onnx.read
        return read(data).main.declared
    return lambda _: None


def _shape_text(tensor: TensorInfo, declared: Declared | None) -> str:
    if tensor.shape is None:
        return "any"
    if not tensor.shape or declared is None or len(declared) != len(tensor.shape):
        return str(tensor.shape)
    pairs = zip(tensor.shape, declared, strict=True)
    sizes = [name if size is None and isinstance(name, str) else str(size) for size, name in pairs]
    return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"
