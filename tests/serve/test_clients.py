"""Triton's extensions, with the clients that use them. test_grpc.py has Triton's for gRPC."""

import csv
import os
import subprocess
import time

import numpy as np
import pytest
import tritonclient.http as triton
from google.protobuf.json_format import ParseDict
from support import ml_models, onnx_models, tflite_models
from support.needs import ROOT, missing
from support.raw_http import JSON_SIZE, ask, post
from support.serving import DIGITS, held_out, metric, server, wait_until
from tritonclient.grpc import model_config_pb2, service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

CONFIG = """
[models.sum]
path = "sum.onnx"
state = { y = "a" }

[functions.size]
call = "service:size"
inputs = [{ name = "file", datatype = "BYTES", shape = [1] }]
outputs = [{ name = "size", datatype = "INT64", shape = [1] }]
"""
SERVICE = "async def size(inputs, models): return {'size': [len(inputs['file'][0])]}"
MODELS = {
    "same.onnx": onnx_models.identity,
    "shout.onnx": ml_models.shout,
    "embed.onnx": onnx_models.embedding,
    "hidden.tflite": tflite_models.hidden_variable,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    for name, build in MODELS.items():
        (folder / name).write_bytes(build())
    (folder / "sum.onnx").write_bytes(onnx_models.add(("n", 1)))
    (folder / "service.py").write_text(SERVICE)
    (folder / "server.toml").write_text(CONFIG)
    return folder


@pytest.fixture(scope="module")
def running(folder):
    paths = [folder / name for name in MODELS]
    with server(DIGITS, *paths, f"--config={folder / 'server.toml'}", "--grpc-port=0") as running:
        yield running


@pytest.fixture(scope="module")
def http(running):
    return running[1]


def connect(http):
    return triton.InferenceServerClient(http.base_url.netloc.decode())


@pytest.fixture
def client(http):
    with connect(http) as client:
        yield client


def infer(client, model, name, x, binary=True, **options):
    given = triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype))
    result = client.infer(model, [given.set_data_from_numpy(x, binary)], **options)
    return result.as_numpy(result.get_response()["outputs"][0]["name"])


def program(variable):
    return os.environ.get(variable) or missing('this needs `eval "$(.ci/clients)"`')


def test_the_configuration_is_in_tritons_form(client):
    configs = {
        e["name"]: client.get_model_config(e["name"]) for e in client.get_model_repository_index()
    }
    for config in configs.values():
        ParseDict(config, model_config_pb2.ModelConfig())  # It refuses any other key or type.
    digits, total = configs["digits"], configs["sum"]
    assert digits["max_batch_size"] > 1 and "dynamic_batching" in digits
    assert digits["input"] == [
        {"name": "pixels", "data_type": "TYPE_FP32", "dims": [64], "optional": False}
    ]
    assert total["sequence_batching"] == {"max_sequence_idle_microseconds": 60_000_000}
    assert {each["name"]: each["optional"] for each in total["input"]} == {"a": True, "b": False}
    assert configs["size"]["input"][0]["data_type"] == "TYPE_STRING"
    assert client.get_model_config("digits", "1") == digits


def test_the_index_lists_each_model(client, http):
    index = client.get_model_repository_index()
    names = {"digits", "sum", "size", *(name.partition(".")[0] for name in MODELS)}
    assert {each["name"] for each in index} == names
    assert {(each["version"], each["state"]) for each in index} == {("1", "READY")}
    assert http.post("/v2/repository/index", json={"ready": True}).json() == index
    assert http.post("/v2/repository/index", json={"ready": 1}).status_code == 400
    with pytest.raises(InferenceServerException, match="404"):
        client.unload_model("digits")


def test_statistics_count_rows_and_requests(client):
    (before,) = client.get_inference_statistics("digits")["model_stats"]
    began = time.time()
    infer(client, "digits", "pixels", held_out()[0][:3, 0])
    everything = client.get_inference_statistics()
    ParseDict(everything, service_pb2.ModelStatisticsResponse())
    (after,) = [each for each in everything["model_stats"] if each["name"] == "digits"]
    assert after["inference_count"] == before["inference_count"] + 3
    assert after["execution_count"] > before["execution_count"]
    assert after["last_inference"] >= int(began * 1000)
    old, new = before["inference_stats"], after["inference_stats"]
    assert new["success"]["count"] == old["success"]["count"] + 1
    assert new["compute_infer"]["ns"] > old["compute_infer"]["ns"]


def test_the_compute_time_between_two_readings_is_that_of_their_requests(client, http):
    def reading():
        (stats,) = client.get_inference_statistics("same")["model_stats"]
        seconds = metric(http, 'asyncnnfw_compute_time_seconds_sum{device="cpu",model="same"}')
        return np.array([stats["inference_stats"]["compute_infer"]["ns"] / 1e9, seconds])

    infer(client, "same", "x", np.ones((1000, 4), np.float32))
    before = reading()
    infer(client, "same", "x", np.ones((1, 4), np.float32))
    reported, measured = reading() - before
    assert reported == pytest.approx(measured, abs=1e-8)


