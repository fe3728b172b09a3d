"""Embedders and rerankers behind their routes, with OpenAI's client and LangChain's."""

import asyncio
import base64
import hashlib
import json
import shutil

import anyio
import httpx
import numpy as np
import openai
import pytest
from fastapi import FastAPI
from langchain_openai import OpenAIEmbeddings
from support.serving import DIGITS, metric, reload, server
from support.text_models import CLS, SEP, embedder_folder, reranker_folder

from asyncnnfw import BatchPolicy, open_embedder, open_reranker
from asyncnnfw._text.embedder import embed_counted
from asyncnnfw._text.reranker import score_counted
from asyncnnfw.serve import create_app
from asyncnnfw.serve._http.app import build_app
from asyncnnfw.serve._limits import Limits
from asyncnnfw.serve._openai import search
from asyncnnfw.serve._repository import Repository

CONFIG = """
[embedders.e]
path = "embedder"
batching = { max_size = 16 }

[rerankers.r]
path = "reranker"

[functions.best]
call = "search_service:best"
inputs = [{ name = "text", datatype = "BYTES", shape = [-1] }]
outputs = [
  { name = "vector", datatype = "FP32", shape = [1, -1] },
  { name = "scores", datatype = "FP32", shape = [-1] },
]
"""
SERVICE = """
async def best(inputs, models):
    query, *passages = [text.decode() for text in inputs["text"]]
    scores = await models["r"].score(query, passages)
    return {"vector": await models["e"].embed([query]), "scores": scores}
"""
TEXTS = ["the cat sleeps", "", 'a "dog" runs\n😀', "rates rose again", "the sky"]
QUERY, LONG = "a cat", "the cat " * 5000
EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
GOOD = {
    EMBED: {"model": "e", "input": TEXTS},
    RERANK: {"model": "r", "query": QUERY, "documents": TEXTS},
}


def same(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-5)


def vectors_of(response):
    return [item["embedding"] for item in response.raise_for_status().json()["data"]]


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    embedder_folder(folder / "embedder")
    reranker_folder(folder / "reranker")
    (folder / "search_service.py").write_text(SERVICE)
    (folder / "server.toml").write_text(CONFIG)
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    """What the models give in this process, each with its count of tokens."""

    async def compute():
        async with open_embedder(folder / "embedder") as e, open_reranker(folder / "reranker") as r:
            return {
                "texts": await embed_counted(e, TEXTS),
                "ids": await embed_counted(e, [[CLS, 5, 6, SEP], [CLS, 8, SEP]]),
                "long": await embed_counted(e, [LONG], truncate=True),
                "scores": await score_counted(r, QUERY, TEXTS),
                "long score": await score_counted(r, QUERY, [LONG], truncate=True),
                "lengths": [e.max_length, r.max_length],
            }

    return asyncio.run(compute())


@pytest.fixture(scope="module")
def http(folder):
    arguments = DIGITS, f"plain={folder / 'embedder'}", "--config", folder / "server.toml"
    with server(*arguments, "--threads=1") as (process, http):
        yield http
        process.terminate()
        assert (process.wait(), process.stderr.read()) == (0, "")


@pytest.fixture
def address(http):
    with httpx.Client(trust_env=False) as plain:
        url = str(http.base_url.join("/v1"))
        yield {"base_url": url, "api_key": "none", "max_retries": 0, "http_client": plain}


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"user": "me"}])
def test_openais_client_gets_the_embedders_vectors(address, expected, options):
    def embed(given, **more):
        reply = openai.OpenAI(**address).embeddings.create(
            model="e", input=given, **options, **more
        )
        assert [item.index for item in reply.data] == [*range(len(reply.data))]
        assert (reply.model, reply.usage.prompt_tokens) == ("e", reply.usage.total_tokens)
        return [item.embedding for item in reply.data], reply.usage.total_tokens

    for given, key in (TEXTS, "texts"), ([[CLS, 5, 6, SEP], [CLS, 8, SEP]], "ids"):
        (vectors, tokens), (wanted, wanted_tokens) = embed(given), expected[key]
        same(vectors, wanted)
        assert tokens == wanted_tokens
        same(embed(given[0])[0], wanted[:1])
    same(embed(LONG, extra_body={"truncate": True})[0], expected["long"][0])
    start = expected["texts"][0][:, :3]
    same(embed(TEXTS, dimensions=3)[0], start / np.linalg.norm(start, axis=1, keepdims=True))


