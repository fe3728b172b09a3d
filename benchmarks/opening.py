"""The time and the memory that it takes to get a first answer, each in a fresh process."""

import asyncio
import functools
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from support import onnx_models

import asyncnnfw
from benchmarks.field import Settings
from benchmarks.harness import Row, in_child, interleave, medians
from benchmarks.memory import megabytes
from benchmarks.runners import Arrays, onnxruntime_runner
from benchmarks.workloads import MINILM, RESNET

WIDTH, DEPTH = 4096, 15  # Dense layers of 1 GB in all.


def ours(path: Path, request: Arrays) -> float:
    async def answer() -> float:
        start = time.perf_counter()
        async with asyncnnfw.open_session(path) as session:
            await session.run(request)
            return time.perf_counter() - start

    return asyncio.run(answer())


def stock(path: Path, request: Arrays) -> float:
    import onnxruntime  # noqa: F401 (Loading the library stays off its clock, and not off ours.)

    start = time.perf_counter()
    run = onnxruntime_runner(path)
    run(request)
    return time.perf_counter() - start


def peak_megabytes(answer: Callable[[Path, Arrays], float], path: Path) -> float:
    def watch() -> float:
        peak = 0.0
        while not done.wait(0.01):
            peak = max(peak, megabytes())
        return peak

    done = threading.Event()
    with ThreadPoolExecutor(1) as watcher:
        peak = watcher.submit(watch)
        try:
            answer(path, [np.ones((1, WIDTH), np.float32)])
        finally:
            done.set()
        return peak.result()


def write_large_model(path: Path) -> None:
    path.write_bytes(onnx_models.dense(WIDTH, DEPTH))


def row(measure: str, own: float, peer: float, unit: str) -> Row:
    peers = f"{peer:.2f} {unit}: {own / peer:.2f}x"
    return {"Measure": measure, "asyncnnfw": f"{own:.2f} {unit}", "ONNX Runtime": peers}


def opening(settings: Settings) -> Iterator[Row]:
    """Opening, against ONNX Runtime's own binding. Less is better."""
    for model in MINILM, RESNET:
        if settings.wants("opening", model):
            workload = settings.workload(model)
            arguments = workload.path, workload.requests[0]
            trials = {each: functools.partial(in_child, each, *arguments) for each in (ours, stock)}
            seconds = medians(trials, settings.rounds)
            yield row(f"`{model}`, to the first answer", seconds[ours], seconds[stock], "s")

    if settings.wants("opening", "gigabyte"):
        with tempfile.TemporaryDirectory() as folder:
            in_child(write_large_model, path := Path(folder, "large.onnx"))
            peaks = {
                each: functools.partial(in_child, peak_megabytes, each, path)
                for each in (ours, stock)
            }
            own, peer = map(statistics.median, interleave(peaks, min(settings.rounds, 3)).values())
        yield row("Peak memory for a model of 1 GB, all processes", own / 1e3, peer / 1e3, "GB")
