"""Text never holds half a character or any part of a stop string."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.decoders import END, byte_tokenizer, tokenizer_json, write_decoder
from support.scripts import write_script

from asyncnnfw import open_generator
from asyncnnfw._generation.text import Detokenizer
from asyncnnfw._text.tokenizer import Tokenizer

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
        ({"stop": " three<|end|>"}, "né 🙂! one, two. STOP", 30, "stop"),
        ({"stop": ["end", "|>"], "ignore_eos": True, "max_tokens": 32}, SAYS, 32, "length"),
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


@pytest.mark.asyncio
@pytest.mark.parametrize("special", [(), ["<|turn|>"]])
async def test_a_stop_string_may_hold_a_special_token(tmp_path, special):
    folder = write_script(tmp_path, "Yes.<|turn|>bot No.<|turn|>user More", special=special)
    async with open_generator(folder) as generator:
        got = await generator.run("<|reply|>", stop="<|turn|>user")
    assert got.text == ("Yes.bot No." if special else "Yes.<|turn|>bot No.")


def with_byte_fallback():
    """As Llama 2's: a word's space is dropped at the start, and rare characters are bytes."""
    pieces = ["<unk>", "▁", "a", "b", "▁a", "ab", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": ["▁ a", "a b"], "byte_fallback": True}
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    normalizer = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    decoder = {"type": "Sequence", "decoders": steps}
    return tokenizer_json(model, {}, normalizer=normalizer, decoder=decoder)


texts = st.text("ab é🙂語", max_size=30)


TOKENIZERS = [Tokenizer(text, "a tokenizer") for text in (byte_tokenizer(), with_byte_fallback())]


@pytest.mark.parametrize("tokenizer", TOKENIZERS, ids=["bpe", "spm"])
@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    prompt=texts,
    answer=texts,
    stops=st.lists(st.text("ab é🙂", min_size=1, max_size=3), max_size=3),
)
def test_the_pieces_add_up_to_the_text_before_the_first_stop(tokenizer, prompt, answer, stops):
    maker = Detokenizer(tokenizer, tokenizer.encode("b" + prompt, False), stops)
    ids, pieces = tokenizer.encode(answer, False), []
    while len(pieces) < len(ids) and not maker.stopped:
        pieces.append(maker.add(ids[len(pieces)]))
    text = "".join(pieces) + maker.finish()
    assert answer.startswith(text) and not any(stop in text for stop in stops)
    assert maker.stopped == any(stop in answer for stop in stops)
    assert answer[len(text) :].startswith(tuple(stops)) if maker.stopped else text == answer


@pytest.mark.parametrize("tokenizer", TOKENIZERS, ids=["bpe", "spm"])
def test_the_bytes_of_tokens_add_up_to_their_text(tokenizer):
    ids = tokenizer.encode(text := "ab a\né🙂Ġ", False)
    assert b"".join(map(tokenizer.bytes_of, ids)) == text.encode()


def test_only_a_text_that_goes_on_from_a_word_begins_with_a_space():
    tokenizer = TOKENIZERS[1]
    (word,) = tokenizer.encode(" a", False)
    assert [Detokenizer(tokenizer, prompt, ()).add(word) for prompt in ([], [word])] == ["a", " a"]
