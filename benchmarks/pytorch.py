"""PyTorch modules in a session, beside an executor and the `batched` package.

PyTorch is imported where it is used, so that the other tables do not need it.
"""

import asyncio
import functools
import importlib.util
import itertools
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.field import Field, Settings
from benchmarks.harness import Row
from benchmarks.peers import Call, Contender
from benchmarks.runners import Arrays
from benchmarks.workloads import Workload

CALLERS = 128
Forward = Callable[[Arrays], Arrays]


def dense() -> Workload:
    """The layers of the corpus's `ad01_float`, an autoencoder, with random weights."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    sizes = itertools.pairwise([640, *[128] * 4, 8, *[128] * 4])
    hidden = [nn.Sequential(nn.Linear(a, b), nn.BatchNorm1d(b), nn.ReLU()) for a, b in sizes]
    module = nn.Sequential(*hidden, nn.Linear(128, 640)).eval()
    requests = [[x] for x in np.random.default_rng(0).normal(size=(64, 1, 640)).astype(np.float32)]
    return _workload("dense", module, requests)


def minilm() -> Workload:
    from transformers import AutoModel

    module = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    requests = workloads.texts()
    return _workload(workloads.MINILM, module, requests, slowness=5)


def _workload(name: str, module: Any, requests: list[Arrays], slowness: int = 1) -> Workload:
    expected = list(map(forward_of(module), requests[:32]))
    return Workload(name, module, requests, expected, slowness)


def forward_of(module: Any) -> Forward:
    import torch

    def forward(arrays: Arrays) -> Arrays:
        with torch.inference_mode():
            result = module(*map(torch.from_numpy, arrays))
        return [t.numpy() for t in ([result] if torch.is_tensor(result) else result.values())]

    return forward


def _executor(workers: int, threads: int) -> ThreadPoolExecutor:
    import torch

    def prepare() -> None:
        torch.get_num_threads()  # The first use of PyTorch on a thread resets its count.
        torch.set_num_threads(threads)

    return ThreadPoolExecutor(workers, initializer=prepare)


def singly(forward: Forward, workers: int, threads: int) -> Contender:
    executor = _executor(workers, threads)
    return lambda: functools.partial(asyncio.get_running_loop().run_in_executor, executor, forward)


def batched_package(forward: Forward, size: int, timeout_ms: float, threads: int) -> Contender:
    """Rows are padded to the longest, and results are trimmed."""
    from batched.aio import AsyncBatchProcessor

    executor = _executor(1, threads)

    def run(requests: list[Arrays]) -> list[Arrays]:
        widths = [request[0].shape[1] for request in requests]
        if min(widths) < (width := max(widths)):
            requests = [[np.pad(a, [(0, 0), (0, width - a.shape[1])]) for a in r] for r in requests]
        outputs = forward([np.concatenate(arrays) for arrays in zip(*requests, strict=True)])
        return [
            [y[i : i + 1, :n] if y.ndim == 3 else y[i : i + 1] for y in outputs]
            for i, n in enumerate(widths)
        ]

    async def run_off_the_loop(requests: list[Arrays]) -> list[Arrays]:
        return await asyncio.get_running_loop().run_in_executor(executor, run, requests)

    def start() -> Call:
        processor = AsyncBatchProcessor(run_off_the_loop, batch_size=size, timeout_ms=timeout_ms)
        return lambda request: processor(tuple(request))

    return start


def pytorch(settings: Settings) -> Iterator[Row]:
    """PyTorch modules: requests a second at 128 callers"""
    for make, sizes in ((dense, (32, 64, 128)), (minilm, (4, 16))):
        if not settings.wants("pytorch", make.__name__, CALLERS):
            continue
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            print("PyTorch is left out: `make bench TORCH=1` installs it", file=sys.stderr)
            return
        workload = make()
        forward = forward_of(workload.path)
        with ExitStack() as stack:
            field = Field(workload, settings, stack, examples=workload.requests[:2])
            exported = Field(
                workload, settings, stack, examples=workload.requests[:2], engine="onnxruntime"
            )
            groups = {
                "ours": {"": field.ours},
                "exported": {"": exported.ours},
                "executor": {
                    f"{workers} x {threads} threads": singly(forward, workers, threads)
                    for workers, threads in ((2, 1), (1, 2))
                },
                "batched": {
                    f"{size} rows, {threads} threads": batched_package(forward, size, 0.1, threads)
                    for size in sizes
                    for threads in (1, 2)
                },
                "defaults": {"": batched_package(forward, 32, 5, 2)},
            }
            best = field.race(
                {
                    group: field.rates({k: field.checked(c) for k, c in each.items()}, CALLERS)
                    for group, each in groups.items()
                }
            )
        peers = {"executor": "Executor", "defaults": "`batched`", "batched": "`batched`, tuned"}
        yield {
            "Module": f"`{workload.name}`",
            "asyncnnfw": str(best["ours"]),
            **{
                heading: f"{best[peer]}: {best['ours'].rate / best[peer].rate:.2f}x"
                for peer, heading in peers.items()
            },
            "Exported": str(best["exported"]),
        }
