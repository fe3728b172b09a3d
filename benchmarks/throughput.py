"""Requests a second from closed-loop callers, against the peers."""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path

import asyncnnfw
from asyncnnfw._tuning.measuring import Load
from benchmarks import peers
from benchmarks.field import Field, Settings, Variants, field_for
from benchmarks.harness import Row, against, interleave
from benchmarks.workloads import MINILM

OURS, STOCK, HAND, BATCHED, ALONE = (
    "asyncnnfw",
    "Stock",
    "Hand batcher",
    "`batched`",
    "Engine alone",
)

# Model, callers, and the least ratio that we aim for over each peer. None: shown with no goal.
HEADLINE: list[tuple[str, int, dict[str, float | None]]] = [
    ("hello_world_float", 128, {STOCK: 10, HAND: 1.5, BATCHED: None}),
    ("hello_world_float", 1, {STOCK: 3}),
    ("ad01_float", 128, {STOCK: 6, HAND: 1.3, BATCHED: None}),
    ("resnet8_float", 128, {STOCK: 1.15, HAND: 1, BATCHED: None, ALONE: 0.92}),
    (MINILM, 64, {STOCK: 1.25}),
]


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


def compare(field: Field, callers: int, goals: dict[str, float | None], share: float = 1) -> Row:
    best = field.race({group: variants(field, group, callers) for group in (OURS, *goals)}, share)
    row = {"Workload": f"`{field.workload.name}`", "Callers": str(callers), OURS: str(best[OURS])}
    for group, goal in goals.items():
        peer = best.get(group)
        row[group] = f"{peer}: {against(best[OURS].rate / peer.rate, goal)}" if peer else "fails"
    return row


def headline(settings: Settings) -> Iterator[Row]:
    """Requests a second with no options set, and our ratio to each peer"""
    for model, callers, goals in HEADLINE:
        if settings.wants("headline", model, callers):
            with field_for(model, settings) as field:
                row = compare(field, callers, goals)
            yield row | {group: row.get(group, "") for group in (HAND, BATCHED, ALONE)}


def onert(settings: Settings) -> Iterator[Row]:
    """Requests a second on onert, against its stock binding"""
    for model in ("hello_world_float", "ad01_float"):
        if settings.wants("onert", model, 128):
            with field_for(model, settings, engine="onert") as field:
                field.stock = {"onert": field.checked(peers.stock_onert(field.workload))}
                yield compare(field, 128, {STOCK: 8})


def corpus(settings: Settings) -> Iterator[Row]:
    """Requests a second on every corpus model"""
    for model in settings.models():
        counts = [callers for callers in (1, 8, 128) if settings.wants("corpus", model, callers)]
        if counts:
            try:
                with field_for(model, settings) as field:
                    for callers in counts:
                        yield compare(field, callers, {STOCK: 0.97}, share=0.3)
            except asyncnnfw.ModelError as error:
                print(f"{model} is left out: {error}", file=sys.stderr)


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
