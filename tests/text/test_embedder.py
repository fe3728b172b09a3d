"""An embedder follows its model's files. The tiny model's results are worked out in NumPy."""

import json
import math
import shutil

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from support.needs import installed
from support.text_models import (
    CLS,
    MAX_LENGTH,
    SEP,
    SIZE,
    VOCABULARY,
    embedder_folder,
    hidden_states,
    ids_of,
    reranker_folder,
    transformer_folder,
    vector_of,
    write_json,
    write_modules,
)

from asyncnnfw import InputError, ModelError, open_embedder
from asyncnnfw._text.embedder import embed_counted
from asyncnnfw._text.encoder import files_of

installed("tokenizers")
pytestmark = pytest.mark.asyncio

TEXTS = ["the cat sat on the mat", "", "a dog", "what is red , what is blue . the cat"]
MEAN = "Pooling", {"pooling_mode": "mean"}
POOLINGS = {
    "cls": lambda h, places: h[0],
    "max": lambda h, places: h.max(0),
    "mean": lambda h, places: h.mean(0),
    "mean_sqrt_len_tokens": lambda h, places: h.sum(0) / math.sqrt(len(h)),
    "weightedmean": lambda h, places: places @ h / places.sum(),
    "lasttoken": lambda h, places: h[-1],
}


def pooled(text, modes=("mean",), skipped=0):
    hidden = hidden_states([CLS, *ids_of(text), SEP])
    places = np.arange(1, len(hidden) + 1)
    return np.concatenate([POOLINGS[mode](hidden[skipped:], places[skipped:]) for mode in modes])


def close(got, expected):
    assert_allclose(got, expected, atol=2e-5)


async def embedded(folder, texts=TEXTS, **settings):
    async with open_embedder(folder) as embedder:
        assert (embedder.batching.evidence, embedder.batching.padding) == ("proved", "proved")
        vectors = await embedder.embed(texts, **settings)
        assert (vectors.shape, vectors.dtype) == ((len(texts), embedder.size), np.float32)
        return vectors


async def test_it_describes_itself_and_only_the_vector_leaves_the_engine(tmp_path):
    async with open_embedder(embedder_folder(tmp_path)) as embedder:
        close(await embedder.embed(TEXTS), [vector_of(text) for text in TEXTS])
        assert (await embedder.embed([])).shape == (0, SIZE)
        assert (embedder.size, embedder.max_length, embedder.normalizes) == (SIZE, MAX_LENGTH, True)
        assert (embedder.engine, embedder.isolation) == ("onnxruntime", "process")
        assert [info.shape for info in embedder._session.outputs] == [(None, SIZE)]
        assert embedder.stats().completed == len(TEXTS)
        read = {str(path.relative_to(tmp_path)) for path in files_of(embedder)}
        assert read == {str(p.relative_to(tmp_path)) for p in tmp_path.rglob("*") if p.is_file()}
    assert repr(embedder) == "<Embedder on onnxruntime, closed>"


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize("include_prompt", [True, False])
async def test_every_pooling_mode(tmp_path, opset, include_prompt):
    config = {"pooling_mode": list(POOLINGS), "include_prompt": include_prompt}
    folder = embedder_folder(tmp_path, [("Pooling", config)], opset=opset)
    skipped = 0 if include_prompt else 3  # [CLS] query :
    expected = [pooled(f"query : {text}", POOLINGS, skipped) for text in TEXTS]
    close(await embedded(folder, TEXTS * 20, prompt_name="query"), expected * 20)
    close(await embedded(folder), [pooled(text, POOLINGS) for text in TEXTS])


async def test_the_old_flags_join_their_modes_in_a_fixed_order(tmp_path):
    flags = {"lasttoken": True, "mean_tokens": False, "max_tokens": True, "cls_token": True}
    config = {f"pooling_mode_{name}": on for name, on in flags.items()}
    vectors = await embedded(embedder_folder(tmp_path, [("Pooling", config)]))
    close(vectors, [pooled(text, ["cls", "max", "lasttoken"]) for text in TEXTS])


