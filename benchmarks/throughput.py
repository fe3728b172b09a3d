"""Requests a second from closed-loop callers, against the peers."""

import asyncio
import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import asyncnnfw
from asyncnnfw._tuning.measuring import Load, measure
from benchmarks import peers
from benchmarks.field import Field, Settings, Variants, field_for
from benchmarks.harness import Row, interleave, medians
from benchmarks.workloads import MINILM, RERANKER, RESNET, opened

OURS, STOCK, HAND, BATCHED, ALONE = (
    "asyncnnfw",
    "Stock",
    "Hand batcher",
    "`batched`",
    "Engine alone",
)

# Model, and the peers at each number of callers.
HEADLINE = {
    "hello_world_float": {128: [STOCK, HAND, BATCHED], 1: [STOCK]},
    "ad01_float": {128: [STOCK, HAND, BATCHED]},
    "resnet8_float": {128: [STOCK, HAND, BATCHED, ALONE]},
    "blazeface_fp16": {1: [STOCK]},
    MINILM: {callers: [STOCK] for callers in (1, 2, 8, 64, 128)},
    RESNET: {callers: [STOCK] for callers in (1, 2, 8, 128)},
}


def variants(field: Field, group: str, callers: int) -> Variants:
    workload = field.workload
    if group == ALONE:
        return {f"batches of {n}": peers.engine_alone(workload, n) for n in (1, 8, peers.MAX_BATCH)}
    if group == HAND:
        contenders = {"": field.checked(peers.hand_batcher(workload))}
    elif group == BATCHED:
        contenders = {
            f"{ms} ms timeout": field.checked(peers.batched_package(workload, ms)) for ms in (0, 1)
        }
    else:
        contenders = field.stock if group == STOCK else {field.session.engine: field.ours}
    return field.rates(contenders, callers)


def compare(field: Field, callers: int, groups: list[str], share: float = 1) -> Row:
    best = field.race({group: variants(field, group, callers) for group in (OURS, *groups)}, share)
    row = {"Workload": f"`{field.workload.name}`", "Callers": str(callers), OURS: str(best[OURS])}
    for group in groups:
        peer = best.get(group)
        row[group] = f"{peer}: {best[OURS].rate / peer.rate:.2f}x" if peer else "fails"
    return row


def headline(settings: Settings) -> Iterator[Row]:
    """Requests a second with no options set, and our ratio to each peer"""
    for model, rows in HEADLINE.items():
        if counts := [callers for callers in rows if settings.wants("headline", model, callers)]:
            with field_for(model, settings) as field:
                for callers in counts:
                    row = compare(field, callers, rows[callers])
                    yield row | {group: row.get(group, "") for group in (HAND, BATCHED, ALONE)}


def onert(settings: Settings) -> Iterator[Row]:
    """Requests a second on onert, against its stock binding"""
    for model in ("hello_world_float", "ad01_float"):
        if settings.wants("onert", model, 128):
            with field_for(model, settings, engine="onert") as field:
                field.stock = {"onert": field.checked(peers.stock_onert(field.workload))}
                yield compare(field, 128, [STOCK])


def corpus(settings: Settings) -> Iterator[Row]:
    """Requests a second on every corpus model"""
    for model in settings.models():
        counts = [callers for callers in (1, 2, 8, 128) if settings.wants("corpus", model, callers)]
        if counts:
            try:
                with field_for(model, settings) as field:
                    for callers in counts:
                        yield compare(field, callers, [STOCK], share=0.3)
            except asyncnnfw.ModelError as error:
                print(f"{model} is left out: {error}", file=sys.stderr)


def sharing(settings: Settings) -> Iterator[Row]:
    """Requests a second from two busy sessions in one process, against `workers` set by hand"""
    if not settings.wants("sharing", RERANKER):
        return
    pair = [settings.workload(name) for name in (MINILM, RERANKER)]

    def rate(sessions: list[asyncnnfw.Session], callers: int, seconds: float) -> float:
        async def both() -> list[Load]:
            each = zip(sessions, pair, strict=True)
            return await asyncio.gather(
                *(measure(s.run, w.requests, callers, seconds) for s, w in each)
            )

        return sum(load.requests_per_second for load in asyncio.run(both()))

    with ExitStack() as stack:
        counts = sorted({1, max(1, peers.THREADS // 2), peers.THREADS})
        setups = {
            workers: [stack.enter_context(opened(each.path, workers=workers)) for each in pair]
            for workers in (None, *counts)
        }
        for callers in 1, 32:
            trials = {
                workers: functools.partial(rate, sessions, callers, 4 * settings.seconds)
                for workers, sessions in setups.items()
            }
            rates = medians(trials, settings.rounds)
            best = max(counts, key=rates.__getitem__)
            yield {
                "Workload": f"`{MINILM}` and `{RERANKER}`",
                "Callers of each": str(callers),
                "No options": f"{rates[None]:,.0f}",
                "By hand": f"{rates[best]:,.0f} (workers={best}): {rates[None] / rates[best]:.2f}x",
            }


def curves(settings: Settings, file: Path) -> None:
    """Plot latency against throughput. Each point is the round of median throughput."""
    from asyncnnfw._tuning.plot import plot

    panels: dict[str, dict[str, dict[int, Load]]] = {}
    for model in ("ad01_float", "resnet8_float"):
        with field_for(model, settings) as field:
            stock = field.race({STOCK: variants(field, STOCK, 128)}, share=0.4)[STOCK].name
            contenders = {
                OURS: field.ours,
                f"stock ({stock})": field.stock[stock],
                "hand batcher": field.checked(peers.hand_batcher(field.workload)),
            }
            trials = {
                (name, callers): functools.partial(field.load, each, callers, settings.seconds)
                for callers in (1, 4, 16, 64, 256)
                for name, each in contenders.items()
            }
            for (name, callers), loads in interleave(trials, settings.rounds).items():
                curve = panels.setdefault(model, {}).setdefault(name, {})
                curve[callers] = sorted(loads)[len(loads) // 2]
    plot(panels, file)
