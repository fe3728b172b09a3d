"""Sequences beside ONNX Runtime, streams beside concurrent callers, and a stream's memory."""

import asyncio
import functools
import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import aclosing
from pathlib import Path
from time import perf_counter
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
        async with session.stream(requests) as results:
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
        trials = {way: functools.partial(rate, way, count) for way in (stream, callers)}
        ours, theirs = medians(trials, settings.rounds).values()
    return row(
        f"`{workload.name}`, requests a second of `stream` against {CALLERS} callers of `run`",
        f"{ours:,.0f} against {theirs:,.0f}: {ours / theirs:.2f}x",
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
    if settings.wants("million"):
        first, *_, last = in_child(memory_along_a_stream, settings.model("hello_world_float"))
        measure = "Memory of a stream after a million items against 100,000"
        yield row(measure, f"{last:.1f} MB against {first:.1f} MB")
