"""What a compiled model saves: the time to open it, against the time to compile it.

    python -m benchmarks.compiling [MODEL ...]

It needs Qualcomm's NPU or its simulator (onnxruntime-qnn), and OpenVINO.
"""

import argparse
import asyncio
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from support.corpus import CORPUS

import asyncnnfw
from benchmarks import workloads
from benchmarks.harness import Row, WrongResultError, medians, print_table

TARGETS: dict[str, dict[str, Any]] = {
    "QNN": {"device": "npu", "engine": "onnxruntime", "engine_options": {"software_npu": True}},
    "OpenVINO, CPU": {"device": "cpu", "engine": "openvino"},
}
MODELS = {"mnist": lambda: workloads.from_corpus(CORPUS / "models" / "mnist.onnx")}
MODELS |= {name: workloads.LARGE[name] for name in (workloads.MINILM, workloads.RESNET)}


async def compiling(source: Path, path: Path, options: dict[str, Any]) -> float:
    start = time.perf_counter()
    await asyncnnfw.compile_model(source, path, **options)
    return time.perf_counter() - start


async def opening(path: Path, workload: workloads.Workload, options: dict[str, Any]) -> float:
    start = time.perf_counter()
    async with asyncnnfw.open_session(path, **options) as session:
        seconds = time.perf_counter() - start
        shortest = min(range(len(workload.expected)), key=lambda i: workload.requests[i][0].size)
        got = (await session.run(workload.requests[shortest]))[0]
    wanted = workload.expected[shortest][0]
    if not np.linalg.norm(got - wanted) <= 0.05 * np.linalg.norm(wanted):
        raise WrongResultError(f"{path} gives a wrong answer")
    return seconds


def rows(name: str, folder: Path, rounds: int) -> Iterator[Row]:
    workload, path = MODELS[name](), folder / "compiled"
    for target, options in TARGETS.items():
        steps = {
            "compile_model": partial(compiling, workload.path, path, options),
            "Opening the original": partial(opening, workload.path, workload, options),
            "Opening the result": partial(opening, path, workload, options),
        }
        trials = {step: lambda run=run: asyncio.run(run()) for step, run in steps.items()}
        seconds = medians(trials, rounds)
        yield {
            "Model": f"`{name}`",
            "For": target,
            **{step: f"{taken:.2f} s" for step, taken in seconds.items()},
            "Share of compiling": f"{seconds['Opening the result'] / seconds['compile_model']:.2f}",
        }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compiling", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=3, help="of each step (%(default)s)")
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"there is no model {min(unknown)!r}")
    with tempfile.TemporaryDirectory() as folder:
        names = args.models or ["mnist", workloads.MINILM]
        print_table("Compiling", (r for n in names for r in rows(n, Path(folder), args.rounds)))


if __name__ == "__main__":
    main()