def bare(http, model, data):
    answer = ask(http.base_url.port, post(model, b"", data))
    if answer.status != 200:
        return answer.json()["error"]
    return answer.json()["outputs"][0]["shape"], answer.body[
        int(answer.headers[JSON_SIZE.lower()]) :
    ]


@pytest.mark.parametrize("rows", [1, 3, 10_000])
def test_a_body_that_is_only_a_tensor_takes_its_shape_from_the_model(http, rows):
    data = np.arange(4 * rows, dtype=np.float32).tobytes()
    assert bare(http, "same", data) == ([rows, 4], data)
    assert "do not fill shape [-1, 4]" in bare(http, "same", data + bytes(4))
    assert "not one or more float32" in bare(http, "same", data + bytes(1))


def test_a_bare_body_is_one_row_of_any_length_or_one_file(http):
    assert bare(http, "embed", np.int64([1, 2, 3]).tobytes())[0] == [1, 3, 4]
    assert bare(http, "size", b"\xff\xd8\0\0\0") == ([1], np.int64([5]).tobytes())
    assert "not one or more" in bare(http, "same", b"")


@pytest.mark.parametrize("binary", [False, True], ids=["json", "binary"])
def test_tritonclient_sends_and_reads_text_and_values_that_are_not_finite(client, binary):
    options = {"outputs": [triton.InferRequestedOutput("y", binary)]}
    x = np.float32([[np.nan, np.inf, -np.inf, 0.1]])
    np.testing.assert_array_equal(infer(client, "same", "x", x, binary, **options), x, strict=True)
    y = infer(client, "shout", "x", np.array([['"data":[é]', ""]], object), binary, **options)
    assert [each.decode() if binary else each for each in y.flat] == ['"data":[é]!', "!"]


def test_sequences_keep_their_own_state_and_are_bounded(folder):
    flags = f"--config={folder / 'server.toml'}", "--max-sequences=2"
    with server(*flags) as (_, http), connect(http) as client:

        def add(sequence, value, **flags):
            x = np.float32([[value]])
            return infer(client, "sum", "b", x, sequence_id=sequence, **flags).item()

        assert [add(1, 1, sequence_start=True), add("one", 10, sequence_start=True)] == [1, 10]
        with pytest.raises(InferenceServerException, match=r"\[503\] .* 2 open sequences"):
            add(2, 1, sequence_start=True)
        assert [add(1, 2), add("one", 20, sequence_end=True), add(1, 4)] == [3, 30, 7]
        with pytest.raises(InferenceServerException, match=r"\[400\] sequence 'one' is not open"):
            add("one", 1)
        assert add(2**64 - 1, 5, sequence_start=True) == 5


def test_an_idle_sequence_ends(folder):
    flags = folder / "hidden.tflite", "--sequence-idle-seconds=0.05"
    with server(*flags) as (_, http), connect(http) as client:
        x = np.ones((1, 4), np.float32)
        infer(client, "hidden", "x", x, sequence_id=1, sequence_start=True)
        wait_until(lambda: metric(http, "asyncnnfw_open_sequences") == 0)
        with pytest.raises(InferenceServerException, match=r"idle for 0\.05 s"):
            infer(client, "hidden", "x", x, sequence_id=1)


def test_kserves_clients(running, http):
    script = ROOT / "tests" / "support" / "kserve_calls.py"
    command = [
        program("ASYNCNNFW_KSERVE_PYTHON"),
        "-I",
        script,
        str(http.base_url),
        running[0].grpc,
    ]
    done = subprocess.run(command, env={"no_proxy": "*"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "flags",
    [
        "-m digits -b 2",
        "-m same --input-tensor-format json --output-tensor-format json",  # Its data holds NaN.
        "-m shout",
        "-m hidden --sequence-length 4",
        "-i grpc -m digits -b 2",
        "-i grpc -m hidden --streaming --sequence-length 4",
    ],
)
def test_perf_analyzer_measures_a_model(running, http, flags, tmp_path):
    command = [
        program("ASYNCNNFW_PERF_ANALYZER"),
        "-u",
        running[0].grpc if "grpc" in flags else http.base_url.netloc.decode(),
        *flags.split(),
    ]
    command += ["--concurrency-range", "4", "-p", "100", "-s", "999", "-f", "report.csv"]
    options = {"cwd": tmp_path, "env": {"no_proxy": "*"}, "capture_output": True, "text": True}
    done = subprocess.run(command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    (report,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(report["Inferences/Second"]) > 0 and "Execution count" in done.stdout
