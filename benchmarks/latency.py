"""Tail latency when requests arrive at random, whether or not earlier ones are done."""

import asyncio
import functools
import itertools
from collections.abc import Iterator

import numpy as np

from benchmarks.field import Settings, field_for
from benchmarks.harness import Row, medians
from benchmarks.peers import Contender
from benchmarks.runners import Arrays
from benchmarks.workloads import MINILM


def p99(contender: Contender, requests: list[Arrays], rate: float, seconds: float) -> float:
    """Timed from each planned arrival, so that a stalled loop cannot hide its own delay."""
    gaps = np.random.default_rng(0).exponential(1 / rate, max(1, round(rate * seconds)))
    latencies = []

    async def run() -> None:
        call, now = contender(), asyncio.get_running_loop().time

        async def caller(request: Arrays, planned: float) -> None:
            await call(request)
            latencies.append(now() - planned)

        arrivals = (now() + gaps.cumsum()).tolist()
        async with asyncio.TaskGroup() as tasks:
            for planned, request in zip(arrivals, itertools.cycle(requests)):
                if planned > now():
                    await asyncio.sleep(planned - now())
                tasks.create_task(caller(request, planned))

    asyncio.run(run())
    return float(np.percentile(latencies, 99))


def poisson(settings: Settings) -> Iterator[Row]:
    """p99 latency with Poisson arrivals at 70% of stock's capacity"""
    for model in ("hello_world_float", "ad01_float", "resnet8_float", MINILM):
        if not settings.wants("poisson", model):
            continue
        with field_for(model, settings) as field:
            stock = field.race({"": field.rates(field.stock, 64)}, share=0.2)[""]
            rate = 0.7 * stock.rate
            seconds = settings.seconds * field.workload.slowness
            trials = {
                name: functools.partial(p99, contender, field.workload.requests, rate, seconds)
                for name, contender in (("ours", field.ours), ("stock", field.stock[stock.name]))
            }
            ours, theirs = medians(trials, settings.rounds).values()
        yield {
            "Workload": f"`{model}`",
            "Arrivals/s": f"{rate:,.0f}",
            "asyncnnfw": f"{ours * 1e3:.2f} ms",
            "Stock": f"{theirs * 1e3:.2f} ms ({stock.name})",
        }
