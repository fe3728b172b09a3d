import asyncio
import contextlib
import json
import runpy

import httpx
import numpy as np
import pytest
from support.needs import ROOT, minilm

pytestmark = pytest.mark.asyncio


@contextlib.asynccontextmanager
async def serving(**options):
    create_app = runpy.run_path(ROOT / "examples" / "embedding_service.py")["create_app"]
    app = create_app(minilm(), minilm("tokenizer.json"), **options)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")

    def embed(text):
        headers = {"content-type": "application/json"}
        return client.post("/embed", content=json.dumps({"text": text}), headers=headers)

    async with app.router.lifespan_context(app), client:
        yield embed
    assert app.state.session.closed


async def test_it_embeds_under_load_as_alone_and_sheds_the_excess():
    texts = ["A cat sleeps.", "The kitten is taking a nap", "Interest rates rose again this year."]
    async with serving(max_queue=8, timeout=60) as embed:
        alone = np.array([(await embed(text)).json()["embedding"] for text in texts])
        responses = await asyncio.gather(*(embed(texts[i % 3]) for i in range(300)))
        odd = [await embed(text) for text in ("", "\ud800", "word " * 300, "x" * 5000, None)]

    assert alone.shape == (3, 384)
    assert alone[0] @ alone[1] > 0.5 > 0.2 > alone[0] @ alone[2]
    assert {response.status_code for response in responses} == {200, 503}
    for i, response in enumerate(responses):
        if response.is_success:
            np.testing.assert_allclose(response.json()["embedding"], alone[i % 3], atol=1e-4)
        else:
            assert response.headers["retry-after"] == "1"
    assert [response.status_code for response in odd] == [200, 200, 413, 413, 422]


async def test_a_request_that_runs_out_of_time_gets_504():
    async with serving(timeout=0) as embed:
        assert (await embed("word " * 200)).status_code == 504
