"""Long lists, cancelling and closing, on each kind of loop."""

import threading

import anyio
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.needs import installed
from support.text_models import WORDS, embedder_folder, reranker_folder, vector_of

from asyncnnfw import ClosedError, DeadlineError, open_embedder, open_reranker

installed("tokenizers")
pytestmark = pytest.mark.anyio

LONG = ["the cat sat on the mat"] * 20_000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return embedder_folder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture
def tokenizing(monkeypatch):
    """Records the thread of each portion. Off the loop, a portion waits for `allowed`."""
    from asyncnnfw._text.tokenizer import Tokenizer

    def encode(self, texts):
        encode.threads.append(threading.current_thread())
        if threading.current_thread() is not loop_thread:
            encode.allowed.wait()
        return real(self, texts)

    real, loop_thread = Tokenizer.encode_plain, threading.current_thread()
    encode.threads, encode.allowed = [], threading.Event()
    monkeypatch.setattr(Tokenizer, "encode_plain", encode)
    yield encode
    encode.allowed.set()


async def until(condition):
    while not condition():
        await anyio.lowlevel.checkpoint()


async def test_a_long_list_keeps_its_order_and_never_fills_the_queue(folder):
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(WORDS, random.integers(30))) for _ in range(2000)]
    async with open_embedder(folder, max_queue=8, overflow="reject") as embedder:
        assert_allclose(await embedder.embed(texts), [vector_of(t) for t in texts], atol=2e-5)


async def test_a_lone_query_passes_a_long_list_and_cancelling_leaves_nothing(folder):
    async with open_embedder(folder, workers=1) as embedder:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(embedder.embed, LONG)
            await until(lambda: embedder.stats().completed)
            assert_allclose(await embedder.embed(["a dog"]), [vector_of("a dog")], atol=2e-5)
            tasks.cancel_scope.cancel()
        assert embedder.stats().queued == 0
    assert embedder.stats().completed < len(LONG) / 4


async def test_only_short_texts_are_tokenized_on_the_loop(folder, tokenizing):
    tokenizing.allowed.set()
    async with open_embedder(folder) as embedder:
        for texts, on_loop in (["a dog"], True), (["a"] * 100, False), (["a " * 5000], False):
            tokenizing.threads.clear()
            await embedder.embed(texts, truncate=True)
            assert [each is threading.current_thread() for each in tokenizing.threads] == [on_loop]


async def test_a_timeout_stops_the_tokenizing(folder, tokenizing):
    async with open_embedder(folder) as embedder:
        with pytest.raises(DeadlineError):
            await embedder.embed(LONG, timeout=0.01)
        tokenizing.allowed.set()
        await until(lambda: not any(each.is_alive() for each in tokenizing.threads))
        assert len(tokenizing.threads) <= 1
        with pytest.raises(DeadlineError):
            await embedder.embed(["a dog"] * 3, timeout=0)
        assert (embedder.stats().completed, embedder.stats().queued) == (0, 0)


@pytest.mark.parametrize("drain", [True, False])
async def test_closing_lets_a_list_that_has_begun_finish_only_with_drain(folder, tokenizing, drain):
    async def embed():
        if drain:
            assert_allclose(await embedder.embed(LONG[:500]), [vector_of(LONG[0])] * 500, atol=2e-5)
        else:
            with pytest.raises(ClosedError):
                await embedder.embed(LONG[:500])

    embedder = await open_embedder(folder)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(embed)
        await until(lambda: tokenizing.threads)
        tasks.start_soon(embedder.aclose, drain)
        await until(lambda: embedder.closed)
        with pytest.raises(ClosedError, match="the embedder is closed"):
            await embedder.embed([])
        tokenizing.allowed.set()
    assert embedder.stats().completed == 500 * drain


async def test_a_reranker_can_be_awaited(tmp_path):
    reranker = await open_reranker(reranker_folder(tmp_path), isolation="thread")
    assert (await reranker.score("a dog", LONG[:100])).shape == (100,)
    await reranker.aclose()
    assert (reranker.closed, reranker.isolation) == (True, "thread")


@pytest.mark.parametrize("opener", [open_embedder, open_reranker])
def test_a_plain_with_says_what_to_write(folder, opener):
    with pytest.raises(TypeError, match=f"async with asyncnnfw.{opener.__name__}"), opener(folder):
        pass
