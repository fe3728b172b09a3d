"""A stream's tokens are those that the model gives its prompt alone, whoever else is running."""

import asyncio
import collections
import re

import numpy as np
import pytest
from support.decoders import END, FAILS, POISON, START, Reference, write_decoder
from support.pools import until

from asyncnnfw import InferenceError, ModelError, open_generator
from asyncnnfw._generation import loading, trials
from asyncnnfw._proof.analysis import Analysis

pytestmark = pytest.mark.asyncio


def prompts(count, longest=150, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(0, 256, random.integers(1, longest)).tolist() for _ in range(count)]


async def check_crowd(folder, **options):
    """Streams of many lengths join and leave. Returns the generator, closed."""
    reference = Reference(folder)
    work = [(prompt, 3 + 7 * i % 23) for i, prompt in enumerate([[7], *prompts(13)])]
    async with open_generator(folder, max_streams=5, **options) as generator:
        results = await asyncio.gather(*(generator.run(p, max_tokens=n) for p, n in work))
    assert [result.ids for result in results] == [reference.greedy(p, n) for p, n in work]
    return generator


async def test_streams_of_different_lengths_share_steps_and_keep_their_answers(folder):
    generator = await check_crowd(folder)
    assert generator.batching.enabled and generator.batching.reason is None
    assert generator.batching.evidence == "proved"
    assert generator.stats().mean_batch_size > 1.5


@pytest.mark.parametrize(
    ("quirk", "enabled", "reason"),
    [
        ("no_positions", True, "equal length.*padding on either side"),
        ("no_mask", True, "equal length.*no mask"),
        ("one_row", False, "fixed at 1 row"),
        ("mixes", False, "ReduceMax"),
        ("one_token", True, None),
        ("hub_inputs", True, None),
    ],
)
async def test_only_what_is_safe_is_shared(tmp_path, quirk, enabled, reason):
    batching = (await check_crowd(write_decoder(tmp_path, "plain", quirk=quirk))).batching
    assert batching.enabled == enabled
    assert re.search(reason, batching.reason) if reason else batching.reason is None


async def test_the_trials_find_mixing_that_the_graph_does_not_show(tmp_path, monkeypatch):
    monkeypatch.setattr(loading._Opening, "_analyse", lambda *_: Analysis(doubt="unknown"))
    generator = await check_crowd(write_decoder(tmp_path, "gqa", quirk="mixes"))
    assert not generator.batching.enabled
    assert "other streams" in generator.batching.reason


@pytest.mark.parametrize("int4", [False, True])
async def test_a_cache_that_changes_the_answer_is_refused(tmp_path, int4):
    with pytest.raises(ModelError, match="past comes from its cache"):
        await open_generator(write_decoder(tmp_path, "plain", quirk="stale_cache", int4=int4))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("family", "quirk", "pads", "reuses"),
    [
        ("gqa", None, True, True),
        ("plain", None, True, True),
        ("plain", "one_token", True, False),
        ("plain", "no_positions", False, True),
    ],
)
async def test_the_rounding_of_int4_hides_no_fault(tmp_path, family, quirk, pads, reuses, seed):
    write_decoder(tmp_path, family, quirk=quirk, int4=True, seed=seed)
    async with open_generator(tmp_path) as generator:
        for _ in range(2):
            result = await generator.run("x" * 40, max_tokens=1, cache_key="x")
    assert generator.batching.enabled
    assert (generator.batching.reason is None, result.reused_tokens > 0) == (pads, reuses)


async def test_dynamic_int8_runs_alone_and_repeats_itself_after_losing_its_slot(tmp_path):
    write_decoder(tmp_path, "plain", quirk="dynamic")
    async with open_generator(tmp_path, max_streams=1) as generator:
        for prompt in prompts(4, longest=100):
            alone = await generator.run(prompt, max_tokens=150)
            async with generator.stream(prompt, max_tokens=150) as paused:
                await generator.run("another", max_tokens=1)
                assert [token.id async for token in paused] == alone.ids
    assert "DynamicQuantizeLinear" in generator.batching.reason
    assert generator.stats().reused_tokens == 0


