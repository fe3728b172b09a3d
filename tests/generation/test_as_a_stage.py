"""A generator is a stage of a pipeline, and gives its tokens."""

import functools

import pytest
from support.decoders import write_decoder
from support.needs import installed
from support.pools import until
from support.streams import collect, nothing_left

from asyncnnfw import Branches, Stage, open_generator, pipeline

installed("tokenizers")
pytestmark = pytest.mark.anyio


async def test_each_prompt_gives_its_tokens(tmp_path, monkeypatch):
    async with open_generator(write_decoder(tmp_path, says="hello")) as generator:
        tokens = await collect(pipeline(["a", "abc"], generator))
        assert "".join(token.text for token in tokens) == "hellollo"

        short = functools.partial(generator.stream, max_tokens=2)
        (result,) = await collect(pipeline(["a"], Branches(whole=generator, short=short)))
        assert {name: len(tokens) for name, tokens in result.items()} == {"whole": 5, "short": 2}

        real, calls = generator.stream, []
        monkeypatch.setattr(generator, "stream", lambda *a, **k: calls.append(k) or real(*a, **k))
        await collect(pipeline(["a"], Stage(generator, timeout=100, priority=3)))
        assert calls == [{"timeout": 100, "priority": 3}]


async def test_callers_share_it_unordered_and_leaving_stops_their_streams(endless):
    async with open_generator(endless) as generator:
        on_and_on = functools.partial(generator.stream, max_tokens=None, ignore_eos=True)
        stage, seen = Stage(on_and_on, carry=True), []
        with nothing_left():
            async with pipeline([("a", "x"), ("b", "y")], stage, ordered=False) as results:
                while min(map(seen.count, "ab")) < 10:
                    seen.append((await anext(results))[0])
        await until(lambda: generator.stats().cancelled == 2)
