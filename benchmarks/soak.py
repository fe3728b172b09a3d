"""A long run of mixed traffic, then many opens and closes, watching what the process holds.

    python -m benchmarks.soak
    python -m benchmarks.soak --isolation thread

It exits with an error if a result is wrong or lost, or if memory, threads, descriptors or worker
processes grow after warm-up. The models are the tests' own. With isolation, some requests to one
more session crash its engine, and worker processes of every session are killed at random.
"""

import argparse
import asyncio
import collections
import contextlib
import gc
import itertools
import random
import sys

import numpy as np
import psutil
from support import marks, onnx_models, tflite_models
from support.crashes import DEADLY, fragile
from support.dense_reference import dense_reference

import asyncnnfw
from benchmarks.harness import Row, WrongResultError, print_table

STAGES = 10
WARM_UP = 2  # Stages.
ALLOWED_GROWTH_MB = 16
ALLOWED_THREADS = 6  # OpenVINO starts and ends some of its own as models come and go.
CALLERS = 96
# In each stage. Memory takes about ten reloads to level off, so warm-up must hold that many.
RELOADS = 5
KILLS = 5  # In each stage of each isolated session.
CRASHING = "onnxruntime, with crashes"


Holdings = tuple[float, int, int, int]


def workers() -> list[psutil.Process]:
    return psutil.Process().children()


def holdings() -> Holdings:
    gc.collect()
    process = psutil.Process()
    memory = process.memory_info().rss / 2**20
    return memory, process.num_threads(), process.num_fds(), len(workers())


def report(title: str, unit: str, stages: list[tuple[int, Holdings]]) -> bool:
    rows: list[Row] = [
        {unit: f"{done:,}", "MB": f"{memory:.1f}"}
        | dict(zip(("threads", "descriptors", "processes"), map(str, counts), strict=True))
        for done, (memory, *counts) in stages
    ]
    print_table(title, rows)
    growth = np.subtract(stages[-1][1], np.max([held for _, held in stages[:WARM_UP]], axis=0))
    return bool((growth <= (ALLOWED_GROWTH_MB, ALLOWED_THREADS, 0, 0)).all())


