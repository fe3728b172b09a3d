"""`asyncnnfw serve` in a process of its own, with real clients and signals."""

import itertools
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import tritonclient.http as triton
from support import onnx_models, tflite_models
from support.needs import corpus
from support.serving import DIGITS, held_out, metric, server, tensor, turns, wait_until
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

SLOW = "/v2/models/slow/infer"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "quantized.tflite").write_bytes(tflite_models.quantized())
    (folder / "model.onnx").write_bytes(onnx_models.fan_out())
    models = DIGITS, folder / "quantized.tflite", f"fan out={folder / 'model.onnx'}"
    with (
        server(*models) as (_, http),
        triton.InferenceServerClient(http.base_url.netloc.decode()) as client,
    ):
        yield client


@pytest.fixture
def slow(tmp_path):
    (tmp_path / "slow.onnx").write_bytes(onnx_models.slow())
    return tmp_path / "slow.onnx"


def infer(client, model, inputs, outputs, binary, **options):
    tensors = [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, binary)
        for name, x in inputs.items()
    ]
    asked = [triton.InferRequestedOutput(name, binary) for name in outputs]
    result = client.infer(model, tensors, outputs=asked, **options)
    assert [("data" not in each) for each in result.get_response()["outputs"]] == [binary] * len(
        asked
    )
    return [result.as_numpy(name) for name in outputs]


def test_tritonclient_reads_health_metadata_and_errors(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("fan out", "1") and not client.is_model_ready("other")
    assert client.get_server_metadata()["name"] == "asyncnnfw"
    assert client.get_model_metadata("quantized")["inputs"] == [
        {"name": "x", "datatype": "INT8", "shape": [1, 4]}
    ]
    with pytest.raises(InferenceServerException, match=r"\[400\] input 'pixels'"):
        infer(client, "digits", {"pixels": np.zeros((1, 63), "f4")}, ["probabilities"], True)


@pytest.mark.parametrize("binary", [False, True], ids=["json", "binary"])
def test_tritonclient_gets_right_results(client, binary):
    images, labels = held_out()
    options = {"request_id": "a", "priority": 1, "timeout": 60_000_000, "model_version": "1"}
    inputs = {"pixels": images[:, 0]}
    (probabilities,) = infer(client, "digits", inputs, ["probabilities"], binary, **options)
    assert (probabilities.argmax(1) == labels).mean() == 0.975

    (y,) = infer(client, "quantized", {"x": np.int8([[3, 8, -22, 103]])}, ["y"], binary)
    np.testing.assert_array_equal(y, np.int8([[5, 9, -15, 85]]), strict=True)

    a, b = np.random.default_rng(0).random((2, 1, 4), np.float32)
    options = {"request_compression_algorithm": "gzip"}
    got = infer(client, "fan out", {"a": a, "b": b}, ["product", "difference"], binary, **options)
    np.testing.assert_array_equal(got, [b * a, b - a])


def test_no_good_request_fails_among_bad_ones_and_reloads(tmp_path):
    path = tmp_path / "dense.tflite"
    path.write_bytes(tflite_models.dense(seed=0))
    stop, seeds = threading.Event(), []

    def load(client, number):
        random = np.random.default_rng(number)
        for turn in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            x = random.random((1, 16), np.float32)
            body = json.dumps({"inputs": [tensor("x", x)]})
            bad = [body[:-9], body.replace("16]", "17]", 1), body.replace('"x"', '"z"')][turn % 3]
            assert client.post("/v2/models/dense/infer", content=bad).status_code == 400
            response = client.post("/v2/models/dense/infer", content=body).raise_for_status()
            y = response.json()["outputs"][0]["data"]
            (seed,) = [
                seed
                for seed in (0, 1)
                if np.allclose(y, tflite_models.dense_reference(x, seed=seed), atol=1e-4)
            ]
            seeds.append(seed)

    with server(path) as (process, client), ThreadPoolExecutor(8) as threads:
        loads = [threads.submit(load, client, number) for number in range(8)]

        def serve_some():
            goal = len(seeds) + 60
            wait_until(lambda: len(seeds) > goal or any(each.done() for each in loads))
            return seeds[-1]

        def reload(model, report):
            path.write_bytes(model)
            process.send_signal(signal.SIGHUP)
            assert any(report in line for line in process.stderr)

        try:
            assert serve_some() == 0
            reload(b"not a model", "dense keeps its old model")
            assert serve_some() == 0
            reload(tflite_models.dense(seed=1), "Reloaded dense")
            assert serve_some() == 1
        finally:
            stop.set()
            for each in loads:
                each.result()


def send(client, request):
    """Send a request on a connection of its own, and leave the answer unread."""
    body = json.dumps(request)
    connection = socket.create_connection((client.base_url.host, client.base_url.port))
    head = f"POST {SLOW} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


def test_a_client_that_leaves_cancels_its_request_and_sigterm_drains_the_rest(slow):
    with (
        server(slow, "--workers=1", "--no-batching") as (process, client),
        send(client, turns(1e12, priority=1)) as endless,
        send(client, turns(1e12, priority=1)) as leaver,
    ):
        wait_until(lambda: metric(client, "asyncnnfw_queued_requests") == 1)
        leaver.close()
        cancelled = 'asyncnnfw_requests_total{model="slow",outcome="cancelled"}'
        wait_until(lambda: metric(client, cancelled) == 1)
        wait_until(lambda: metric(client, "asyncnnfw_queued_requests") == 0)

        with send(client, turns(7)) as patient, patient.makefile() as answer:
            wait_until(lambda: metric(client, "asyncnnfw_queued_requests") == 1)
            process.terminate()
            with pytest.raises(httpx.TransportError):
                wait_until(lambda: client.get("/v2").is_error)
            endless.close()
            text = answer.read()
        assert text.startswith("HTTP/1.1 200") and '"data":[7.0]' in text
        assert process.wait() == 0
        assert "Traceback" not in process.stderr.read()


def test_draining_has_a_time_limit(slow):
    with (
        server(slow, "--workers=1", "--no-batching", "--drain-seconds=1") as (process, client),
        send(client, turns(1e12)),
        send(client, turns(1e12)),
    ):
        wait_until(lambda: metric(client, "asyncnnfw_queued_requests") == 1)
        process.terminate()
        assert process.wait() == 0


def test_an_empty_batch_that_aborts_the_engine_fails_alone():
    def infer_rows(rows):
        arrays = {"input": np.zeros((rows, 576), "f"), "state": np.zeros((2, rows, 128), "f")}
        inputs = [tensor(*item) for item in (*arrays.items(), ("sr", np.array(16000)))]
        return http.post("/v2/models/silero_vad/infer", json={"inputs": inputs})

    with server(corpus("models", "silero_vad.onnx")) as (_, http):
        refused = infer_rows(0)
        assert refused.status_code == 500 and "SIGABRT" in refused.text
        assert infer_rows(1).status_code == 200
