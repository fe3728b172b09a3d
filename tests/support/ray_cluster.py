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

from asyncnnfw import DeadlineError, InputError
from asyncnnfw.serve.ray import Model
from support import onnx_models
from support.needs import ROOT
from support.serving import fenced, held_out, metric, tensor, wait_until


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
    small = Model.options(max_ongoing_requests=2, max_queued_requests=2)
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


def main():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this needs a network namespace"
    ray.init(num_cpus=3, include_dashboard=False, object_store_memory=10**8, _temp_dir=sys.argv[1])
    ((_, example),) = fenced((ROOT / "docs" / "ray.md").read_text())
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

    check_backpressure()
    serve.shutdown()


if __name__ == "__main__":
    main()