class Traffic:
    """Requests with known answers, for one session. None is the answer of one that must fail."""

    def __init__(self, engine: str, isolation: str) -> None:
        self.name, self.isolated = engine, isolation == "process"
        self.options: dict[str, object] = {
            "engine": engine,
            "max_queue": 16,
            "isolation": isolation,
        }
        self.ends: collections.Counter[str] = collections.Counter()
        generator = np.random.default_rng(0)
        rows = generator.choice([1] * 12 + [2, 3, 9, 70], 2000)
        if engine == "onnxruntime":
            self.model = onnx_models.embedding()
            self.options["batching"] = asyncnnfw.BatchPolicy(pad=0)
            table = onnx_models.TABLE
            requests = [
                generator.integers(0, len(table), (n, random.randint(1, 300))) for n in rows
            ]
            self.cases = [(ids, table[ids]) for ids in requests]
            self.cases += [(ids + len(table), None) for ids in requests[:60]]
        else:
            self.model = tflite_models.dense()
            requests = [generator.standard_normal((n, 16), random.choice("ffd")) for n in rows]
            self.cases = [(x, dense_reference(x)) for x in requests]
        if engine == CRASHING:
            self.model, self.options["engine"] = fragile(onnx_models.dense()), "onnxruntime"
            for n in (1, 70):  # The second is split, and only its last part crashes.
                self.cases.append((np.vstack([np.ones((n - 1, 16)), DEADLY.repeat(16, 1)]), None))

    async def send(self, session: asyncnnfw.Session) -> None:
        request, expected = random.choice(self.cases)
        luck = random.random()
        timeout = luck / 50 if luck < 0.05 else None
        try:
            async with asyncio.timeout((1 - luck) / 50 if luck > 0.95 else None):
                (y,) = await session.run(request, timeout=timeout, priority=random.randrange(3))
        except asyncnnfw.DeadlineError:
            self.ends["expired"] += 1
        except TimeoutError:
            self.ends["cancelled"] += 1
        except asyncnnfw.InferenceError as error:
            crashed = "SIGFPE" in str(error)
            if expected is not None or crashed != (self.name == CRASHING):
                raise
            self.ends["crashed" if crashed else "failed"] += 1
        else:
            if expected is None or y.shape != expected.shape or np.abs(y - expected).max() > 1e-3:
                raise WrongResultError(f"{session!r} gave {y} for {request}")
            self.ends["completed"] += 1

    async def reload(self, session: asyncnnfw.Session) -> None:
        try:
            await session.reload(self.model)
        except asyncnnfw.ModelError as error:
            if not (self.isolated and "was killed" in str(error)):  # A kill may hit a new process.
                raise

    async def stage(self, session: asyncnnfw.Session, requests: int) -> None:
        turns = iter(range(requests))

        async def caller() -> None:
            for turn in turns:
                if turn % -(-requests // RELOADS) == 0:
                    await self.reload(session)
                if self.isolated and random.random() < KILLS / requests:
                    with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                        random.choice(workers()).kill()
                await self.send(session)

        await asyncio.gather(*(caller() for _ in range(CALLERS)))


class MarkedTraffic(Traffic):
    """Each request's rows carry a mark of its own, among timeouts, failures and changing shapes."""

    def __init__(self, engine: str, isolation: str) -> None:
        super().__init__(engine, isolation)
        self.name = f"{engine}, with marks"
        file_format = "onnx" if engine in ("onnxruntime", "openvino") else "tflite"
        self.marked = marks.MarkedDense() if engine == "armnn" else marks.Marked(file_format)
        self.model, self.marks = self.marked.model, itertools.count()
        self.options.pop("batching", None)
        self.cases = [(self.marked.request(0, random.Random(0))[0], None)]

    async def send(self, session: asyncnnfw.Session) -> None:
        inputs, is_valid = self.marked.request(next(self.marks) % 50_000, random)
        while not is_valid and self.options["engine"] == "armnn":  # It would not reach the queue.
            inputs, is_valid = self.marked.request(next(self.marks) % 50_000, random)
        self.ends[await marks.send(session, inputs, is_valid, random, patience=0.02)] += 1


async def serve(loads: list[Traffic], requests: int) -> bool:
    sessions = [await asyncnnfw.open_session(load.model, **load.options) for load in loads]
    each = -(-requests // (STAGES * len(loads)))
    stages = []
    for number in range(1, STAGES + 1):
        await asyncio.gather(
            *(load.stage(s, each) for load, s in zip(loads, sessions, strict=True))
        )
        for load, session in zip(loads, sessions, strict=True):
            if load.isolated:  # So that each has a living process when they are counted.
                await session.run(load.cases[0][0])
                load.ends["completed"] += 1
        stages.append((number * each * len(loads), holdings()))
    flat = report("Mixed traffic, with reloads in each stage", "requests", stages)
    print()
    for load, session in zip(loads, sessions, strict=True):
        await session.aclose()
        stats = session.stats()
        print(f"- {load.name}: {dict(load.ends)}, and {stats.crashes} processes died")
        if (
            not stats.completed + stats.failed + stats.cancelled
            == load.ends.total()
            == (each + load.isolated) * STAGES
        ):
            raise WrongResultError(f"requests were lost: {stats}")
    return flat


async def cycle(loads: list[Traffic], cycles: int) -> bool:
    stages = []
    for number in range(1, cycles + 1):
        load = loads[number % len(loads)]
        async with asyncnnfw.open_session(load.model, **load.options) as session:
            await load.send(session)
        if number % max(cycles // STAGES, 1) == 0:
            await asyncio.sleep(0.1)  # A thread that has been joined takes a moment to leave.
            stages.append((number, holdings()))
    return report("Open, run and close", "cycles", stages)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--cycles", type=int, default=1000)
    parser.add_argument(
        "--engines", nargs="+", default=["litert", "onert", "onnxruntime", "openvino"]
    )
    parser.add_argument("--isolation", choices=("thread", "process"), default="process")
    args = parser.parse_args()
    random.seed(0)
    engines = args.engines + [CRASHING] * (args.isolation == "process")
    loads = [Traffic(engine, args.isolation) for engine in engines if engine != "armnn"]
    loads += [MarkedTraffic(engine, args.isolation) for engine in args.engines]
    flat = [asyncio.run(serve(loads, args.requests)), asyncio.run(cycle(loads, args.cycles))]
    if not all(flat):
        sys.exit("memory, threads, descriptors or processes grew after warm-up")


if __name__ == "__main__":
    main()
