"""Prints tables, JSON, progress and errors. Names and paths are never read as markup."""

import ctypes
import dataclasses
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any, TextIO

import numpy as np
from rich import box
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from rich.table import Column, Table

from asyncnnfw import Embedder, Generator, Reranker, Session
from asyncnnfw._runtime.jobs import watching


def _printable(value: object) -> str:
    """Escapes the control codes that a model file could aim at the terminal."""
    line = " ".join(str(value).split())
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def print_error(message: str, file: TextIO | None = None) -> None:
    """Keeps indented lines, such as each engine's reason, on lines of their own."""
    lines = "\n  ".join(map(_printable, message.split("\n  ")))
    print(f"asyncnnfw: error: {lines}", file=file or sys.stderr, flush=True)


def print_line(text: str, file: TextIO | None = None) -> None:
    print(_printable(text), file=file, flush=True)


def batching_summary(session: Session | Generator | Embedder | Reranker) -> str:
    batching = session.batching
    work = f" or {batching.max_seconds:g} s of work" if batching.max_seconds else ""
    limit = f"up to {batching.max_size} rows{work}, {batching.evidence}"
    limit += f"; padding {batching.padding}" if batching.padding else ""
    return "; ".join(filter(None, [limit if batching.enabled else "off", batching.reason]))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [["" if cell is None else _printable(cell) for cell in row] for row in rows]
    shown = [i for i in range(len(headings)) if any(row[i] for row in cells)]
    # In a narrow terminal only the wide columns are folded, so that figures stay whole.
    widths = [max(len(row[i]) for row in (headings, *cells)) for i in range(len(headings))]
    columns = (Column(headings[i], overflow="fold", no_wrap=widths[i] <= 10) for i in shown)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in cells:
        table.add_row(*(row[i] for i in shown))
    # In a pipe each row stays on one line, for grep, unless a width is given.
    width = None if sys.stdout.isatty() or "COLUMNS" in os.environ else 10_000
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


@contextmanager
def only_our_output() -> Iterator[None]:
    """Sends what an engine prints to standard error, so that our JSON can be parsed."""
    with ExitStack() as stack:
        if sys.stdout is sys.__stdout__ and sys.stdout and sys.__stderr__:
            ours = stack.enter_context(os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding))
            stack.callback(os.dup2, ours.fileno(), 1)
            stack.callback(ctypes.CDLL(None).fflush, None)  # C's own buffer may still hold some.
            stack.enter_context(redirect_stdout(ours))
            os.dup2(2, 1)
        yield


def print_json(value: object) -> None:
    print(json.dumps(value, default=_plain), flush=True)


def _plain(value: Any) -> object:
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    # A figure that was not measured is NaN, which JSON lacks.
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {k: None if isinstance(v, float) and math.isnan(v) else v for k, v in fields.items()}


def progress() -> Progress:
    """The bar is drawn only twice a second, because drawing would skew a measurement."""
    return Progress(
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,
        disable=not sys.stderr.isatty(),
    )


@contextmanager
def showing_progress() -> Iterator[None]:
    shown = ""

    def show(description: str, done: int, total: int | None) -> None:
        nonlocal shown
        if description != shown:
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(escape(_printable(description)), total=total)
            shown = description
        bar.update(bar.task_ids[0], completed=done)

    with progress() as bar, watching(show):
        yield
