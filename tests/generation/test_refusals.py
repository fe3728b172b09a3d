"""Bad prompts, settings and folders get errors that name the cause."""

import json
import math
import shutil

import numpy as np
import onnx
import pytest
from support.decoders import Reference, write_decoder

from asyncnnfw import InputError, ModelError, UnsupportedError, open_generator

pytestmark = pytest.mark.asyncio

BAD_PROMPTS = [
    ("", "empty"),
    ([], "empty"),
    (np.array([], int), "empty"),
    (None, "must be text"),
    (b"bytes", "must be text"),
    ({"role": "user", "content": "x"}, "must be text"),
    (np.zeros((1, 2), int), "must be text"),
    ("x" * 257, "257 tokens, and the context holds 256"),
    ("x" * 50_000_000, "tokens in its first"),
    ([1] * 257, "257 tokens"),
    ([{"role": "user", "content": "x" * 10_000}], "context holds 256"),
    ([{"role": "user", "content": ""}] * 1000, "1000 messages"),
    ([1, 260], "token 1 of the prompt is 260.* 0 to 259"),
    ([-1], "is -1"),
    ([10**5000], "huge integer"),
    ([1.0], "is 1.0"),
    ([True], "is True"),
    (["a", "b"], "is 'a'"),
    ("a\ud800", "Unicode"),
    ([{"role": "user"}], "message 0 must be like"),
    ([{"role": "user", "content": "x"}, 3], "message 1 must be like"),
    ([{"role": "user", "content": [{"type": "image_url"}]}], "message 0 must be like"),
    ([{"role": "robot", "content": "x"}], "template refuses.*unknown role"),
]
BAD_SETTINGS = {
    "max_tokens": [0, -1, 1.5, True, "3"],
    "temperature": [-0.1, math.nan, math.inf, None, "1", 10**400],
    "top_k": [0, -1, 2.0],
    "top_p": [0, 1.01, math.nan, "1"],
    "cache_key": [7, b"key"],
    "seed": [1.5, 1 << 64, "1"],
    "stop": ["", [""], [1], 5, b"x", ["x" * 1025], ["x"] * 257],
    "ignore_eos": ["no"],
    "timeout": [math.nan, "1"],
    "priority": [None, 0.5, 1 << 63],
}


async def test_bad_input_is_refused_before_anything_runs(tmp_path):
    async with open_generator(write_decoder(tmp_path)) as generator:
        for prompt, cause in BAD_PROMPTS:
            with pytest.raises(InputError, match=cause) as caught:
                await generator.run(prompt)
            assert len(str(caught.value)) < 300
        for name, values in BAD_SETTINGS.items():
            for value in values:
                with pytest.raises(InputError, match=f"^{name} must be"):
                    await generator.run("x", **{name: value})
        assert generator.stats().batches == generator.stats().failed == 0
        extreme = {"temperature": 1e-320, "top_k": 10**30, "top_p": 1e-320, "max_tokens": 10**30}
        assert (await generator.run("x", **extreme)).ids == Reference(tmp_path).greedy("x", 255)


@pytest.mark.parametrize("max_length", [None, 40, 2])
async def test_the_end_of_the_context_finishes_with_length(folder, max_length):
    async with open_generator(folder, max_length=max_length) as generator:
        assert generator.max_length == (max_length or 256)
        for room in 1, 0:
            result = await generator.run([5] * (generator.max_length - room))
            assert (len(result.ids), result.finish_reason) == (room, "length")
        assert len((await generator.run([5], max_tokens=None)).ids) == generator.max_length - 1


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 0},
        {"max_streams": 0},
        {"max_streams": 1025},
        {"max_length": 257},
        {"max_queue": "1"},
        {"overflow": "drop"},
        {"max_reuse_bytes": -1},
        {"share_cache": "no"},
        {"device": "tpu"},
        {"engine_options": {"speed": 11}},
    ],
    ids=str,
)
async def test_a_bad_option_is_named(tmp_path, options):
    with pytest.raises(InputError, match=next(iter(options))):
        await open_generator(write_decoder(tmp_path), **options)


async def test_an_npu_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="fixed shapes"):
        await open_generator(write_decoder(tmp_path), device="npu")


