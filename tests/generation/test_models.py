"""Ready ONNX decoders: their names, windows, end tokens and precision."""

import asyncio
import importlib.util
import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.decoders import END, HEADS, LAYERS, SIZE, Reference, write_decoder

from asyncnnfw import ModelError, UnsupportedError, open_generator
from asyncnnfw._generation import trials

pytestmark = pytest.mark.asyncio

PROMPTS = [np.random.default_rng(n).integers(0, 256, n).tolist() for n in (1, 9, 40, 70, 150)]


def change_json(file, change):
    settings = json.loads(file.read_text()) if file.exists() else {}
    change(settings)
    file.write_text(json.dumps(settings))


def answers_of(folder):
    return [Reference(folder).greedy(prompt, 30) for prompt in PROMPTS]


async def crowd(folder, **options):
    """Returns each prompt's tokens, which must be the same alone as among others."""
    async with open_generator(folder, **options) as generator:
        together = await asyncio.gather(*(generator.run(p, max_tokens=30) for p in PROMPTS))
        alone = [await generator.run(prompt, max_tokens=30) for prompt in PROMPTS]
    assert [each.ids for each in alone] == [each.ids for each in together]
    return [each.ids for each in together], generator.batching


def set_names(folder, inputs, outputs):
    def change(config):
        decoder = config.setdefault("model", {}).setdefault("decoder", {})
        decoder.update(inputs=inputs, outputs=outputs)

    change_json(folder / "genai_config.json", change)


async def test_tensors_have_the_names_that_genai_config_gives(folder):
    expected, model = answers_of(folder), onnx.load(folder / "model.onnx")
    new = {"input_ids": "ids", "attention_mask": "seen", "logits": "scores"}
    for layer in range(LAYERS):
        for kind in "key", "value":
            new[f"past_key_values.{layer}.{kind}"] = f"{kind}[{layer}]"
            new[f"present.{layer}.{kind}"] = f"new_{kind}_{layer}"
    for value in *model.graph.input, *model.graph.output:
        value.name = new.get(value.name, value.name)
    for names in (each for node in model.graph.node for each in (node.input, node.output)):
        names[:] = [new.get(name, name) for name in names]
    onnx.save(model, folder / "model.onnx")
    inputs = {"input_ids": "ids", "attention_mask": "seen"}
    inputs |= {"past_key_names": "key[%d]", "past_value_names": "value[%d]"}
    outputs = {"present_key_names": "new_key_%d", "present_value_names": "new_value_%d"}
    set_names(folder, inputs, outputs | {"logits": "scores"})
    answers, batching = await crowd(folder)
    assert (answers, batching.evidence, batching.reason) == (expected, "proved", None)


async def test_one_tensor_may_hold_a_layers_keys_and_values(tmp_path):
    expected = answers_of(write_decoder(tmp_path, "plain"))
    graph = (model := onnx.load(tmp_path / "model.onnx")).graph
    del graph.input[-2 * LAYERS :], graph.output[1:]
    for name, value in ("first", 0), ("second", 1), ("front", [0]):
        graph.initializer.append(numpy_helper.from_array(np.array(value), name))
    for layer in range(LAYERS):
        for values, name in (graph.input, "past"), (graph.output, "present"):
            shape = [2, "batch", HEADS, f"{name} tokens", SIZE]
            values.append(helper.make_tensor_value_info(f"{name}_{layer}", 1, shape))
        wide = [f"wide.{layer}.{kind}" for kind in ("key", "value")]
        for kind, index, half in zip(("key", "value"), ("first", "second"), wide, strict=True):
            past = f"past_key_values.{layer}.{kind}"
            graph.node.insert(0, helper.make_node("Gather", [f"past_{layer}", index], [past]))
            graph.node.append(
                helper.make_node("Unsqueeze", [f"present.{layer}.{kind}", "front"], [half])
            )
        graph.node.append(helper.make_node("Concat", wide, [f"present_{layer}"], axis=0))
    onnx.save(model, tmp_path / "model.onnx")
    set_names(tmp_path, {"past_names": "past_%d"}, {"present_names": "present_%d"})
    answers, batching = await crowd(tmp_path)
    assert (answers, batching.enabled, batching.reason) == (expected, True, None)


def set_attention(folder, **attributes):
    model = onnx.load(folder / "model.onnx")
    for node in model.graph.node:
        if node.op_type == "GroupQueryAttention":
            node.attribute.extend(helper.make_attribute(*each) for each in attributes.items())
    onnx.save(model, folder / "model.onnx")


