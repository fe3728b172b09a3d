"""A reranker pairs, cuts and scores as sentence-transformers' CrossEncoder does."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.needs import installed
from support.text_models import (
    CLS,
    SEP,
    SIZE,
    WORDS,
    embedder_folder,
    hidden_states,
    ids_of,
    logit_of,
    reranker_folder,
    transformer_folder,
    write_json,
    write_modules,
)

from asyncnnfw import InputError, ModelError, open_reranker
from asyncnnfw._text.reranker import score_counted

installed("tokenizers")
pytestmark = pytest.mark.asyncio

QUERY, PASSAGES = "what is red", ["the cat sat on the mat", "", "a dog"]
LOGITS = np.array([logit_of(QUERY, passage) for passage in PASSAGES])
IDENTITY = "torch.nn.modules.linear.Identity"


async def scored(folder):
    async with open_reranker(folder) as reranker:
        assert (reranker.batching.evidence, reranker.batching.padding) == ("proved", "proved")
        return await reranker.score(QUERY, PASSAGES)


async def test_scores_pass_through_a_sigmoid_by_default(tmp_path):
    async with open_reranker(reranker_folder(tmp_path)) as reranker:
        scores, tokens = await score_counted(reranker, QUERY, PASSAGES * 50)
        assert (await reranker.score(QUERY, [])).shape == (0,)
    assert (scores.shape, scores.dtype, tokens) == ((150,), np.float32, 50 * (3 * 6 + 8))
    assert_allclose(scores, np.tile(1 / (1 + np.exp(-LOGITS)), 50), atol=1e-5)


@pytest.mark.parametrize(
    "config",
    [
        {"sbert_ce_default_activation_function": IDENTITY},
        {"sentence_transformers": {"activation_fn": IDENTITY}},
    ],
)
async def test_the_activation_in_the_older_layouts(tmp_path, config):
    assert_allclose(await scored(reranker_folder(tmp_path, **config)), LOGITS, atol=1e-5)


async def test_the_newest_layout_with_a_default_prompt(tmp_path):
    write_modules(reranker_folder(tmp_path, sbert_ce_default_activation_function=IDENTITY), [])
    settings = {"model_type": "CrossEncoder", "activation_fn": "torch.nn.modules.activation.Tanh"}
    prompts = {"prompts": {"ask": "query : "}, "default_prompt_name": "ask"}
    write_json(tmp_path / "config_sentence_transformers.json", settings | prompts)
    expected = np.tanh([logit_of(f"query : {QUERY}", passage) for passage in PASSAGES])
    assert_allclose(await scored(tmp_path), expected, atol=1e-5)


@pytest.mark.parametrize("labels", [1, 2])
async def test_a_head_that_is_made_of_modules(tmp_path, labels):
    weight = np.ones((labels, SIZE), np.float32)
    config = {"out_features": labels, "bias": False, "activation_function": IDENTITY}
    dense = "Dense", config | {"module_output_name": "scores"}, {"linear.weight": weight}
    write_modules(transformer_folder(tmp_path), [("Pooling", {"pooling_mode": "cls"}), dense])
    settings = {"model_type": "CrossEncoder", "activation_fn": IDENTITY}
    write_json(tmp_path / "config_sentence_transformers.json", settings)
    if labels == 2:
        with pytest.raises(ModelError, match="gives 2 scores for a pair"):
            await scored(tmp_path)
        return
    pairs = ([CLS, *ids_of(QUERY), SEP, *ids_of(passage), SEP] for passage in PASSAGES)
    expected = [hidden_states(ids, (np.arange(len(ids)) > 4) * 1)[0].sum() for ids in pairs]
    assert_allclose(await scored(tmp_path), expected, atol=1e-5)


@pytest.mark.parametrize("max_length", [9, 10])
async def test_a_pair_is_cut_as_the_tokenizer_would_cut_it(tmp_path, max_length):
    from asyncnnfw._text.tokenizer import tokenizers

    reranker_folder(tmp_path, sbert_ce_default_activation_function=IDENTITY)
    write_json(tmp_path / "tokenizer_config.json", {"model_max_length": max_length})
    file = (tmp_path / "tokenizer.json").read_text()
    file = file.replace('"max_length": 5', f'"max_length": {max_length}')
    own = tokenizers.Tokenizer.from_str(file)
    own = own.compile() if hasattr(own, "compile") else own
    texts = [" ".join(WORDS[:count]) for count in range(9)]
    async with open_reranker(tmp_path) as reranker:
        for query, passage in itertools.product(texts, repeat=2):
            (pair,) = own.encode_batch([(query, passage)])
            first = list(pair.ids).index(SEP) - 1
            kept = " ".join(WORDS[:first]), " ".join(WORDS[: len(pair.ids) - first - 3])
            score = await reranker.score(query, [passage], truncate=True)
            assert_allclose(score, [logit_of(*kept)], atol=1e-5, err_msg=f"{query}|{passage}")


@pytest.mark.parametrize(
    "stored",
    [{"tokenizer_class": "PreTrainedTokenizerFast"}, {"model_input_names": ["input_ids"]}],
)
async def test_token_types_are_sent_only_if_transformers_would_send_them(tmp_path, stored):
    reranker_folder(tmp_path, sbert_ce_default_activation_function=IDENTITY)
    write_json(tmp_path / "tokenizer_config.json", stored)
    async with open_reranker(tmp_path) as reranker:
        template = reranker._template
        assert template.fill([[5], [6]], False, "a pair", 0).types is None
        assert not np.allclose(await reranker.score(QUERY, PASSAGES), LOGITS, atol=1e-3)


@pytest.mark.parametrize("lowers", [True, False])
async def test_the_tokenizers_config_overrules_its_file(tmp_path, lowers):
    reranker_folder(tmp_path, lowercase=not lowers, sbert_ce_default_activation_function=IDENTITY)
    write_json(tmp_path / "tokenizer_config.json", {"do_lower_case": lowers})
    async with open_reranker(tmp_path) as reranker:
        scores = await reranker.score(QUERY, [passage.upper() for passage in PASSAGES])
    assert np.allclose(scores, LOGITS, atol=1e-5) == lowers


async def test_bad_requests_name_their_fault(tmp_path):
    async with open_reranker(reranker_folder(tmp_path)) as reranker:
        for query, passages, message in [
            (["a"], ["a"], "query must be a string, got list"),
            ("\ud800", ["a"], "query is not valid Unicode"),
            ("a", "a dog", "passages must be a list of strings, got str"),
            ("a", ["a", [5]], r"passages\[1\] must be a string, got list"),
            ("a " * 15, ["a", "a " * 15], r"passages\[1\] with the query has 33 tokens"),
        ]:
            with pytest.raises(InputError, match=message):
                await reranker.score(query, passages)
        assert reranker.stats().completed == 0


@pytest.mark.parametrize("write", [embedder_folder, transformer_folder])
async def test_an_embedder_is_refused(tmp_path, write):
    with pytest.raises(ModelError, match="open_embedder"):
        await open_reranker(write(tmp_path))
