"""A type checker knows what streams and pipelines give."""

import subprocess
import sys

from support.needs import ROOT, installed

SCRIPT = """
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack
from typing import Any, assert_type

from asyncnnfw import *


def length(text: str) -> int:
    return len(text)


async def half(number: int) -> float:
    return number / 2


def words(text: str) -> Iterator[str]:
    yield from text.split()


async def lines(texts: AsyncIterator[str]) -> AsyncIterator[bytes]:
    async for text in texts:
        yield text.encode()


async def streams(session: Session, sequence: Sequence, items: list[Any]) -> None:
    async with session.stream(items) as a, sequence.stream(items, prefetch=2) as b:
        assert_type(await anext(a), Outputs)
        assert_type(await anext(b), Outputs)
    async with session.stream(items, ordered=False) as c:
        assert_type(await anext(c), tuple[int, Outputs])
    async with session.stream(items, return_exceptions=True) as d:
        assert_type(await anext(d), Outputs | Exception)
    assert_type(await anext(aiter(merge([1], range(3)))), int)


async def pipelines(
    session: Session, generator: Generator, embedder: Embedder, items: list[Any]
) -> None:
    async with pipeline(items, length, session) as a:
        async for outputs in a:
            assert_type(outputs, Outputs)
        assert_type(a.stats()["length"].working, float)
    async with pipeline(items, session, length) as b, pipeline(items, half) as c:
        assert_type(await anext(b), int)
        assert_type(await anext(c), float)
    async with pipeline(items, words, ordered=False) as d, pipeline(items, Stage(generator)) as e:
        assert_type(await anext(d), str)
        assert_type(await anext(e), Token)
    async with pipeline(items, Stage(embedder)) as f, pipeline(items, Branches(a=half)) as g:
        assert_type((await anext(f)).ndim, int)
        assert_type(await anext(g), dict[str, Any])
    async with pipeline(items, Stage(lines, whole=True)) as h:
        assert_type(await anext(h), bytes)
    async with pipeline(items, Stage(session, timeout=1)) as i, pipeline(items, Stage(half)) as j:
        assert_type(await anext(i), Outputs)
        assert_type(await anext(j), float)
    async with pipeline(items, Stage(length, name="n")) as k:
        assert_type(await anext(k), int)
    async with pipeline(items, Stage(half, carry=True)) as m:
        assert_type(await anext(m), Any)
    async with pipeline(items, half, return_exceptions=True) as n, pipeline(items) as o:
        assert_type(await anext(n), Any)
        assert_type(await anext(o), Any)
    stages: list[Stage] = [Stage(half), Stage(session)]
    async with pipeline(items, *stages) as p, pipeline(items, lambda x: x + 1) as q:
        assert_type(await anext(p), Any)
        assert_type(await anext(q), Any)
    async with AsyncExitStack() as stack:
        assert_type(await anext(await stack.enter_async_context(pipeline(items, length))), int)
"""


def test_mypy_infers_the_results(tmp_path):
    installed("mypy")
    (script := tmp_path / "script.py").write_text(SCRIPT)
    options = ["--strict", "--follow-imports=silent", f"--cache-dir={tmp_path / 'cache'}"]
    command = [sys.executable, "-m", "mypy", *options, script]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
