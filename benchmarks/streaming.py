"""Sequences beside ONNX Runtime, streams beside callers, live pipelines, and a stream's memory."""

import asyncio
import dataclasses
import functools
import itertools
import statistics
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import aclosing
from pathlib import Path
from time import perf_counter, sleep
from typing import Any

import numpy as np

import asyncnnfw
from asyncnnfw._tensors.dtypes import Array
from benchmarks import peers
from benchmarks.costs import row
from benchmarks.field import Settings
from benchmarks.harness import Row, check, in_child, medians
from benchmarks.memory import megabytes
from benchmarks.runners import Arrays, onnxruntime_runner
from benchmarks.workloads import RATE, Workload, from_corpus, opened

STREAMS, CALLERS, MILLION = 64, 128, 1_000_000

# From one audio stream's frames to each step's outputs.
Stepper = Callable[[Iterable[Array]], AsyncIterator[Any]]


def steps_on_executor(contender: peers.Contender) -> Stepper:
    async def steps(frames: Iterable[Array]) -> AsyncIterator[Any]:
        call, state = contender(), np.zeros((2, 1, 128), np.float32)
        for frame in frames:
            outputs = _, state = await call([frame, state, RATE])
            yield outputs

    return steps


def steps_of_sequence(session: asyncnnfw.Session) -> Stepper:
    async def steps(frames: Iterable[Array]) -> AsyncIterator[Any]:
        async with session.sequence() as sequence:
            for frame in frames:
                yield await sequence.run([frame, RATE])

    return steps


def steps_per_second(
    stepper: Stepper, audio: Array, expected: list[Arrays], seconds: float
) -> float:
    """Every stream goes on until the time is up. Each one's second step is checked afterwards."""

    async def one(frames: Array, end: float) -> tuple[int, Any]:
        count = 0
        async with aclosing(stepper(itertools.cycle(frames))) as steps:
            async for outputs in steps:
                count += 1
                if count == 2:
                    second = outputs
                if count >= 2 and perf_counter() > end:
                    break
        return count, second

    async def run() -> float:
        start = perf_counter()
        results = await asyncio.gather(*(one(frames, start + seconds) for frames in audio))
        elapsed = perf_counter() - start
        for (_, outputs), wanted in zip(results, expected, strict=True):
            check(outputs, wanted)
        return sum(count for count, _ in results) / elapsed

    return asyncio.run(run())


def silero(path: Path, settings: Settings) -> Row:
    audio = np.random.default_rng(0).normal(0, 0.2, (STREAMS, 16, 1, 576)).astype(np.float32)
    alone, zeros = onnxruntime_runner(path, 1), np.zeros((2, 1, 128), np.float32)
    steps = [[frames[1], alone([frames[0], zeros, RATE])[1], RATE] for frames in audio]
    expected = list(map(alone, steps))
    workload = Workload(path.stem, path, steps, expected)
    with opened(path, state={"stateN": "state"}, examples=steps[:1]) as session:
        steppers = [steps_of_sequence(session)] + [
            steps_on_executor(peers.stock_onnxruntime(workload, threads)) for threads in (0, 1)
        ]
        trials = {
            stepper: functools.partial(steps_per_second, stepper, audio, expected, settings.seconds)
            for stepper in steppers
        }
        ours, *stock = medians(trials, settings.rounds).values()
        size = session.stats().mean_batch_size
    ratio = ours / max(stock)
    return row(
        f"`silero_vad`, steps a second of {STREAMS} sequences against ONNX Runtime on an executor",
        f"{ours:,.0f} against {max(stock):,.0f}: {ratio:.2f}x, mean batch {size:.1f}",
    )