@pytest.mark.parametrize(
    ("architecture", "mode"), [("BertModel", "mean"), ("LlamaForCausalLM", "lasttoken")]
)
async def test_a_plain_transformers_folder(tmp_path, architecture, mode):
    vectors = await embedded(transformer_folder(tmp_path, architectures=[architecture]))
    close(vectors, [pooled(text, [mode]) for text in TEXTS])


async def test_a_transformer_in_a_folder_of_its_own_with_weights_in_another_file(tmp_path):
    inner = transformer_folder(tmp_path / "0_Transformer")
    path = inner / "onnx" / "model.onnx"
    external = {"location": "model.onnx_data", "size_threshold": 200}
    onnx.save(onnx.load(path), path, save_as_external_data=True, **external)
    write_modules(tmp_path, [MEAN], transformer="0_Transformer")
    close(await embedded(tmp_path), [pooled(text) for text in TEXTS])


@pytest.mark.parametrize(
    ("name", "function", "dtype"),
    [
        (None, np.tanh, np.float32),
        ("linear.Identity", lambda x: x, np.float16),
        ("activation.ReLU", lambda x: np.maximum(x, 0), ml_dtypes.bfloat16),
        ("activation.SiLU", lambda x: x / (1 + np.exp(-x)), np.float32),
        ("activation.GELU", np.vectorize(lambda x: x * (1 + math.erf(x / 2**0.5)) / 2), np.float32),
    ],
)
async def test_a_dense_layer(tmp_path, name, function, dtype):
    random = np.random.default_rng(1)
    weight, bias = random.normal(size=(3, SIZE)).astype(dtype), random.normal(size=3).astype(dtype)
    config = {"out_features": 3} | ({"activation_function": f"torch.nn.{name}"} if name else {})
    dense = "Dense", config, {"linear.weight": weight, "linear.bias": bias}
    expected = [function(weight.astype(float) @ pooled(t) + bias.astype(float)) for t in TEXTS]
    close(await embedded(embedder_folder(tmp_path, [MEAN, ("Dropout",), dense])), expected)


async def test_the_stored_truncate_dim_cuts_the_normalized_vector(tmp_path):
    async with open_embedder(embedder_folder(tmp_path, truncate_dim=3)) as embedder:
        assert (embedder.size, embedder.normalizes) == (3, False)
        close(await embedder.embed(["a dog"]), [vector_of("a dog")[:3]])


async def test_prompts(tmp_path):
    prompts = {"query": "query : ", "passage": "passage : "}
    folder = embedder_folder(tmp_path, prompts=prompts, default_prompt_name="passage")
    async with open_embedder(folder) as embedder:
        for name, prompt in {None: "passage : ", "query": "query : ", "document": ""}.items():
            close(await embedder.embed(["a dog"], prompt_name=name), [vector_of(f"{prompt}a dog")])
        with pytest.raises(
            InputError, match=r"\['query', 'document', 'passage'\] or None, got 'q'"
        ):
            await embedder.embed(["a dog"], prompt_name="q")


@pytest.mark.parametrize("lowers", [True, False])
async def test_do_lower_case(tmp_path, lowers):
    write_modules(transformer_folder(tmp_path, lowercase=False), [MEAN])
    write_json(tmp_path / "sentence_distilbert_config.json", {"do_lower_case": lowers})
    expected = pooled("a dog [SEP]" if lowers else "a [UNK] [SEP]")
    close(await embedded(tmp_path, ["a DOG [SEP]"]), [expected])


