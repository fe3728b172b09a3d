"""What a lone call of `asyncnnfw.sync` costs, beside a call of the engine's own binding."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator

from asyncnnfw import sync
from benchmarks.field import Settings
from benchmarks.harness import Row, check, medians
from benchmarks.runners import Arrays, litert_runner, onnxruntime_runner

MODELS = ("hello_world_float", "ad01_float", "mnist", "resnet8_float")
PAUSES = {"Back to back": 0.0, "After 2 ms of rest": 0.002}


def microseconds(
    run: Callable[[Arrays], object], request: Arrays, pause: float, seconds: float
) -> float:
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        run(request)
        times.append(time.perf_counter() - start)
        if pause:
            time.sleep(pause)
    return statistics.median(times) * 1e6


def blocking(settings: Settings) -> Iterator[Row]:
    """A lone blocking call, against the engine's own binding on one thread"""
    for model in MODELS:
        if not settings.wants("sync", model, 1):
            continue
        workload = settings.workload(model)
        path, request = workload.path, workload.requests[0]
        stock = onnxruntime_runner(path, 1) if path.suffix == ".onnx" else litert_runner(path)
        row = {"Model": f"`{model}`"}
        with sync.open_session(path) as session:
            for run in (session.run, stock):
                check(run(request), workload.expected[0])
            for heading, pause in PAUSES.items():
                trials = {
                    run: functools.partial(microseconds, run, request, pause, settings.seconds)
                    for run in (session.run, stock)
                }
                ours, theirs = medians(trials, settings.rounds).values()
                row[heading] = f"{ours:,.0f} µs against {theirs:,.0f}: {ours - theirs:+.0f} µs"
        yield row
