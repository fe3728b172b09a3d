"""What a server logs, and its Server-Timing."""

import logging
import re

import grpc
import httpx
import numpy as np
import pytest
from support import onnx_models, raw_http
from support.serving import reload, rows, server, tensor, turns
from support.text_models import embedder_folder
from tritonclient.grpc import service_pb2

from asyncnnfw import open_session
from asyncnnfw.serve import create_app

CONFIG = """
[models.same]
path = "same.onnx"

[models.slow]
path = "slow.onnx"
batching = false

[embedders.words]
path = "words"

[functions.broken]
call = "broken:broken"
inputs = [{ name = "x", datatype = "BYTES", shape = [1] }]
outputs = [{ name = "x", datatype = "BYTES", shape = [1] }]
"""
BROKEN = "async def broken(inputs, models): raise ValueError(inputs['x'][0].decode())"
FORGED = "x\n2026-01-01 00:00:00,000 ERROR forged\r\x1b[2J\x9b\u2028\u202e%s"
RECORD = re.compile(r"\d{4}-\d\d-\d\d [\d:,]+ (\w+) 127\.0\.0\.1:\d+ (\S+) ('.*?') (\w+) (.*)")
SAME = "/v2/models/same/infer"
ASKS = {"Server-Timing": "1"}


def infer(process, model, **options):
    x = {"name": "x", "datatype": "FP32", "shape": [1, 4]}
    fields = {"model_name": model, "inputs": [x], "raw_input_contents": [bytes(16)]}
    with grpc.insecure_channel(process.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        send = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        call = send.future(service_pb2.ModelInferRequest(**fields).SerializeToString(), **options)
        return call.code(), dict(call.trailing_metadata())


def log_of(process):
    process.terminate()
    text = process.stderr.read()
    assert process.wait() == 0
    return text


def requests_in(text):
    return [match.groups() for match in map(RECORD.fullmatch, text.splitlines()) if match]


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logging")
    (folder / "same.onnx").write_bytes(onnx_models.identity())
    (folder / "slow.onnx").write_bytes(onnx_models.slow())
    embedder_folder(folder / "words")
    (folder / "broken.py").write_text(BROKEN)
    (folder / "server.toml").write_text(CONFIG)
    return "--config", folder / "server.toml", "--grpc-port=0"


@pytest.mark.parametrize(
    ("flags", "least"), [([], 1), (["--log-level=INFO"], 0), (["--log-level=error"], 2)]
)
def test_the_level_chooses_the_requests_that_are_logged(arguments, flags, least):
    with server(*arguments, *flags, first="") as (process, http):
        http.post(f"{SAME}?key=secret", json=rows(1))
        http.post(SAME, json=rows(9000))
        http.post(SAME, content="{")
        http.post("/v1/embeddings", json={"model": "absent", "input": "a"})
        http.get("/absent")
        raw_http.ask(http.base_url.port, b"\x16\x03\x01")
        http.post("/v2/models/slow/infer", json=turns(1e12, timeout=1000))
        infer(process, "same")
        infer(process, "absent")
        text = log_of(process)
    everything = [
        ("INFO", "POST", repr(SAME), "200", r"model=same queued=\S+ms computed=\S+ batch_size=1 "),
        ("INFO", "POST", repr(SAME), "200", r"model=same queued=.* device=cpu total=\S+ms$"),
        ("WARNING", "POST", repr(SAME), "400", "model=same .* error=.*not an inference request"),
        ("WARNING", "POST", "'/v1/embeddings'", "404", "no model is named 'absent'"),
        ("WARNING", "GET", "'/absent'", "404", "Not Found"),
        ("WARNING", "-", "''", "400", "not valid HTTP"),
        ("ERROR", "POST", "'/v2/models/slow/infer'", "504", "timed out while it was"),
        ("INFO", "gRPC", "'ModelInfer'", "OK", "model=same queued="),
        ("WARNING", "gRPC", "'ModelInfer'", "NOT_FOUND", "no model is named 'absent'"),
    ]
    expected = [each for each in everything if each[0] in ("INFO", "WARNING", "ERROR")[least:]]
    # A record is written after its response, so the next request's may come before it.
    records = requests_in(text)
    assert sorted(each[:4] for each in records) == sorted(each[:4] for each in expected)
    for each in expected:
        assert any(re.search(each[4], found[4]) for found in records if found[:4] == each[:4])
    assert "secret" not in text


def test_a_clients_text_stays_text(arguments):
    with server(*arguments, "--log-level=info", first="") as (process, http):
        http.get("/a%0A2026-01-01%20forged%1B%5B2J%C2%9B")
        raw_http.ask(http.base_url.port, b"GET /\x9bforged\x1b HTTP/1.1\r\n\r\n")
        http.post(SAME, json={"inputs": [tensor(FORGED, np.ones(1, np.float32))]})
        infer(process, FORGED)
        for text in FORGED, FORGED + "a" * 10**6:
            words = {"name": "x", "datatype": "BYTES", "shape": [1], "data": [text]}
            http.post("/v2/models/broken/infer", json={"inputs": [words]})
        text = log_of(process)
    statuses = sorted(each[3] for each in requests_in(text))
    assert statuses == ["400", "400", "404", "500", "500", "NOT_FOUND"]
    assert text.replace("\n", "").isprintable() and "ValueError: x\n" in text
    assert "forged" in text and not re.search("^2026-01-01", text, re.M) and len(text) < 10**5


def test_a_log_that_nobody_reads_holds_nothing_up(tmp_path):
    (path := tmp_path / "same.onnx").write_bytes(onnx_models.identity())
    with server(path, first="") as (process, http), raw_http.Wire(http.base_url.port) as wire:
        for _ in range(100):
            wire.send(raw_http.post("a" * 200, {}) * 100)
            assert {wire.answer().status for _ in range(100)} == {404}
        assert http.post(SAME, json=rows(1)).is_success
        process.terminate()
        assert process.wait() == 0


def test_reports_and_records_keep_their_order(arguments):
    with server(*arguments, first="") as (process, http):
        http.get("/absent")
        first, last = reload(process)
    assert "'/absent' 404" in first and last.startswith("The reload is over")


def figures(header):
    entries = (re.fullmatch(r'(\w+);(?:dur=([\d.]+)|desc="(.+)")', e) for e in header.split(", "))
    return {entry[1]: entry[3] or float(entry[2]) for entry in entries}


def test_server_timing_is_given_on_request(arguments):
    with server(*arguments) as (process, http):
        assert "server-timing" not in http.post(SAME, json=rows(1)).headers
        assert "server-timing" not in infer(process, "same")[1]
        answers = [http.post(SAME, json=rows(n), headers=ASKS) for n in (1, 3000, 9000)]
        texts = {"model": "words", "input": "a cat"}
        answers.append(http.post("/v1/embeddings", json=texts, headers=ASKS))
        headers = [answer.raise_for_status().headers["server-timing"] for answer in answers]
        headers.append(
            infer(process, "same", metadata=[("server-timing", "1")])[1]["server-timing"]
        )
        for found in map(figures, headers):
            assert list(found) == ["queued", "computed", "batch_size", "device", "total"]
            assert 0 < found["computed"] <= found["queued"] + found["computed"] < found["total"]
            assert found["device"] == "cpu"
        assert figures(headers[0])["batch_size"] == "1"
        for path in SAME, "/absent":
            assert [*figures(http.post(path, headers=ASKS).headers["server-timing"])] == ["total"]


@pytest.mark.anyio
async def test_an_app_in_another_server_logs_and_times_too(caplog):
    caplog.set_level(logging.INFO, "asyncnnfw.serve")
    async with open_session(onnx_models.identity()) as session:
        transport = httpx.ASGITransport(create_app({"same": session}))
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as http:
            answer = await http.post(SAME, json=rows(2), headers=ASKS)
            await http.post(SAME, json={"inputs": [tensor(FORGED, np.ones(1, np.float32))]})
    assert "computed" in figures(answer.headers["server-timing"])
    records = [each for each in caplog.records if each.name == "asyncnnfw.serve.requests"]
    assert [each.levelname for each in records] == ["INFO", "WARNING"]
    assert "forged" in records[1].message and records[1].message.isprintable()
