"""What every benchmark shares: interleaved rounds, medians, checked results, Markdown."""

import gc
import math
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import numpy as np

from asyncnnfw._tensors.dtypes import Array

Key = TypeVar("Key")
Result = TypeVar("Result")
Row = dict[str, str]


class WrongResultError(Exception):
    pass


def interleave(
    trials: Mapping[Key, Callable[[], Result]], rounds: int, budget: float = math.inf
) -> dict[Key, list[Result]]:
    """Run each trial once a round, in turning order, so that a noisy spell hits them all.

    No further round starts once the budget's seconds are spent.
    """
    keys, deadline = list(trials), time.monotonic() + budget
    results: dict[Key, list[Result]] = {key: [] for key in keys}
    for _ in range(rounds):
        for key in keys:
            gc.collect()
            results[key].append(trials[key]())
        keys.append(keys.pop(0))
        if time.monotonic() > deadline:
            break
    return results


def medians(
    trials: Mapping[Key, Callable[[], float]], rounds: int, budget: float = math.inf
) -> dict[Key, float]:
    results = interleave(trials, rounds, budget)
    return {key: statistics.median(values) for key, values in results.items()}


def check(outputs: Iterable[Array], expected: Sequence[Array]) -> None:
    """Raise unless the outputs are as near to the expected ones as two sound engines are."""
    for got, wanted in zip(outputs, expected, strict=True):
        if got.shape != wanted.shape:
            raise WrongResultError(f"an output has shape {got.shape}, not {wanted.shape}")
        allowed = 1e-3 * np.abs(wanted).max() if wanted.dtype.kind == "f" else 10  # steps
        error = np.abs(got.astype(float) - wanted).max()
        if not error <= allowed:
            raise WrongResultError(f"an output is off by {error:.3g}, with {allowed:.3g} allowed")


def in_child(function: Callable[..., Result], *args: object) -> Result:
    """Call in a fresh process. A crash there raises BrokenProcessPool here."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(function, *args).result()


def print_table(title: str, rows: Iterable[Row]) -> None:
    """Print each row as it comes, and nothing if there is none."""
    for number, row in enumerate(rows):
        if number == 0:
            print(f"\n## {title}\n\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
        print(f"| {' | '.join(row.values())} |", flush=True)
