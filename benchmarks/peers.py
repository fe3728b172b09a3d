"""The other ways to await a model, each written as a careful user would write it.

Engines are imported where they are used, so that a row loads only what it measures.
"""

import asyncio
import functools
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from asyncnnfw._runtime.cpus import usable_cpus
from asyncnnfw._tensors.dtypes import Array
from benchmarks.harness import in_child
from benchmarks.runners import (
    Arrays,
    Runner,
    litert_runner,
    onert_runner,
    onnxruntime_runner,
    openvino_model,
)
from benchmarks.workloads import Workload

THREADS = usable_cpus()
MAX_BATCH = 32

Call = Callable[[Arrays], Awaitable[Iterable[Array]]]
# Each round has an event loop of its own, so that no contender's background tasks run during
# another's turn. A contender is called on that loop, and gives the function that callers await.
Contender = Callable[[], Call]


def on_executor(workload: Workload, runners: list[Runner]) -> Contender:
    """One executor thread for each runner."""
    # First runs must not overlap: onert 0.1.0 prepares without locks, and the binding of
    # OpenVINO 2026.5 deadlocks if two threads meet NumPy for the first time together.
    for runner in runners:
        runner(workload.requests[0])
    local = threading.local()
    executor = ThreadPoolExecutor(
        len(runners), initializer=lambda: setattr(local, "run", runners.pop())
    )

    def run(request: Arrays) -> Any:
        return local.run(request)

    def start() -> Call:
        loop = asyncio.get_running_loop()
        return lambda request: loop.run_in_executor(executor, run, request)

    return start