def test_base64_and_floats_hold_the_same_bits(http):
    asked = {"model": "e", "input": "the cat", "dimensions": None}
    (floats,) = vectors_of(http.post(EMBED, json=asked))
    (text,) = vectors_of(http.post(EMBED, json=asked | {"encoding_format": "base64"}))
    assert base64.b64decode(text) == np.array(floats, "<f4").tobytes()


def test_langchain_embeds_documents_and_queries(address, expected):
    embeddings = OpenAIEmbeddings(model="e", check_embedding_ctx_length=False, **address)
    same(embeddings.embed_documents(TEXTS * 201), np.tile(expected["texts"][0], (201, 1)))
    same(embeddings.embed_query(TEXTS[0]), expected["texts"][0][0])


@pytest.mark.parametrize("padding", ["", " " * 40])
def test_the_most_inputs_fit_a_queue_that_is_shorter_and_one_more_is_refused(
    http, expected, padding
):
    texts = [text + padding for text in TEXTS * 410]
    got = vectors_of(http.post(EMBED, json={"model": "e", "input": texts[:2048]}))
    same(got, np.tile(expected["texts"][0], (410, 1))[:2048])
    refused = http.post(EMBED, json={"model": "e", "input": texts[:2049]})
    assert refused.status_code == 400 and "2048 items at most" in refused.text


def test_results_come_best_first_with_their_documents_if_asked(http, expected):
    def rerank(**changes):
        return http.post(RERANK, json=GOOD[RERANK] | changes).raise_for_status().json()

    scores, tokens = expected["scores"]
    order, whole = np.argsort(-scores).tolist(), rerank(top_n=99)
    assert [result.pop("index") for result in whole["results"]] == order != sorted(order)
    same([result.pop("relevance_score") for result in whole["results"]], scores[order])
    assert (whole["results"], whole["usage"]["total_tokens"]) == ([{}] * 5, tokens)

    mixed = [*TEXTS[:2], *({"text": text, "title": "x"} for text in TEXTS[2:])]
    best = rerank(documents=mixed, top_n=2, return_documents=True, rank_fields=["text"])
    found = [(result["index"], result["document"]) for result in best["results"]]
    assert found == [(index, {"text": TEXTS[index]}) for index in order[:2]]
    assert rerank(documents=[])["results"] == []
    (cut,) = rerank(documents=[LONG], truncate=True)["results"]
    same([cut["relevance_score"]], expected["long score"][0])


