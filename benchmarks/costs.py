"""What a session costs when it is idle, crowded or backed up, and to import and to prove."""

import asyncio
import functools
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from support.onnx_models import build, node

import asyncnnfw
from asyncnnfw._models.readers import onnx
from asyncnnfw._proof.analysis import analyse
from benchmarks.field import Settings, field_for
from benchmarks.harness import Row, in_child, medians
from benchmarks.runners import Arrays
from benchmarks.workloads import MINILM, from_corpus, opened

# find_spec lets an editable install finish its rebuild before the clock starts.
TIME_IMPORT = """
import importlib.util, time, numpy
importlib.util.find_spec("asyncnnfw")
start = time.perf_counter()
import asyncnnfw
print(time.perf_counter() - start)
"""


def row(measure: str, result: str) -> Row:
    return {"Measure": measure, "Result": result}


def idle_share(path: Path, seconds: float) -> float:
    """The share of a core that this process uses after a burst of requests."""
    requests = from_corpus(path).requests

    async def run(session: asyncnnfw.Session) -> float:
        await asyncio.gather(*map(session.run, requests * 64))
        await asyncio.sleep(0.2)  # NumPy's BLAS threads spin for a while after they start.
        start = time.process_time()
        await asyncio.sleep(seconds)
        return (time.process_time() - start) / seconds

    with opened(path) as session:
        return asyncio.run(run(session))


def queueing_seconds(session: asyncnnfw.Session, requests: list[Arrays], depth: int) -> float:
    """The loop's CPU time to queue a request, with a priority and a deadline, behind others."""
    turns = enumerate(itertools.cycle(requests))
    tasks = []

    async def queue(count: int) -> float:
        for i, request in itertools.islice(turns, count):
            call = session.run(request, priority=i % 3, timeout=600 + i * 7 % 100)
            tasks.append(asyncio.create_task(call))
        start = time.thread_time()
        await asyncio.sleep(0)
        return (time.thread_time() - start) / count

    async def run() -> float:
        await queue(depth)
        # Small steps and their median keep the collector's passes out of the figure.
        return statistics.median([await queue(20) for _ in range(15)])

    return asyncio.run(run())  # It cancels the queued requests.


def chain_of_layers(count: int) -> bytes:
    """Each layer has five nodes: it folds heads into the batch, and unfolds them again."""
    nodes = []
    for i in range(count):
        nodes += [
            node("Shape", f"x{i}", f"shape{i}"),
            node("MatMul", f"x{i} weights", f"product{i}"),
            node("Reshape", f"product{i} heads", f"heads{i}"),
            node("Softmax", f"heads{i}", f"scores{i}"),
            node("Reshape", f"scores{i} shape{i}", f"x{i + 1}"),
        ]
    constants = {"weights": np.ones((16, 16), np.float32), "heads": [-1, 4]}
    return build(nodes, {"x0": ["n", 16]}, {f"x{count}": ["n", 16]}, constants)


def analysis_seconds(file: bytes) -> float:
    start = time.perf_counter()
    model = onnx.read(memoryview(file))
    shapes = [model.main.declared(name) or () for name in model.main.inputs]
    if not analyse(model, shapes, model.main.outputs, {}).proves:
        raise RuntimeError("the analysis must run to its end for its time to mean anything")
    return time.perf_counter() - start


def costs(settings: Settings) -> Iterator[Row]:
    """Other costs"""
    if settings.wants("idle"):
        share = in_child(idle_share, settings.model("ad01_float"), 4 * settings.seconds)
        yield row("CPU use of an idle session", f"{share:.3%}")

    if settings.wants("import"):
        command = [sys.executable, "-P", "-c", TIME_IMPORT]
        trial = {"": lambda: 1e3 * float(subprocess.check_output(command))}
        ms = medians(trial, settings.rounds)[""]
        yield row("`import asyncnnfw` after NumPy", f"{ms:.1f} ms")

    if settings.wants("analysis", MINILM):
        file = settings.workload(MINILM).path.read_bytes()
        seconds = medians({"": functools.partial(analysis_seconds, file)}, settings.rounds)[""]
        yield row("Reading MiniLM's graph and following its rows", f"{seconds * 1e3:.0f} ms")
        trials = {n: functools.partial(analysis_seconds, chain_of_layers(n)) for n in (200, 2_000)}
        short, long = medians(trials, settings.rounds).values()
        result = f"{long * 1e3:.0f} ms against {short * 1e3:.0f} ms: {long / short:.1f}x"
        yield row("The same for 10,000 nodes against 1,000", result)

    for model in ("hello_world_float", "ad01_float", "resnet8_float"):
        if settings.wants("crowd", model):
            with field_for(model, settings) as field:
                best = field.race({str(n): field.rates({"": field.ours}, n) for n in (128, 1280)})
            ratio = best["1280"].rate / best["128"].rate
            result = f"{best['1280']} against {best['128']}: {ratio:.2f}x"
            yield row(f"`{model}`, 1,280 callers against 128", result)

    if settings.wants("depth", MINILM):
        # A slow model on one worker keeps the queue deep, and leaves the loop a core.
        with field_for(MINILM, settings, workers=1, threads=1, max_queue=30_000) as field:
            cost = functools.partial(queueing_seconds, field.session, field.workload.requests)
            trials = {depth: functools.partial(cost, depth) for depth in (2_000, 20_000)}
            shallow, deep = medians(trials, settings.rounds).values()
        result = f"{deep * 1e6:.1f} µs against {shallow * 1e6:.1f} µs"
        measure = "Queueing a request behind 20,000 against 2,000"
        yield row(measure, result)