@pytest.mark.parametrize(
    ("transformer", "tokenizer", "expected"),
    [
        ({"max_seq_length": 40}, {"model_max_length": 20}, 40),
        ({"max_seq_length": 40, "tokenizer_args": {"model_max_length": 9}}, {}, 9),
        ({"processing_kwargs": {"text": {"max_length": 7}}}, {"model_max_length": 20}, 7),
        ({"max_seq_length": None}, {"model_max_length": 20}, 20),
        ({}, {"model_max_length": int(1e30)}, 512),
    ],
)
async def test_the_longest_input(tmp_path, transformer, tokenizer, expected):
    write_json(embedder_folder(tmp_path) / "sentence_bert_config.json", transformer)
    write_json(tmp_path / "tokenizer_config.json", tokenizer)
    async with open_embedder(tmp_path) as embedder:
        assert embedder.max_length == expected


@pytest.mark.parametrize("side", ["right", "left"])
async def test_a_long_text_is_refused_or_cut(tmp_path, side):
    config = {"model_max_length": 5, "truncation_side": side}
    write_json(embedder_folder(tmp_path) / "tokenizer_config.json", config)
    text, cut = "the cat sat on", "the cat sat" if side == "right" else "cat sat on"
    async with open_embedder(tmp_path) as embedder:
        with pytest.raises(
            InputError, match=r"texts\[3000\] has 6 tokens.* most 5; .*truncate=True"
        ):
            await embedder.embed([cut] * 3000 + [text])
        assert embedder.stats().completed == 0
        items = [text, cut, [CLS, *ids_of(text), SEP]]
        vectors, tokens = await embed_counted(embedder, items, truncate=True)
    close(vectors, [vector_of(cut)] * 3)
    assert tokens == 15


async def test_token_ids_are_taken_whole(tmp_path):
    ids = [CLS, *ids_of("a dog"), SEP]
    async with open_embedder(embedder_folder(tmp_path, default_prompt_name="query")) as embedder:
        vectors, tokens = await embed_counted(embedder, [ids, "a dog", np.array(ids)])
        with pytest.raises(InputError, match="take no prompt"):
            await embed_counted(embedder, [ids], prompt_name="query")
    close(vectors, [vector_of("a dog"), vector_of("query : a dog"), vector_of("a dog")])
    assert tokens == 14


async def test_bad_requests_name_their_fault(tmp_path):
    async with open_embedder(embedder_folder(tmp_path)) as embedder:
        for texts, settings, message in [
            ("a dog", {}, "got str; put one text in a list"),
            (None, {}, "list of strings, got NoneType"),
            ({"a dog"}, {}, "list of strings, got set"),
            (np.array("a dog"), {}, "list of strings, got ndarray"),
            (["a", None], {}, r"texts\[1\] must be a string or token ids, got NoneType"),
            ([b"a dog"], {}, "got bytes"),
            ([["a", "dog"]], {}, "got list"),
            ([[]], {}, "has no tokens"),
            ([[CLS, len(VOCABULARY)]], {}, f"ids from 0 to {len(VOCABULARY) - 1}"),
            ([[-1]], {}, "ids from 0"),
            ([[5, 6, 7]], {}, "must begin with .* check_embedding_ctx_length=False"),
            (["a"] * 30 + ["\ud800"], {}, r"texts\[30\] is not valid Unicode"),
            (["a"], {"truncate": "no"}, "truncate must be True or False"),
            (["a"], {"timeout": "1"}, "timeout must be seconds"),
            (["a"], {"priority": 0.5}, "priority a 64-bit integer"),
            (["a"], {"prompt_name": []}, "prompt_name must be one of"),
        ]:
            with pytest.raises(InputError, match=message):
                await embedder.embed(texts, **settings)
        close(await embedder.embed(np.array(["a dog"])), [vector_of("a dog")])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, "precision must be 'float32' or 'int8'"),
        ({"outputs": ["x"]}, "no option 'outputs'"),
        ({"workers": 0}, "workers must be"),
    ],
)
async def test_bad_options(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        await open_embedder(embedder_folder(tmp_path), **options)


async def test_a_model_file_is_not_enough(tmp_path):
    with pytest.raises(InputError, match="or a Hugging Face folder"):
        await open_embedder(embedder_folder(tmp_path) / "onnx" / "model.onnx")


async def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"absent.*No such file"):
        await open_embedder(tmp_path / "absent")