def stream_and_callers(path: Path, settings: Settings) -> Row:
    """Both sides take the same number of requests, and neither reads a clock meanwhile."""
    workload = from_corpus(path)

    async def stream(requests: Iterator[Arrays]) -> None:
        await read(session.stream(requests))

    async def pipeline(requests: Iterator[Arrays]) -> None:
        await read(asyncnnfw.pipeline(requests, session))

    async def read(block: Any) -> None:
        async with block as results:
            for expected in workload.expected[:1]:
                check(await anext(results), expected)
            async for _ in results:
                pass

    async def callers(requests: Iterator[Arrays]) -> None:
        async def caller() -> None:
            for request in requests:
                await session.run(request)

        await asyncio.gather(*(caller() for _ in range(CALLERS)))

    def rate(way: Callable[[Iterator[Arrays]], Any], count: int) -> float:
        start = perf_counter()
        asyncio.run(way(itertools.islice(itertools.cycle(workload.requests), count)))
        return count / (perf_counter() - start)

    with opened(path) as session:
        count = max(round(rate(callers, 8 * CALLERS) * settings.seconds), 4 * CALLERS)
        trials = {way: functools.partial(rate, way, count) for way in (stream, pipeline, callers)}
        ours, piped, theirs = medians(trials, settings.rounds).values()
    return row(
        f"`{workload.name}`, requests a second of `stream` against {CALLERS} callers of `run`",
        f"{ours:,.0f} against {theirs:,.0f}: {ours / theirs:.2f}x; as a pipeline, {piped:,.0f}",
    )


def live(shape: str, settings: Settings) -> Row:
    """A camera gives 30 frames a second to a model that takes 0.2 s, among other stages.

    Each stage sleeps, so that its own work is known. The model times itself.
    """
    runs: list[tuple[float, float]] = []
    frame = np.zeros((1, 4), np.float32)

    def model(x: Array) -> Array:
        start = perf_counter()
        sleep(0.2)
        runs.append((start, perf_counter()))
        return x

    def taking(seconds: float, concurrency: int = 1) -> asyncnnfw.Stage:
        return asyncnnfw.Stage(lambda x: sleep(seconds) or x, concurrency=concurrency)

    async def camera() -> AsyncIterator[tuple[float, Array]]:
        for _ in range(150 + round(30 * settings.seconds * settings.rounds)):
            yield perf_counter(), frame
            await asyncio.sleep(1 / 30)

    async def run() -> tuple[list[float], float]:
        async with asyncnnfw.open_session(model, examples=[frame], batching=False) as session:
            stages, work = {
                "quick stages before it": ([taking(0.005, 4), taking(0.001), session], 0.206),
                "slow stages around it": ([taking(0.15), session, taking(0.18)], 0.53),
                "a branch beside it": ([asyncnnfw.Branches(a=session, b=taking(0.1))], 0.2),
            }[shape]
            carrying = [
                dataclasses.replace(each, carry=True)
                if isinstance(each, asyncnnfw.Stage)
                else asyncnnfw.Stage(each, carry=True)
                for each in stages
            ]
            runs.clear()
            async with asyncnnfw.pipeline(camera(), *carrying, overflow="drop_oldest") as results:
                return [perf_counter() - taken async for taken, _ in results], work

    ages, work = asyncio.run(run())
    age, oldest = statistics.median(ages), max(ages[:-1])  # No newer frame replaces the last.
    busy = sum(end - start for start, end in runs) / (runs[-1][1] - runs[0][0])
    return row(
        f"A live model of 0.2 s with {shape}: a result's age against the stages' work",
        f"{age:.2f} s against {work:.2f} s, and {oldest:.2f} s at most; model {busy:.0%} busy",
    )


def memory_along_a_stream(path: Path) -> list[float]:
    """The process's megabytes after each tenth of a million items from an endless source."""

    async def run(session: asyncnnfw.Session) -> list[float]:
        sizes = []
        async with session.stream(itertools.cycle(requests)) as results:
            for _ in range(10):
                for _ in range(MILLION // 10):
                    await anext(results)
                sizes.append(megabytes())
        return sizes

    requests = from_corpus(path).requests
    with opened(path) as session:
        return asyncio.run(run(session))


def streams(settings: Settings) -> Iterator[Row]:
    """Sequences and streams"""
    if settings.wants("streams", "silero_vad"):
        yield silero(settings.model("silero_vad"), settings)
    for model in ("hello_world_float", "ad01_float", "resnet8_float"):
        if settings.wants("streams", model):
            yield stream_and_callers(settings.model(model), settings)
    if settings.wants("streams", "live"):
        for shape in "quick stages before it", "slow stages around it", "a branch beside it":
            yield live(shape, settings)
    if settings.wants("million"):
        first, *_, last = in_child(memory_along_a_stream, settings.model("hello_world_float"))
        measure = "Memory of a stream after a million items against 100,000"
        yield row(measure, f"{last:.1f} MB against {first:.1f} MB")