def stock_litert(workload: Workload, threads: int) -> Contender:
    runners = [litert_runner(workload.path, threads=threads) for _ in range(THREADS // threads)]
    return on_executor(workload, runners)


def stock_onert(workload: Workload) -> Contender:
    # onert 0.1.0 crashes on some valid models.
    in_child(run_onert_once, workload.path, workload.requests[0])
    return on_executor(workload, [onert_runner(workload.path) for _ in range(THREADS)])


def run_onert_once(path: Path, request: Arrays) -> None:
    try:
        onert_runner(path)(request)
    except Exception as error:
        raise RuntimeError(str(error)) from None  # onert's exceptions cannot be pickled.


def stock_onnxruntime(workload: Workload, threads: int) -> Contender:
    return on_executor(workload, [onnxruntime_runner(workload.path, threads)] * THREADS)


def stock_openvino(workload: Workload) -> Contender:
    model = openvino_model(
        workload.path, INFERENCE_NUM_THREADS=THREADS, ENABLE_HYPER_THREADING=True
    )

    def runner(slot: Any) -> Runner:
        return lambda request: list(slot.infer(request, share_inputs=True).to_tuple())

    return on_executor(workload, [runner(model.create_infer_request()) for _ in range(THREADS)])


def openvino_queue(workload: Workload) -> Contender:
    import openvino

    model = openvino_model(workload.path, PERFORMANCE_HINT="THROUGHPUT", NUM_STREAMS=THREADS)
    # With spare jobs, a stream has its next request while the loop wakes up.
    queue = openvino.AsyncInferQueue(model, 4 * THREADS)

    def outputs(slot: Any) -> Arrays:
        return [tensor.data.copy() for tensor in slot.output_tensors]

    def finished(slot: Any, future: asyncio.Future[Arrays]) -> None:
        future.get_loop().call_soon_threadsafe(future.set_result, outputs(slot))

    queue.set_callback(finished)
    first = model.create_infer_request()  # A first run alone, as in on_executor.
    first.infer(workload.requests[0], share_inputs=True)
    outputs(first)

    def start() -> Call:
        loop = asyncio.get_running_loop()
        idle = asyncio.Semaphore(len(queue))  # start_async would block the loop with none idle.

        async def call(request: Arrays) -> Arrays:
            async with idle:
                future: asyncio.Future[Arrays] = loop.create_future()
                queue.start_async(request, future, share_inputs=True)
                return await future

        return call

    return start


def stock(path: Path) -> dict[str, Callable[[Workload], Contender]]:
    """The stock ways to run a file of this format: all cores for a run, and one core for each."""
    openvino = {"OpenVINO": stock_openvino, "AsyncInferQueue": openvino_queue}
    if path.suffix == ".circle":
        return {"onert": stock_onert}
    if path.suffix == ".onnx":
        return {
            "ONNX Runtime": functools.partial(stock_onnxruntime, threads=0),
            "ONNX Runtime, all threads a run": functools.partial(
                stock_onnxruntime, threads=THREADS
            ),
            "ONNX Runtime, 1 thread a run": functools.partial(stock_onnxruntime, threads=1),
            **openvino,
        }
    return {
        "LiteRT, all threads a run": functools.partial(stock_litert, threads=THREADS),
        "LiteRT, 1 thread a run": functools.partial(stock_litert, threads=1),
        "onert": stock_onert,
        **openvino,
    }


def batch_runner(path: Path) -> Callable[[list[Arrays]], list[Arrays]]:
    """Merge, run and split. It keeps an interpreter for each batch size, and never resizes."""
    runners = [litert_runner(path, rows) for rows in range(1, MAX_BATCH + 1)]

    def run(requests: list[Arrays]) -> list[Arrays]:
        merged = [np.concatenate(arrays) for arrays in zip(*requests, strict=True)]
        outputs = runners[len(requests) - 1](merged)
        return list(map(list, zip(*(output[:, None] for output in outputs), strict=True)))

    return run


def hand_batcher(workload: Workload) -> Contender:
    """A task for each core drains a queue into batches, which run on LiteRT in an executor."""
    runners = [batch_runner(workload.path) for _ in range(THREADS)]
    executor = ThreadPoolExecutor(THREADS)
    tasks: list[asyncio.Task[None]] = []

    def start() -> Call:
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[tuple[Arrays, asyncio.Future[Arrays]]] = asyncio.Queue()

        async def drain(run: Callable[[list[Arrays]], list[Arrays]]) -> None:
            while True:
                batch = [await queue.get()]
                batch += [queue.get_nowait() for _ in range(min(queue.qsize(), MAX_BATCH - 1))]
                results = await loop.run_in_executor(executor, run, [item[0] for item in batch])
                for (_, future), outputs in zip(batch, results, strict=True):
                    if not future.done():
                        future.set_result(outputs)

        def call(request: Arrays) -> asyncio.Future[Arrays]:
            future: asyncio.Future[Arrays] = loop.create_future()
            queue.put_nowait((request, future))
            return future

        tasks[:] = [loop.create_task(drain(run)) for run in runners]
        return call

    return start


def batched_package(workload: Workload, timeout_ms: float) -> Contender:
    """The `batched` package over LiteRT. It polls its queue once in each timeout."""
    from batched.aio import AsyncBatchProcessor

    run = batch_runner(workload.path)

    def start() -> Call:
        processor = AsyncBatchProcessor(run, batch_size=MAX_BATCH, timeout_ms=timeout_ms)
        return lambda request: processor(tuple(request))  # It reads a list as many requests.

    return start


def engine_alone(workload: Workload, rows: int) -> Callable[[float], float]:
    """A plain thread on each core loops over a ready batch. Gives rows a second."""
    runners = [litert_runner(workload.path, rows) for _ in range(THREADS)]
    batch = [np.concatenate([array] * rows) for array in workload.requests[0]]

    def loop(run: Runner, seconds: float) -> float:
        start, batches = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            run(batch)
            batches += 1
        return batches * rows / elapsed

    def rate(seconds: float) -> float:
        with ThreadPoolExecutor(THREADS) as executor:
            return sum(executor.map(loop, runners, [seconds] * THREADS))

    return rate