WEIGHTS = {"linear.weight": np.ones((3, SIZE), np.float32)}
DENSE = {"out_features": 3, "bias": False}


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([("LSTM",), MEAN], "the module 'sentence_transformers.models.LSTM'"),
        ([("Normalize",)], "needs a Pooling module"),
        ([("Pooling",)], "no 1_Pooling/config.json"),
        ([("Pooling", {"pooling_mode": "median"})], "pooling mode 'median'"),
        ([MEAN, ("Dense", DENSE)], "no 2_Dense/model.safetensors, and pickled"),
        ([MEAN, ("Dense", DENSE | {"bias": True}, WEIGHTS)], r"linear.bias of shape \(3,\)"),
        ([MEAN, ("Dense", DENSE | {"out_features": 4}, WEIGHTS)], r"\(4, 8\), got \(3, 8\)"),
        ([MEAN, ("Dense", DENSE | {"activation_function": "my.Tanh"}, WEIGHTS)], "'my.Tanh'"),
        ([MEAN, ("Normalize", {"module_input_name": "token_embeddings"})], "pooled vector"),
    ],
)
async def test_a_module_that_cannot_be_followed_is_named(tmp_path, modules, message):
    with pytest.raises(ModelError, match=message):
        await open_embedder(embedder_folder(tmp_path, modules))


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", {}, "cannot read the tokenizer.json"),
        ("modules.json", "[{", "cannot read modules.json"),
        ("modules.json", [{"type": "custom_st.Transformer"}], "'custom_st.Transformer'"),
        ("modules.json", [{}], "cannot read the settings of .*'type'"),
        ("2_Dense/model.safetensors", "torn", "cannot read 2_Dense/model.safetensors"),
        ("onnx/model.onnx", "\x08\x08\x3a\x7ftorn", "truncated or corrupt"),
        ("config_sentence_transformers.json", {"model_type": "CrossEncoder"}, "use open_reranker"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "default prompt, 'x'"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "modality_config"),
        ("sentence_bert_config.json", {"max_seq_length": 2}, "no room for a text"),
    ],
)
async def test_a_bad_file_is_named(tmp_path, name, contents, message):
    path = embedder_folder(tmp_path, [MEAN, ("Dense", DENSE, WEIGHTS)]) / name
    if contents is None:
        path.unlink()
    else:
        path.write_text(contents if isinstance(contents, str) else json.dumps(contents))
    with pytest.raises(ModelError, match=message):
        await open_embedder(tmp_path)


async def test_a_rerankers_file_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"no vector for each token.*open_reranker"):
        await open_embedder(reranker_folder(tmp_path))


async def test_the_files_may_go_once_it_is_open(tmp_path):
    async with open_embedder(embedder_folder(tmp_path / "model")) as embedder:
        shutil.rmtree(tmp_path / "model")
        close(await embedder.embed(["a dog"]), [vector_of("a dog")])


async def test_int8_is_made_once_and_is_still_proved(tmp_path, monkeypatch):
    monkeypatch.setenv("ASYNCNNFW_CACHE", str(tmp_path / "cache"))
    folder, results = embedder_folder(tmp_path / "model"), []
    for _ in range(2):
        async with open_embedder(folder, precision="int8") as embedder:
            assert (embedder.batching.evidence, embedder.batching.padding) == ("proved", "proved")
            results.append(await embedder.embed(TEXTS))
        monkeypatch.setattr("asyncnnfw._compiling.quantizing.quantize.write_quantized", None)
    close(*results)
    assert 1e-4 < abs(results[0] - [vector_of(text) for text in TEXTS]).max() < 0.05
