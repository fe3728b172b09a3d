"""Real models give the results of sentence-transformers."""

from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from support.needs import missing, package

from asyncnnfw import open_embedder, open_reranker

library, torch = package("sentence_transformers"), package("torch")
pytestmark = [pytest.mark.asyncio, pytest.mark.timeout(600)]

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "How many people live in Berlin?",
    "",
    "  Spaces stay. \n",
    "I ❤️ 🍕 and 👨‍👩‍👧‍👦!",
    "日本語のテキストです。",
    "Привет, МИР. مرحبا بالعالم. नमस्ते दुनिया",
    "İstanbul's café [SEP] ﬁnal",
    "The quick brown fox jumps. " * 100,
]


def cached(name):
    """The model's folder in the hub's cache. Only `make test TORCH=1` downloads it."""
    found = package("huggingface_hub").try_to_load_from_cache(name, "model.safetensors")
    if not isinstance(found, str):
        missing(f"{name} is not cached; `make test TORCH=1` downloads it")
    return Path(found).parent


def assert_proved(model):
    assert (model.batching.evidence, model.batching.padding) == ("proved", "proved")


async def test_minilm():
    reference = library.SentenceTransformer(str(cached(MINILM)), local_files_only=True)
    async with open_embedder(cached(MINILM)) as embedder:
        assert_proved(embedder)
        assert (embedder.size, embedder.max_length, embedder.normalizes) == (384, 256, True)
        vectors = await embedder.embed(TEXTS, truncate=True)
    assert_allclose(vectors, reference.encode(TEXTS), atol=1e-5)


async def test_every_module_as_the_library_now_saves_it(tmp_path):
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    norm = modules.LayerNorm(24)
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    reference = library.SentenceTransformer(
        modules=[
            modules.Transformer(str(cached(MINILM)), max_seq_length=20),
            modules.Pooling(384, modules.Pooling.POOLING_MODES, include_prompt=False),
            modules.Dense(6 * 384, 24, activation_function=torch.nn.GELU(), use_residual=True),
            modules.Dense(24, 24, bias=False, use_residual=True),
            modules.Dropout(),
            norm,
            modules.Normalize(),
        ],
        prompts={"query": "Find an answer to this: "},
        truncate_dim=16,
    )
    reference.save(str(tmp_path), create_model_card=False)
    for name in "config.json", "model.safetensors":  # The two tests then share one export.
        (tmp_path / name).unlink()
        (tmp_path / name).symlink_to(cached(MINILM) / name)
    async with open_embedder(tmp_path) as embedder:
        assert_proved(embedder)
        for name in None, "query":
            vectors = await embedder.embed(TEXTS, prompt_name=name, truncate=True)
            assert_allclose(vectors, reference.encode(TEXTS, prompt_name=name), atol=1e-5)


async def test_the_reranker():
    reference = library.CrossEncoder(str(cached(RERANKER)), local_files_only=True)
    passages = ["About 3.7 million people live in Berlin.", *TEXTS[1:]]
    async with open_reranker(cached(RERANKER)) as reranker:
        assert_proved(reranker)
        for query, chosen in (TEXTS[0], passages), ("", passages[:4]), (TEXTS[-1], passages[-2:]):
            scores = await reranker.score(query, chosen, truncate=True)
            assert_allclose(scores, reference.predict([(query, p) for p in chosen]), atol=1e-4)
        assert (await reranker.score(TEXTS[0], passages, truncate=True)).argmax() == 0
