"""Real exports give the tokens that transformers does. `make language-models` makes them."""

import asyncio
import functools

import numpy as np
import onnxruntime
import pytest
from support import language_models
from support.needs import ROOT, missing, package

from asyncnnfw import open_generator
from asyncnnfw._text.tokenizer import Tokenizer

pytestmark = [pytest.mark.asyncio, pytest.mark.timeout(600)]

LICENCE = " ".join((ROOT / "LICENSE").read_text().split())
TEXTS = ["The", "Once upon a time, in a small village,", "こんにちは、世界。今日は", LICENCE[:700]]
CHATS = [
    [{"role": "user", "content": question}]
    for question in ("Why is the sky blue?", "Say yes, and nothing else.")
]
COUNT = 20


def exported(name):
    if not (language_models.FOLDER / name).is_dir():
        missing(f"{name} is not exported; run `make language-models`")
    return language_models.FOLDER / name


@functools.cache
def expected(model):
    """For each prompt: its length, the new ids without the end token, and their text."""
    transformers, source = package("transformers"), language_models.weights(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    network = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    results = []
    for prompt in TEXTS + (CHATS if tokenizer.chat_template else []):
        if isinstance(prompt, str):
            inputs = tokenizer(prompt, return_tensors="pt")
        else:
            inputs = tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, return_tensors="pt", return_dict=True
            )
        length = inputs["input_ids"].shape[1]
        ids = network.generate(**inputs, max_new_tokens=COUNT, do_sample=False)[0, length:].tolist()
        ids = [token for token in ids if token != tokenizer.eos_token_id]
        text = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        results.append((prompt, (length, ids, text.rstrip("\ufffd"))))
    return results


@pytest.mark.parametrize("name", ["smollm2", "smollm2-optimum", "distilgpt2"])
async def test_greedy_tokens_are_those_of_transformers(name, one_torch_thread):
    folder = exported(name)
    prompts, wanted = zip(*expected(language_models.EXPORTS[name][0]), strict=True)
    async with open_generator(folder, share_cache=True) as generator:
        together = await asyncio.gather(*(generator.run(p, max_tokens=COUNT) for p in prompts))
        assert generator.stats().mean_batch_size > 2
        alone = [await generator.run(prompt, max_tokens=COUNT) for prompt in prompts]
    for results in together, alone:
        assert tuple((each.prompt_tokens, each.ids, each.text) for each in results) == wanted
    assert (generator.batching.evidence, generator.batching.reason) == ("proved", None)
    assert alone[3].reused_tokens >= 128


async def test_int4_gives_one_text_alone_and_shared_which_the_stock_binding_ranks_high():
    """Its logits for a token of a prompt and of a step differ by up to 1.0."""
    folder = exported("smollm2-int4")
    tokenizer = Tokenizer((folder / "tokenizer.json").read_text(), "its tokenizer")
    prompts = [tokenizer.encode(text, True) for text in TEXTS]
    async with open_generator(folder) as generator:
        results = await asyncio.gather(*(generator.run(p, max_tokens=COUNT) for p in prompts))
        assert [await generator.run(prompt, max_tokens=COUNT) for prompt in prompts] == results
    assert generator.batching.enabled and generator.batching.reason is None
    assert_ranked_high(folder, prompts, results)


async def test_int8_gives_one_text_alone_and_shared_which_float32_ranks_high():
    folder = exported("smollm2")
    tokenizer = Tokenizer((folder / "tokenizer.json").read_text(), "its tokenizer")
    prompts = [tokenizer.encode(text, True) for text in TEXTS]
    settings = {"max_tokens": COUNT, "ignore_eos": True}
    async with open_generator(folder, precision="int8") as generator:
        results = await asyncio.gather(*(generator.run(p, **settings) for p in prompts))
        assert [await generator.run(prompt, **settings) for prompt in prompts] == results
    assert (generator.batching.evidence, generator.batching.reason) == ("proved", None)
    assert_ranked_high(folder, prompts, results)


def assert_ranked_high(folder, prompts, results):
    stock = onnxruntime.InferenceSession(folder / "model.onnx")
    feed = {each.name: np.zeros((1, 3, 0, 64), np.float32) for each in stock.get_inputs()}
    for prompt, result in zip(prompts, results, strict=True):
        ids = np.array([prompt + result.ids[:-1]])
        feed |= {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        logits = stock.run(["logits"], feed)[0][0, len(prompt) - 1 :]
        shortfall = logits.max(1) - logits[range(COUNT), result.ids]
        assert shortfall.max() < 2 and np.median(shortfall) == 0
