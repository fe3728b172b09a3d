"""Penalties, biases, logprobs and timing, against the stock binding's logits."""

import asyncio
import pickle

import numpy as np
import pytest
from support.decoders import Reference, write_decoder

from asyncnnfw import DeadlineError, InputError, open_generator

pytestmark = pytest.mark.asyncio

PROMPT = [*b"the sky"]


def greedy(
    reference, presence_penalty=0, frequency_penalty=0, repetition_penalty=1, logit_bias=None
):
    ids = []
    for _ in range(30):
        logits, seen = reference.logits(PROMPT + ids).astype(float), [*{*PROMPT, *ids}]
        logits[seen] *= np.where(logits[seen] < 0, repetition_penalty, 1 / repetition_penalty)
        counts = np.bincount(np.array(ids, int), minlength=len(logits))
        logits -= counts * frequency_penalty + (counts > 0) * presence_penalty
        for token, bias in (logit_bias or {}).items():
            logits[token] += bias
        ids.append(int(logits.argmax()))
    return ids


async def test_each_stream_has_its_own_adjustments(folder):
    cases = [
        {},
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.7},
        {"presence_penalty": -2, "frequency_penalty": 0.3},
        {"repetition_penalty": 1.8},
        {"logit_bias": {ord("!"): 33, ord("e"): -100}},
    ]
    async with open_generator(folder) as generator:
        results = await asyncio.gather(*(generator.run(PROMPT, max_tokens=30, **c) for c in cases))
    expected = [greedy(Reference(folder), **case) for case in cases]
    assert [result.ids for result in results] == expected
    assert len(set(map(tuple, expected))) == len(cases)


async def test_logprobs_are_the_models_own_whatever_is_chosen(folder):
    async with open_generator(folder) as generator:
        got = await generator.run(
            PROMPT, max_tokens=6, logprobs=3, temperature=2, logit_bias={33: 34}
        )
        assert (await generator.run(PROMPT, max_tokens=1, logprobs=0)).logprobs[0].top == ()
        assert (await generator.run(PROMPT, max_tokens=1)).logprobs == ()
    assert [(each.id, each.bytes) for each in got.logprobs] == [(i, bytes([i])) for i in got.ids]
    for place, each in enumerate(got.logprobs):
        logits = Reference(folder).logits(PROMPT + got.ids[:place])
        expected = logits - np.logaddexp.reduce(logits)
        assert [other.id for other in each.top] == np.argsort(-logits)[:3].tolist()
        for other in each, *each.top:
            assert other.value == pytest.approx(expected[other.id], abs=1e-3)
    assert pickle.loads(pickle.dumps(got)) == got


async def test_a_stop_token_ends_the_answer_and_is_no_part_of_it(tmp_path):
    async with open_generator(write_decoder(tmp_path, says="one, two")) as generator:
        got = await generator.run("x", stop_token_ids=[ord(",")], ignore_eos=True)
    assert (got.text, got.ids, got.finish_reason) == ("one", [*b"one"], "stop")


@pytest.mark.parametrize(
    "settings",
    [
        {"presence_penalty": 2.1},
        {"frequency_penalty": float("nan")},
        {"repetition_penalty": 0},
        {"logit_bias": {260: 1}},
        {"logit_bias": {"1": 1}},
        {"logit_bias": {1: 101}},
        {"logprobs": 21},
        {"stop_token_ids": [-1]},
        {"stop_token_ids": [1] * 257},
        {"parallel_tool_calls": 1},
    ],
    ids=lambda settings: next(iter(settings)),
)
async def test_a_setting_past_its_limit_is_refused(endless, settings):
    async with open_generator(endless, isolation="thread") as generator:
        with pytest.raises(InputError, match=f"^{next(iter(settings))} must be"):
            await generator.run("a", **settings)


async def test_timing_says_where_a_streams_time_went(endless):
    async with open_generator(endless, max_streams=1) as generator:
        first, second = await asyncio.gather(*(generator.run("a", max_tokens=9) for _ in "12"))
        with pytest.raises(
            DeadlineError, match="the stream timed out while it was running"
        ) as late:
            await generator.run("a", max_tokens=None, timeout=0.05)
    for timing in first.timing, second.timing:
        assert 0 <= timing.queued < timing.first_token < timing.total
    assert late.value.state == "running"


async def test_a_generation_is_a_span_that_holds_no_text(tmp_path, spans):
    async with open_generator(write_decoder(tmp_path, says="hidden")) as generator:
        with spans.under("caller") as caller:
            got = await generator.run("?")
        with pytest.raises(InputError):
            await generator.run([{"secret": 1}])
        async with generator.stream("?"):
            pass
    done, refused, left = spans("asyncnnfw.generate")
    assert done.parent.span_id == caller.context.span_id
    assert done.attributes["asyncnnfw.first_token"] == got.timing.first_token
    assert done.attributes["asyncnnfw.generated_tokens"] == 6
    assert refused.attributes["error.type"] == "InputError"
    assert left.attributes["asyncnnfw.cancelled"]
    assert "hidden" not in spans.text() and "secret" not in spans.text()
