"""A local Ray cluster put through its paces. test_ray.py runs this in namespaces of its own."""

import os
import signal
import socket
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
import ray
from ray import serve
from ray.serve.exceptions import BackPressureError

from asyncnnfw import DeadlineError, InputError, UnsupportedError
from asyncnnfw.serve.ray import Model
from support import onnx_models
from support.decoders import Reference, write_decoder
from support.needs import ROOT
from support.serving import fenced, held_out, metric, tensor, wait_until
from support.text_models import embedder_folder, logit_of, reranker_folder, vector_of


def check_answers(handle, client):
    images, labels = held_out()
    responses = [handle.run.remote(image) for image in images]
    answers = np.array([response.result()["probabilities"].argmax() for response in responses])
    assert (answers == labels).mean() == 0.975
    for image, answer in zip(images[:10], answers, strict=False):
        response = client.post(
            "/v2/models/digits/infer", json={"inputs": [tensor("pixels", image)]}
        )
        assert np.argmax(response.raise_for_status().json()["outputs"][0]["data"]) == answer


def replicas():
    """The process of each live replica of the demo model."""
    details = serve.context._get_global_client().get_serve_details()
    found = details["applications"]["default"]["deployments"]["Model"]["replicas"]
    return [replica["pid"] for replica in found if replica["state"] == "RUNNING"]


def check_backpressure():
    unused_gpu = {"num_gpus": 1}  # A model on the CPU may have any.
    small = Model.options(
        max_ongoing_requests=2, max_queued_requests=2, ray_actor_options=unused_gpu
    )
    handle = serve.run(small.bind(onnx_models.slow()), name="slow", route_prefix="/slow")
    with pytest.raises(DeadlineError):
        handle.run.remote(np.float32([[1e12]]), timeout=0.05).result()
    outcomes = set()
    for response in [handle.run.remote(np.float32([[20_000]])) for _ in range(20)]:
        try:
            outcomes.add(response.result()[0].item())
        except BackPressureError:
            outcomes.add("refused")
    assert outcomes == {20_000, "refused"}


def check_generator(handle, client, folder):
    expected = bytes(Reference(folder).greedy("The sky", 12)).decode()
    assert handle.run.remote("The sky", max_tokens=12).result().text == expected
    streamed = handle.options(stream=True).stream
    assert "".join(token.text for token in streamed.remote("The sky", max_tokens=12)) == expected

    request = {"model": "smollm2", "prompt": "The sky", "max_tokens": 12, "temperature": 0}
    answer = client.post("/chat/v1/completions", json=request).raise_for_status().json()
    assert answer["choices"][0]["text"] == expected
    with client.stream(
        "POST", "/chat/v1/completions", json=request | {"stream": True, "max_tokens": 2**20}
    ) as endless:
        assert next(endless.iter_lines()).startswith("data: {")
    next(tokens := streamed.remote("The sky", max_tokens=None))
    tokens.cancel()
    wait_until(lambda: 'outcome="cancelled"} 2' in client.get("/chat/metrics").text)


def check_search(embedder, client):
    wanted = [vector_of("the cat"), vector_of("a dog")]
    got = embedder.embed.remote(["the cat", "a dog"]).result()
    np.testing.assert_allclose(got, wanted, atol=1e-5)
    answer = client.post("/embed/v1/embeddings", json={"model": "minilm", "input": "a dog"}).json()
    np.testing.assert_allclose(answer["data"][0]["embedding"], wanted[1], atol=1e-5)
    with pytest.raises(UnsupportedError, match="kind='reranker'"):
        embedder.score.remote("the cat", ["a dog"]).result()

    bound = Model.bind(reranker_folder("marco").resolve(), kind="reranker")
    reranker = serve.run(bound, name="rerank", route_prefix="/rerank")
    score = pytest.approx(1 / (1 + np.exp(-logit_of("the cat", "a dog"))), abs=1e-5)
    assert reranker.score.remote("the cat", ["a dog"]).result().item() == score
    request = {"model": "marco", "query": "the cat", "documents": ["a dog"]}
    results = client.post("/rerank/v1/rerank", json=request).json()["results"]
    assert results == [{"index": 0, "relevance_score": score}]
    for name in "embed", "rerank":
        serve.delete(name)


def check_gpu_assignment():
    """Ray believes that the node has two GPUs, and WebGPU would take the first for any replica."""
    assigned = Model.options(ray_actor_options={"num_gpus": 1}, max_constructor_retry_count=1)
    options = {"device": "gpu", "engine_options": {"software_gpu": True}}
    with pytest.raises(RuntimeError, match="Deploying application gpu failed"):
        serve.run(assigned.bind(onnx_models.dense(), **options), name="gpu", route_prefix="/gpu")
    message = serve.status().applications["gpu"].deployments["Model"].message
    assert "does not read that assignment" in message


def main():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this needs a network namespace"
    ray.init(
        num_cpus=6,
        num_gpus=2,
        include_dashboard=False,
        object_store_memory=10**8,
        _temp_dir=sys.argv[1],
    )
    (_, example), (_, chat_example), (_, embed_example) = fenced(
        (ROOT / "docs" / "ray.md").read_text()
    )
    exec(example, names := {})
    handle = names["handle"]

    with httpx.Client(base_url="http://127.0.0.1:8000", trust_env=False, timeout=60) as client:
        check_answers(handle, client)
        assert metric(client, "asyncnnfw_requests_total") > 0
        assert client.post("/v2/models/digits/infer", json={}).status_code == 400
        with pytest.raises(InputError, match="pixels"):
            handle.run.remote(np.zeros(3)).result()

        victim, _ = replicas()
        os.kill(victim, signal.SIGKILL)
        wait_until(lambda: not Path(f"/proc/{victim}").exists())
        check_answers(handle, client)

        with pytest.raises(UnsupportedError, match="only a generator"):
            list(handle.options(stream=True).stream.remote("text"))

        folder = write_decoder("smollm2", context=2**20)
        exec(chat_example, names)
        check_generator(names["chat"], client, folder)

        serve.delete("chat")
        embedder_folder("minilm")
        exec(embed_example, names)
        check_search(names["embedder"], client)

    check_backpressure()
    check_gpu_assignment()
    serve.shutdown()


if __name__ == "__main__":
    main()