@pytest.mark.parametrize(
    ("path", "changes", "status", "parameter", "message"),
    [
        (EMBED, {"model": "absent"}, 404, None, "no model is named 'absent'"),
        (EMBED, {"model": "plain"}, 400, None, "does not embed text; the embedders are ['e']"),
        (EMBED, {"model": ...}, 400, "model", "is required"),
        (EMBED, {"input": ...}, 400, "input", "is required"),
        (EMBED, {"input": None}, 400, "input", "must be a text or a list, got 'null'"),
        (EMBED, {"input": []}, 400, "input", "is an empty list"),
        (EMBED, {"input": ["a", 1]}, 400, "input", "token ids at index 1"),
        (EMBED, {"input": [1.5]}, 400, "input", "token ids at index 0"),
        (EMBED, {"input": [[]] * 10**6}, 400, "input", "2048 items at most"),
        (EMBED, {"input": ["a", "a" * 2**20]}, 400, "input", "1048578 bytes at index 1"),
        (EMBED, {"input": "a" * 2**23}, 413, None, "limit of 8388608 bytes"),
        (EMBED, {"input": "\ud800"}, 400, None, "not a JSON object"),
        (EMBED, {"input": LONG}, 400, None, "truncate"),
        (EMBED, {"input": [99_999]}, 400, None, "99999"),
        (EMBED, {"input": [[-1]]}, 400, None, "-1"),
        (EMBED, {"input": [2**70]}, 400, None, "token"),
        (EMBED, {"input": [[]]}, 400, None, "token"),
        (EMBED, {"dimensions": 0}, 400, "dimensions", ">= 1"),
        (EMBED, {"dimensions": 9999}, 400, "dimensions", "at most, got 9999"),
        (EMBED, {"encoding_format": "int8"}, 400, "encoding_format", "'int8'"),
        (EMBED, {"prompt_name": "absent"}, 400, None, "'absent'"),
        (EMBED, {"task`\n": 1}, 400, "task`\n", "is not supported"),
        (RERANK, {"model": "e"}, 400, None, "does not rerank text; the rerankers are ['r']"),
        (RERANK, {"query": ["a"]}, 400, "query", "Expected `str`"),
        (RERANK, {"query": "a" * 20_000}, 400, "query", "16384"),
        (RERANK, {"documents": "a"}, 400, "documents", "must be a list"),
        (RERANK, {"documents": ["a", {"image": "b"}]}, 400, "documents", '"text" at index 1'),
        (RERANK, {"documents": ["a"] * 2049}, 400, "documents", "2048 items at most"),
        (RERANK, {"documents": [LONG]}, 400, None, "truncate"),
        (RERANK, {"top_n": 0}, 400, "top_n", ">= 1"),
        (RERANK, {"rank_fields": ["title"]}, 400, "rank_fields", "'title'"),
    ],
)
def test_a_bad_request_gets_openais_error(http, path, changes, status, parameter, message):
    body = {key: value for key, value in (GOOD[path] | changes).items() if value is not ...}
    response = http.post(path, content=json.dumps(body))
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (status, parameter)
    assert message in error["message"] and error["type"] == "invalid_request_error"


@pytest.mark.parametrize("body", [b"", b"[]", b'{"model": "\xff"}', b'{"input": ' + b"[" * 10**5])
def test_a_body_that_is_no_object_is_refused(http, body):
    assert "not a JSON object" in http.post(EMBED, content=body).json()["error"]["message"]


def test_they_are_listed_ready_and_counted(http, address, folder, expected):
    models = [*openai.OpenAI(**address).models.list()]
    assert [model.id for model in models] == ["e", "r"]
    assert [model.max_model_len for model in models] == expected["lengths"]
    (file,) = (folder / "embedder").rglob("*.onnx")
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    assert models[0].parameters["sha256"] == digest
    assert http.get("/v2/models/plain").json()["parameters"]["sha256"] == digest
    for path in "health/ready", "models/e/ready", "models/r", "models/r/config", "models/stats":
        assert http.get(f"/v2/{path}").is_success
    refused = http.post("/v2/models/r/infer", json={"inputs": []})
    assert refused.status_code == 400 and RERANK in refused.text

    def counts():
        http.post(EMBED, json=GOOD[EMBED]).raise_for_status()
        texts = metric(http, 'asyncnnfw_requests_total{model="e",outcome="completed"}')
        labels = 'model="e",protocol="http",status="200"'
        return np.array([texts, metric(http, f"asyncnnfw_responses_total{{{labels}}}")])

    before = counts()
    assert (counts() - before).tolist() == [5, 1]
    assert "absent" not in http.get("/metrics").text


def test_a_function_calls_both(http, expected):
    text = {"name": "text", "datatype": "BYTES", "shape": [6], "data": [QUERY, *TEXTS]}
    vector, scores = http.post("/v2/models/best/infer", json={"inputs": [text]}).json()["outputs"]
    same(scores["data"], expected["scores"][0])
    same([vector["data"]], vectors_of(http.post(EMBED, json={"model": "e", "input": QUERY})))


