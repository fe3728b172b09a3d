"""The memory of four workers against that of one, on each engine.

    python -m benchmarks.memory

Each figure comes from a fresh process: what it holds after serving, less what it held before the
session was opened. Shared pages count once, and files in memory count whole, mapped or not.
"""

import asyncio
import contextlib
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from support import tflite_models

import asyncnnfw
from asyncnnfw._tuning.measuring import measure
from benchmarks.harness import Row, in_child, print_table
from benchmarks.runners import Arrays
from benchmarks.workloads import minilm

WIDTH, DEPTH = 2048, 6


def megabytes() -> float:
    """Of this process and its children. Files in memory count once and whole, mapped or not."""
    files, kilobytes = {}, 0
    for process in (me := psutil.Process(), *me.children(recursive=True)):
        with contextlib.suppress(OSError):
            shares = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            kilobytes += sum(map(int, re.findall(r"Pss_(?:Anon|File): +(\d+)", shares)))
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if link.readlink().name.startswith("memfd:"):
                        files[link.stat().st_ino] = link.stat().st_blocks * 512
    return (1024 * kilobytes + sum(files.values())) / 1e6


def cost(path: Path, engine: str, workers: int, requests: list[Arrays]) -> float:
    async def serve() -> float:
        before = megabytes()
        async with asyncnnfw.open_session(path, engine=engine, workers=workers) as session:
            await measure(session.run, requests, callers=32, seconds=2)
            return megabytes() - before

    return asyncio.run(serve())


def rows(name: str, path: Path, requests: list[Arrays], *engines: str) -> Iterator[Row]:
    for engine in engines:
        try:
            one, four = (in_child(cost, path, engine, workers, requests) for workers in (1, 4))
        except (asyncnnfw.ModelError, asyncnnfw.UnsupportedError) as error:
            print(f"{name} on {engine}: {error}", file=sys.stderr)
            continue
        yield {
            "Model": name,
            "Engine": engine,
            "1 worker, MB": f"{one:.0f}",
            "4 workers, MB": f"{four:.0f}",
            "Ratio": f"{four / one:.2f}",
        }


def table() -> Iterator[Row]:
    text = minilm()
    yield from rows("MiniLM, 90 MB", text.path, text.requests, "onnxruntime", "openvino")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "dense.tflite")
        path.write_bytes(tflite_models.dense(WIDTH, DEPTH))
        requests = [[np.ones((1, WIDTH), np.float32)]]
        yield from rows("dense, 100 MB", path, requests, "litert", "onert", "openvino", "armnn")


if __name__ == "__main__":
    print_table("Memory", table())
