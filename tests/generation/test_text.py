"""Text never holds half a character or any part of a stop string."""

from types import SimpleNamespace

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from support.decoders import END, byte_tokenizer, write_decoder

from asyncnnfw import open_generator
from asyncnnfw._generation.text import TextMaker

SAYS = "né 🙂! one, two. STOP three"


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("options", "text", "count", "reason"),
    [
        ({}, SAYS, 30, "stop"),
        ({"max_tokens": 30}, SAYS, 30, "length"),
        ({"max_tokens": 6}, "né ", 6, "length"),
        ({"stop": "STOP"}, "né 🙂! one, two. ", 24, "stop"),
        ({"stop": "STOP", "max_tokens": 24}, "né 🙂! one, two. ", 24, "stop"),
        ({"stop": "STOP", "max_tokens": 22}, "né 🙂! one, two. ST", 22, "length"),
        ({"stop": ["two", "🙂"]}, "né ", 8, "stop"),
        ({"stop": ["STORY", "threes"]}, SAYS, 30, "stop"),
        ({"ignore_eos": True, "stop": ["<|end|>", "three!"]}, SAYS, 31, "stop"),
        ({"ignore_eos": True, "max_tokens": 33}, SAYS, 33, "length"),
    ],
)
async def test_how_a_stream_ends(tmp_path, options, text, count, reason):
    async with open_generator(write_decoder(tmp_path, says=SAYS)) as generator:
        async with generator.stream("x", **options) as stream:
            tokens = [token async for token in stream]
    assert ("".join(token.text for token in tokens), stream.finish_reason) == (text, reason)
    assert [token.id for token in tokens] == [*SAYS.encode(), END, END, END][:count]
    assert (generator.stats().completed, generator.stats().cancelled) == (1, 0)


def with_byte_fallback():
    """As Llama 2's: a word's space is dropped at the start, and rare characters are bytes."""
    pieces = ["<unk>", "▁", "a", "b", "▁a", "ab", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True)
    tokenizer, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer


texts = st.text("ab é🙂語", max_size=30)


@pytest.mark.parametrize("tokenizer", [byte_tokenizer(), with_byte_fallback()], ids=["bpe", "spm"])
@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    prompt=texts,
    answer=texts,
    stops=st.lists(st.text("ab é🙂", min_size=1, max_size=3), max_size=3),
)
def test_the_pieces_add_up_to_the_text_before_the_first_stop(tokenizer, prompt, answer, stops):
    vocabulary = SimpleNamespace(decode=tokenizer.decode, unprinted=lambda _: None)
    maker = TextMaker(vocabulary, tokenizer.encode("b" + prompt).ids, stops)
    ids, pieces = tokenizer.encode(answer).ids, []
    while len(pieces) < len(ids) and not maker.stopped:
        pieces.append(maker.add(ids[len(pieces)]))
    text = "".join(pieces) + maker.finish()
    assert answer.startswith(text) and not any(stop in text for stop in stops)
    assert maker.stopped == any(stop in answer for stop in stops)
    assert answer[len(text) :].startswith(tuple(stops)) if maker.stopped else text == answer
