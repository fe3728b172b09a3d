"""Embedders and rerankers are stages of a pipeline."""

import numpy as np
import pytest
from support.needs import installed
from support.streams import collect
from support.text_models import embedder_folder, reranker_folder

from asyncnnfw import InputError, Stage, open_embedder, open_reranker, pipeline

installed("tokenizers")
pytestmark = pytest.mark.anyio

TEXTS = ["the cat sat on the mat", "a dog", "what is red"]


def record(monkeypatch, model, method):
    """Returns a list that gets the options of each call."""
    real, calls = getattr(model, method), []
    monkeypatch.setattr(model, method, lambda *a, **k: calls.append(k) or real(*a, **k))
    return calls


async def test_an_embedder_gives_a_vector_for_a_text_and_rows_for_a_list(tmp_path, monkeypatch):
    async with open_embedder(embedder_folder(tmp_path)) as embedder:
        wanted, calls = await embedder.embed(TEXTS), record(monkeypatch, embedder, "embed")
        stage = Stage(embedder, timeout=100, priority=3)
        *vectors, rows = await collect(pipeline([*TEXTS, TEXTS], stage))
    np.testing.assert_allclose([np.array(vectors), rows], [wanted, wanted], atol=1e-5)
    assert calls == [{"timeout": 100, "priority": 3}] * 4


async def test_a_reranker_gives_scores_for_a_query_and_its_passages(tmp_path, monkeypatch):
    async with open_reranker(reranker_folder(tmp_path)) as reranker:
        wanted, calls = await reranker.score("a cat", TEXTS), record(monkeypatch, reranker, "score")
        stage = Stage(reranker, timeout=100, priority=3)
        scores, error = await collect(
            pipeline([("a cat", TEXTS), "ab"], stage, return_exceptions=True)
        )
    np.testing.assert_allclose(scores, wanted, atol=1e-5)
    assert isinstance(error, InputError) and "(query, passages), got str" in str(error)
    assert error.__notes__ == ["in stage 1 (reranker), on item 1 of the source"]
    assert calls == [{"timeout": 100, "priority": 3}]