@pytest.mark.parametrize("family", ["gqa", "plain"])
async def test_a_float16_model(tmp_path, family):
    reference = Reference(write_decoder(tmp_path, family, quirk="half"))
    async with open_generator(tmp_path) as generator:
        results = await asyncio.gather(*(generator.run(p, max_tokens=8) for p in prompts(4)))
    assert generator.batching.reason is None
    for prompt, result in zip(prompts(4), results, strict=True):
        for place, token in enumerate(result.ids):
            logits = reference.logits(prompt + result.ids[:place])
            assert logits[token] >= logits.max() - 0.03


async def test_a_chat_goes_through_its_template(folder):
    chat = [{"role": "user", "content": [{"type": "text", "text": t} for t in ("H", "é")]}]
    ids = [START, *"user:Hé".encode(), END, START, *b"assistant:"]
    async with open_generator(folder) as generator:
        result = await generator.run(chat, max_tokens=12)
        for same in ids, tuple(ids), np.array(ids):
            assert (await generator.run(same, max_tokens=12)).ids == result.ids
    assert result.ids == Reference(folder).greedy(ids, 12)
    assert (result.text, result.prompt_tokens) == (bytes(result.ids).decode(), len(ids))


async def test_a_seed_gives_the_same_tokens_alone_and_among_others(folder):
    options = {"max_tokens": 30, "temperature": 1.5, "top_k": 20, "top_p": 0.95}
    async with open_generator(folder) as generator:
        alone = [await generator.run("seeds", seed=seed, **options) for seed in (0, 1, -1)]
        crowd = await asyncio.gather(
            *(generator.run(prompt, **options) for prompt in prompts(5)),
            *(generator.run("seeds", seed=seed, **options) for seed in (0, 1, -1, None, None)),
        )
    assert [each.ids for each in crowd[5:8]] == [each.ids for each in alone]
    assert len({each.text for each in crowd[5:]}) == 5


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1}, {"temperature": 2, "top_k": 5}, {"temperature": 0.7, "top_p": 0.7}],
)
async def test_samples_follow_the_models_probabilities(tmp_path, options):
    logits = Reference(write_decoder(tmp_path)).logits([1, 2]).astype(float)
    order = np.argsort(-logits)[: options.get("top_k")]
    odds = np.exp(logits[order] / options["temperature"])
    odds = odds[np.cumsum(odds) - odds < options.get("top_p", 1) * odds.sum()]
    expected = dict(zip(order.tolist(), 2000 * odds / odds.sum(), strict=False))
    async with open_generator(tmp_path) as generator:
        runs = (generator.run([1, 2], max_tokens=1, seed=seed, **options) for seed in range(2000))
        counts = collections.Counter(each.ids[0] for each in await asyncio.gather(*runs))
    assert counts.keys() <= expected.keys()
    assert all(abs(counts[token] - n) <= 4 * n**0.5 + 1 for token, n in expected.items())


async def test_a_chats_next_turn_reuses_its_cache(folder):
    chat = [{"role": "user", "content": "tell me " * 12}]
    async with open_generator(folder) as generator:
        first = await generator.run(chat, max_tokens=40, cache_key="chat")
        chat += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "and?"}]
        second = await generator.run(chat, max_tokens=20, cache_key="chat")
        stats = generator.stats()
    async with open_generator(folder, share_cache=True, max_reuse_bytes=0) as generator:
        await generator.run(chat, max_tokens=1)
        fresh = await generator.run(chat, max_tokens=20)
    assert second.ids == fresh.ids
    assert first.reused_tokens == fresh.reused_tokens == 0
    assert second.reused_tokens == (first.prompt_tokens + 39) // 16 * 16 == stats.reused_tokens
    assert stats.prompt_tokens == first.prompt_tokens + second.prompt_tokens


@pytest.mark.parametrize("together", [False, True])
async def test_only_streams_with_one_key_share_a_cache(folder, together):
    keys = [None, None, "", "", "a", "b", "A", "a\0", "\ud800", "shared", "a"]
    async with open_generator(folder) as generator:
        runs = [generator.run("x" * 150, max_tokens=20, cache_key=key) for key in keys]
        results = await asyncio.gather(*runs) if together else [await run for run in runs]
    assert [result.reused_tokens for result in results] == [0] * 10 + [144]