def test_a_reload_follows_the_files_and_keeps_the_old_model_if_they_are_bad(
    folder, expected, tmp_path
):
    copy = shutil.copytree(folder / "embedder", tmp_path / "embedder")
    (config := tmp_path / "server.toml").write_text('[embedders.e]\npath = "embedder"\n')
    modules = json.loads((copy / "modules.json").read_text())
    with server("--config", config) as (process, http):
        assert reload(process) == ["The reload is over: 0 changed, 0 failed"]
        (copy / "modules.json").write_text("[")
        assert "e keeps its old model" in reload(process)[0]
        same(vectors_of(http.post(EMBED, json=GOOD[EMBED])), expected["texts"][0])

        kept = [module for module in modules if not module["type"].endswith("Normalize")]
        (copy / "modules.json").write_text(json.dumps(kept))
        assert reload(process)[0] == "Reloaded e"
        vectors = np.array(vectors_of(http.post(EMBED, json=GOOD[EMBED])))
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        assert not np.allclose(lengths, 1, atol=0.01)
        same(vectors / lengths, expected["texts"][0])
        same(vectors_of(http.post(EMBED, json=GOOD[EMBED] | {"dimensions": 3})), vectors[:, :3])

        config.write_text(f'[rerankers.r]\npath = "{folder / "reranker"}"\n')
        assert reload(process)[:2] == ["Added r", "Removed e"]
        assert http.post(EMBED, json=GOOD[EMBED]).status_code == 404
        assert http.post(RERANK, json=GOOD[RERANK]).is_success


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_mounted_app_serves_an_embedder_until_it_is_closed(folder, expected, backend):
    async def check():
        host, models = FastAPI(), {}
        host.mount("/ai", create_app(models))
        async with client_of(host) as client:
            async with open_embedder(folder / "embedder") as models["e"]:
                response = await client.post(f"/ai{EMBED}", json=GOOD[EMBED])
                same(vectors_of(response), expected["texts"][0])
                assert (await client.get(f"/ai{EMBED}")).status_code == 405
            assert (await client.post(f"/ai{EMBED}", json=GOOD[EMBED])).status_code == 503
            assert (await client.get("/ai/v2/health/ready")).status_code == 503

    anyio.run(check, backend=backend)


@pytest.mark.asyncio
async def test_the_servers_limits_bound_the_body_the_reply_and_the_memory(folder):
    many = {"model": "e", "input": ["a"] * 2000}
    async with open_embedder(folder / "embedder") as embedder:
        for limits, message in [
            (Limits(max_body_bytes=1000), "body is over the limit of 1000"),
            (Limits(max_reply_bytes=1000), "reply would be over the limit of 1000"),
            (Limits(max_body_bytes=10**5, max_held_bytes=10**5), "100000 bytes"),
        ]:
            async with client_of(build_app(Repository({"e": embedder}), limits)) as client:
                response = await client.post(EMBED, json=many)
            assert response.status_code == 413 and message in response.json()["error"]["message"]


@pytest.mark.asyncio
async def test_a_request_moves_to_the_model_that_replaced_its_own(folder, expected, monkeypatch):
    async def after_a_reload(embedder, *arguments, **options):
        models["e"] = new
        await old.aclose()
        return await embed_counted(embedder, *arguments, **options)

    monkeypatch.setattr(search, "embed_counted", after_a_reload)
    async with open_embedder(folder / "embedder") as old, open_embedder(folder / "embedder") as new:
        async with client_of(create_app(models := {"e": old})) as client:
            same(vectors_of(await client.post(EMBED, json=GOOD[EMBED])), expected["texts"][0])


@pytest.mark.asyncio
async def test_a_client_that_leaves_cancels_its_texts(folder):
    # The batch never fills, so the texts wait in the queue until they are cancelled.
    policy = BatchPolicy(max_size=64, max_delay=3600)
    messages = [{"type": "http.request", "body": json.dumps(GOOD[EMBED]).encode()}]

    async def receive():
        if messages:
            return messages.pop()
        while embedder.stats().queued < len(TEXTS):
            await asyncio.sleep(0)
        return {"type": "http.disconnect"}

    async with open_embedder(folder / "embedder", batching=policy) as embedder:
        app = create_app({"e": embedder})
        scope = {"type": "http", "method": "POST", "path": EMBED, "headers": []}
        await app(scope, receive, pytest.fail)
        assert (embedder.stats().cancelled, embedder.stats().completed) == (len(TEXTS), 0)
        async with client_of(app) as client:
            assert (
                'model="e",protocol="http",status="499"} 1' in (await client.get("/metrics")).text
            )