def rename(old, new):
    def change(folder):
        model = onnx.load(folder / "model.onnx")
        for value in (*model.graph.input, *model.graph.output):
            value.name = value.name.replace(old, new)
        onnx.save(model, folder / "model.onnx")

    return change


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda folder: (folder / "model.onnx").unlink(), "holds no ONNX file"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer.json"),
        (write("config.json", '{"is_encoder_decoder": true}'), "encoder-decoder"),
        (write("encoder_model.onnx", ""), "encoder-decoder"),
        (rename("attention_mask", "encoder_attention_mask"), "encoder-decoder"),
        (rename("input_ids", "inputs_embeds"), "no input 'input_ids'"),
        (rename("position_ids", "token_type_ids"), "takes 'token_type_ids'"),
        (rename("logits", "last_hidden_state"), "no output 'logits'"),
        (rename("present.1", "other.1"), "no output 'present.1.key'"),
    ],
)
async def test_what_is_no_decoder_is_told_how_to_export_one(tmp_path, change, cause):
    change(folder := write_decoder(tmp_path / "model", "plain"))
    with pytest.raises(ModelError, match=f"(?s){cause}.*models.builder.*optimum-cli export"):
        await open_generator(folder)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.onnx", "truncated or corrupt"),
        ("tokenizer.json", "cannot read .*tokenizer.json"),
        ("tokenizer_config.json", "tokenizer_config.json' is not valid JSON"),
    ],
)
async def test_a_file_that_was_cut_short_is_named(folder, name, cause):
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[: len(data) // 2])
    with pytest.raises(ModelError, match=cause):
        await open_generator(folder)


async def test_files_saved_on_windows_give_the_same_answer(folder):
    chat = [{"role": "user", "content": "é"}]
    (folder / "chat_template.jinja").write_text(
        "{% if 1 %}\n{{ messages[0].content }}\n{% endif %}é:\n"
    )
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    async with open_generator(folder) as generator:
        assert (await generator.run(chat, max_tokens=9)).ids == Reference(folder).greedy("é\né:", 9)


async def test_the_hubs_layout_and_a_choice_of_files(tmp_path):
    expected = Reference(write_decoder(tmp_path, "plain")).greedy("x", 5)
    (tmp_path / "onnx").mkdir()
    chosen = (tmp_path / "model.onnx").rename(tmp_path / "onnx" / "model_fp32.onnx")
    for path in tmp_path, chosen:
        async with open_generator(path) as generator:
            assert (await generator.run("x", max_tokens=5)).ids == expected
        (tmp_path / "onnx" / "model_q4.onnx").touch()
    with pytest.raises(ModelError, match=r"several models \(onnx/model_fp32.onnx, onnx/model_q4"):
        await open_generator(tmp_path)


async def test_a_folder_that_gives_no_context_needs_max_length(tmp_path):
    (write_decoder(tmp_path, "plain", says="ab") / "config.json").unlink()
    with pytest.raises(InputError, match="set max_length"):
        await open_generator(tmp_path)
    async with open_generator(tmp_path, max_length=50) as generator:
        assert (await generator.run("x")).ids == list(b"ab")  # The tokenizer names the end token.


@pytest.mark.parametrize(
    ("template", "error", "cause"),
    [
        (None, InputError, "no chat template"),
        ("{% if %}", ModelError, "chat template in .* is wrong"),
        ("{{ messages.__class__.__mro__ }}", ModelError, "sandbox"),
    ],
)
async def test_text_works_without_a_good_template(tmp_path, template, error, cause):
    write_decoder(tmp_path, "plain")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    async with open_generator(tmp_path) as generator:
        with pytest.raises(error, match=cause):
            await generator.run([{"role": "user", "content": "x"}])
        assert len((await generator.run("x", max_tokens=2)).text) == 2


async def test_templates_have_what_those_on_the_hub_use(tmp_path):
    template = (
        "{% for m in messages %}{%- generation -%} {{ m | tojson }} {%- endgeneration %}{% break %}"
        "{% endfor %}{{ strftime_now('%%') }}{{ bos_token }}{% if tools is not none %}!{% endif %}"
    )
    config = {
        "chat_template": [{"name": "default", "template": template}],
        "bos_token": {"content": "^"},
    }
    (write_decoder(tmp_path, "plain") / "tokenizer_config.json").write_text(json.dumps(config))
    async with open_generator(tmp_path) as generator:
        result = await generator.run([{"role": "user", "content": "<é>"}] * 2, max_tokens=9)
    assert result.ids == Reference(tmp_path).greedy('{"role": "user", "content": "<é>"}%^', 9)