async def test_a_stream_with_no_key_leaves_nothing_unless_it_loses_its_slot(folder):
    async with open_generator(folder, max_streams=1) as generator:
        alone = await generator.run("x" * 40, max_tokens=100)
        await generator.run("y", max_tokens=1)
        assert generator.stats().reuse_bytes == 0
        async with generator.stream("x" * 40, max_tokens=100) as paused:
            assert (await generator.run("x" * 40, max_tokens=1)).reused_tokens == 0
            assert generator.stats().reuse_bytes > 0
            assert [token.id async for token in paused] == alone.ids


@pytest.mark.parametrize(
    ("family", "quirk"), [("gqa", None), ("plain", None), ("plain", "no_mask")]
)
async def test_a_filler_row_changes_no_answer(tmp_path, monkeypatch, family, quirk):
    """Whether a model needs one depends on the CPU."""
    monkeypatch.setattr(trials.Trials, "_needs_filler", lambda *_: True)
    await check_crowd(write_decoder(tmp_path, family, quirk=quirk))
    async with open_generator(tmp_path) as generator:
        assert (await generator.run("abc", max_tokens=9)).ids == Reference(tmp_path).greedy(
            "abc", 9
        )
        async with generator.stream("abc", max_tokens=100):
            await until(lambda: generator.stats().held_tokens == 3 + 63)


@pytest.mark.parametrize("max_streams", [1, 2])
async def test_int4_gives_one_text_alone_among_others_and_after_losing_its_slot(
    tmp_path, max_streams
):
    write_decoder(tmp_path, "gqa", int4=True)
    settings = {"max_tokens": 150, "temperature": 1, "seed": 0, "ignore_eos": True}
    async with open_generator(tmp_path, max_streams=max_streams, max_reuse_bytes=0) as generator:
        alone = [await generator.run(prompt, **settings) for prompt in prompts(6, longest=100)]
        async with generator.stream(prompts(1, longest=100)[0], **settings) as paused:
            runs = (generator.run(prompt, **settings) for prompt in prompts(6, longest=100))
            assert await asyncio.gather(*runs) == alone
            assert [token.id async for token in paused] == alone[0].ids


async def test_streams_that_arrive_together_compute_a_shared_beginning_once(folder):
    work = [list(range(192)) + prompt for prompt in prompts(6, longest=20)]
    async with open_generator(folder, share_cache=True) as generator:
        results = await asyncio.gather(*(generator.run(p, max_tokens=5) for p in work))
    assert [each.ids for each in results] == [Reference(folder).greedy(p, 5) for p in work]
    assert sorted(each.reused_tokens for each in results) == [0] + [192] * 5


async def test_reuse_keeps_to_its_bound_and_forgets_the_oldest(folder):
    work = [[i] * 65 for i in range(5)]
    bound = 8 * 16 * 512  # Two of these prompts.
    async with open_generator(folder, share_cache=True, max_reuse_bytes=bound) as generator:
        for prompt in work:
            await generator.run(prompt, max_tokens=1)
            assert 0 < generator.stats().reuse_bytes <= bound
        again = [await generator.run(prompt, max_tokens=4) for prompt in work[::-1]]
    assert [each.reused_tokens for each in again] == [64, 64, 0, 0, 0]
    assert [each.ids for each in again] == [Reference(folder).greedy(p, 4) for p in work[::-1]]


@pytest.mark.parametrize("family", ["gqa", "plain"])
@pytest.mark.parametrize(("bad", "cause"), [(FAILS, "out of data bounds"), (POISON, "NaN")])
async def test_a_failure_ends_only_its_own_stream(tmp_path, family, bad, cause):
    """Only a stream that passes position 100 is given the bad token."""
    write_decoder(tmp_path, family, says=[*b"a" * 100, bad, *b"b" * 99])
    work = [[1] * 3, [2] * 20, [3] * 90, [4] * 40, [5] * 120, [6, bad, 6]]
    async with open_generator(tmp_path) as generator:
        runs = (generator.run(prompt, max_tokens=50) for prompt in work)
        results = await asyncio.gather(*runs, return_exceptions=True)
        assert (await generator.run([3] * 90, max_tokens=5)).text == "aaaaa"
    for failed in results.pop(5), results.pop(2):
        assert isinstance(failed, InferenceError) and cause in str(failed)
    assert [each.text for each in results] == ["a" * 50] * 3 + ["b" * 50]
    assert (generator.stats().failed, generator.stats().completed) == (2, 5)