async def test_a_window_is_kept_however_the_export_states_it(tmp_path):
    short_cache, left_out = (write_decoder(tmp_path / name) for name in "ab")
    set_attention(short_cache, local_window_size=20)
    expected = answers_of(short_cache)
    assert expected != answers_of(left_out)
    set_attention(short_cache, sliding_window_cache=1)
    (left_out / "config.json").write_text('{"model_type": "mistral", "sliding_window": 20}')
    for folder in short_cache, left_out:
        answers, batching = await crowd(folder)
        assert (answers, batching.reason) == (expected, None)


@pytest.mark.parametrize(
    ("token", "number", "cause"),
    [
        ("<|nowhere|>", END, r"is '<\|nowhere\|>', which its tokenizer lacks"),
        (None, 50256, "has the id 50256, and the model writes only 0 to 259"),
    ],
)
async def test_an_end_token_that_cannot_be_found_is_an_error(tmp_path, token, number, cause):
    write_decoder(tmp_path, "plain")
    change_json(tmp_path / "tokenizer_config.json", lambda each: each.update(eos_token=token))
    change_json(tmp_path / "config.json", lambda each: each.update(eos_token_id=number))
    with pytest.raises(ModelError, match=f"the end token of .* {cause}"):
        await open_generator(tmp_path)


async def test_an_end_token_that_only_tokenizer_config_lists_ends_an_answer(tmp_path):
    write_decoder(tmp_path, "plain", says="ab")
    (tmp_path / "config.json").write_text('{"n_positions": 99}')
    change_json(tmp_path / "tokenizer.json", lambda each: each.update(added_tokens=[]))
    listed = {"added_tokens_decoder": {END: {"content": "<|end|>", "special": True}}}
    change_json(tmp_path / "tokenizer_config.json", lambda each: each.update(listed))
    async with open_generator(tmp_path) as generator:
        result = await generator.run("<|end|>")
    assert (result.prompt_tokens, result.text, result.finish_reason) == (1, "ab", "stop")


@pytest.mark.parametrize("apart", [False, True])
async def test_int8_is_close_to_float_and_the_same_among_others(folder, apart):
    reference, file = Reference(folder), folder / "model.onnx"
    onnx.save(onnx.load(file), file, save_as_external_data=apart, location="weights")
    answers, batching = await crowd(folder, precision="int8")
    shortfalls = [
        (logits := reference.logits(prompt + answer[:place])).max() - logits[token]
        for prompt, answer in zip(PROMPTS, answers, strict=True)
        for place, token in enumerate(answer)
    ]
    assert 0 < np.mean(shortfalls) < 0.01 and batching.enabled


async def test_int8_is_never_ignored(tmp_path):
    with pytest.raises(ModelError, match="quantized to 4 bits already; leave precision out"):
        await open_generator(write_decoder(tmp_path / "4", int4=True), precision="int8")
    folder = write_decoder(tmp_path / "8", "plain", quirk="dynamic")
    assert (await crowd(folder, precision="int8"))[0] == (await crowd(folder))[0]


@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize("quirk", [None, "stale_cache", "one_token"])
async def test_large_rounding_is_told_from_a_fault(tmp_path, monkeypatch, quirk, ours):
    """A value that tips to another integer is played by noise, on the texts of the first trials."""
    write_decoder(tmp_path, "plain", quirk=quirk)
    if not ours:
        monkeypatch.setattr("asyncnnfw._generation.graph._rounds", lambda _: True)
    whole = trials.Trials._whole

    def tipped(self, text):
        tips = self.is_quantized and (ours or text in self._texts(260))
        return whole(self, text) + tips * np.random.default_rng(0).normal(size=260)

    monkeypatch.setattr(trials.Trials, "_whole", tipped)
    opening = open_generator(tmp_path, precision="int8" if ours else "float32", share_cache=True)
    if quirk == "stale_cache":
        with pytest.raises(ModelError, match="past comes from its cache"):
            await opening
        return
    async with opening as generator:
        results = [await generator.run("x" * 40, max_tokens=1) for _ in range(2)]
    assert (results[1].reused_tokens > 0) == (quirk is None)


@pytest.mark.parametrize(
    ("config", "error", "cause"),
    [
        ({}, UnsupportedError, r"needs onnxruntime_genai.*pip install '.\[export\]'"),
        ({"architectures": ["BertModel"]}, ModelError, "architecture 'BertModel'"),
        ({"quantization_config": {"bits": 4}}, ModelError, "quantized weights"),
    ],
)
async def test_what_cannot_be_exported_says_why(tmp_path, monkeypatch, config, error, cause):
    (write_decoder(tmp_path, "plain") / "model.onnx").rename(tmp_path / "model.safetensors")
    config = {"architectures": ["LlamaForCausalLM"]} | config
    (tmp_path / "config.json").write_text(json.dumps(config))
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if "genai" in name else find(name)
    )
    with pytest.raises(error, match=cause):
        await open_generator(tmp_path)
