"""Throughput on the CPU, on the GPU, and on both behind one queue.

    python -m benchmarks.gpu

Needs a real GPU. ResNet-8 comes from the corpus; the dense network is generated.
"""

import argparse
import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from support import onnx_models, tflite_models
from support.corpus import CORPUS
from support.dense_reference import dense_reference

import asyncnnfw
from asyncnnfw._tuning.measuring import measure
from benchmarks.harness import Row, check, medians, print_table
from benchmarks.workloads import Workload, from_corpus, opened

SETUPS: dict[str, dict[str, Any]] = {
    "cpu": {},
    "gpu, no batching": {"device": "gpu", "batching": False},
    "gpu": {"device": "gpu"},
    "gpu and cpu": {"device": ["gpu", "cpu"]},
}
CALLERS = (1, 1024)
WIDTH, DEPTH = 2048, 6


def workloads(folder: Path) -> Iterator[Workload]:
    if (resnet := CORPUS / "models" / "resnet8_float.tflite").exists():
        yield from_corpus(resnet)
    x = np.random.default_rng(0).standard_normal((64, 1, WIDTH), np.float32)
    requests, expected = ([[row] for row in rows] for rows in (x, dense_reference(x, DEPTH)))
    for suffix, models in (("tflite", tflite_models), ("onnx", onnx_models)):
        path = folder / f"dense.{suffix}"
        path.write_bytes(models.dense(WIDTH, DEPTH))
        yield Workload("dense, 100 MB", path, requests, expected)


def rate(session: asyncnnfw.Session, workload: Workload, callers: int, seconds: float) -> float:
    async def timed() -> float:
        together = await asyncio.gather(*map(session.run, workload.requests))
        for outputs, expected in zip(together, workload.expected, strict=True):
            check(outputs, expected)
        return (await measure(session.run, workload.requests, callers, seconds)).requests_per_second

    return asyncio.run(timed())


def rows(workload: Workload, seconds: float, rounds: int) -> Iterator[Row]:
    with ExitStack() as stack:
        sessions = {
            name: stack.enter_context(opened(workload.path, **options))
            for name, options in SETUPS.items()
        }
        for callers in CALLERS:
            trials = {k: partial(rate, s, workload, callers, seconds) for k, s in sessions.items()}
            yield {
                "Model": workload.name,
                "Engine": sessions["gpu"].engine,
                "Callers": str(callers),
                **{name: f"{value:,.0f}" for name, value in medians(trials, rounds).items()},
                "Largest GPU batch": str(sessions["gpu"].batching.max_size),
            }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="of a round (%(default)s)")
    parser.add_argument("--rounds", type=int, default=5, help="for each set-up (%(default)s)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        table = (r for w in workloads(Path(folder)) for r in rows(w, args.seconds, args.rounds))
        print_table("Requests per second", table)


if __name__ == "__main__":
    main()
