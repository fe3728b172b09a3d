"""Requests and clients that once froze the server, or filled its memory.

`make bench ARGS=limits` times the same requests.
"""

import asyncio
import gzip
import json
import re
import select
import socket
import struct
import tracemalloc
from contextlib import ExitStack

import anyio
import httpx
import numpy as np
import pytest
from support import heavy_requests as heavy
from support import onnx_models
from support.heavy_requests import MB
from support.raw_http import Wire, ask, get, head, peak_bytes, post
from support.serving import metric, server, wait_until

from asyncnnfw import BatchPolicy, Outputs, open_session
from asyncnnfw.serve._codec.pacing import paced
from asyncnnfw.serve._codec.replies import check_expected_size, write_reply
from asyncnnfw.serve._codec.requests import RequestOptions, read_request
from asyncnnfw.serve._errors import TooLargeError
from asyncnnfw.serve._http.app import build_app
from asyncnnfw.serve._limits import Limits
from asyncnnfw.serve._repository import Repository

LIVE = get("/v2/health/live")
SMALL = post("column", heavy.MODELS["column"][1])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for name, (build, _) in heavy.MODELS.items():
        (folder / f"{name}.onnx").write_bytes(build())
    return folder


@pytest.fixture(scope="module")
def port(folder):
    with server(*folder.iterdir()) as (process, client):
        before = peak_bytes(process)
        yield client.base_url.port
        assert peak_bytes(process) - before < 700 * MB
        process.terminate()
        assert (process.wait(), process.stderr.read()) == (0, "")


def ask_among_others(port, request):
    """Also how many small requests were answered between its upload and its answer."""
    with Wire(port, request) as costly, Wire(port) as other:
        others = 0
        while not select.select([costly.socket], [], [], 0)[0]:
            others += other.send(SMALL).answer().status == 200
        return costly.answer(), others


def test_ten_million_rows_in_39_kb_are_answered_among_other_requests(port):
    request = heavy.gzipped_rows()
    answer, others = ask_among_others(port, request)
    assert len(request) < 40_000 and others > 10
    assert answer.body.endswith(b'"data":%b}]}' % heavy.repeated(b"0.0", 10_000_000))


def test_50_mb_of_json_are_answered_among_other_requests(port):
    request = heavy.ordinary_json()
    answer, others = ask_among_others(port, request)
    assert len(request) > 50 * MB and others > 10
    row = np.random.default_rng(0).random(640, np.float32)
    assert (np.reshape(answer.json()["outputs"][0]["data"], (3900, 640)) == row).all()


@pytest.mark.parametrize(
    ("make", "status", "message"),
    [
        (heavy.empty_rows, 400, r"an empty tensor may multiply to 16384"),
        (lambda: heavy.empty_rows((0, 2**20 + 1)), 400, "to 1048576 in all"),
        (heavy.long_header, 431, "65536 bytes"),
        (lambda: get("/" + "a" * MB), 431, "65536 bytes"),
        (lambda: get("/v2", *["A: b"] * 256), 431, "256 headers"),
        (heavy.long_name, 400, r"length <= 1024"),
        (heavy.many_inputs, 400, "1024 inputs"),
        (lambda: heavy.many_inputs(b'"parameters": {}'), 400, "1048576 commas"),
        (lambda: post("column", {"inputs": [], "id": "a" * MB}), 400, r"length <= 1024"),
        (lambda: post("column", {"inputs": [], "outputs": [{"name": ""}] * 1025}), 400, "<= 1024"),
        (lambda: post("column", heavy.message("a" * MB, [1], b"[1]")), 400, "datatype must be"),
        (lambda: post("column", heavy.message("FP32", [1] * 33, b"[1]")), 400, "<= 32"),
        (lambda: head("column", {"Content-Length": 2**26 + 1}), 413, "67108864 bytes"),
        (lambda: head("column", {"Content-Length": 2**64 - 1}), 413, "67108864 bytes"),
        (lambda: heavy.binary("text", "BYTES", [2**18 + 1], bytes(MB)), 400, "262144 elements"),
        (lambda: heavy.long_string(2**24 + 1), 413, "16777216 characters"),
        (lambda: heavy.many_maps(2**17 + 1), 413, "131072 maps"),
    ],
)
def test_a_request_past_a_limit_gets_a_short_error_that_states_it(port, make, status, message):
    answer = ask(port, make())
    assert answer.status == status and len(answer.body) < 400, answer.body[:400]
    assert re.search(message, answer.json()["error"])
    assert ask(port, SMALL).status == 200


def test_requests_at_the_limits_are_answered(port):
    assert ask(port, get("/v2", "Cookie: " + "a" * 63_900, *["A: b"] * 254)).status == 200
    assert ask(port, heavy.empty_rows((0, 512))).json()["outputs"][0]["shape"] == [0, 16]
    assert ask(port, heavy.tiny_chunks(100_000)).status == 200
    assert ask(port, heavy.many_strings()).json()["outputs"][0]["data"] == ["é" * 40] * 2**18
    assert ask(port, heavy.long_string(MB)).json()["outputs"][0]["data"] == ["\udcff" * MB]
    maps = ask(port, heavy.many_maps()).json()["outputs"][0]["data"]
    assert maps == ['{"0": 0.0, "1": 0.0}'] * 2**17


def count_steps(steps):
    """Also the most memory that they held."""
    tracemalloc.start()
    try:
        return sum(1 for _ in steps), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("datatype", "shape", "element"),
    [("FP32", [1], b"[0]"), ("FP32", [], b"NaN"), ("INT64", [1, 1], b"[[300]]")],
)
def test_json_is_read_in_pieces_and_never_held_as_objects(datatype, shape, element):
    body = heavy.message(datatype, [300_000, *shape], heavy.repeated(element, 300_000))
    steps, peak = count_steps(read_request(body, len(body), lambda size: None))
    assert steps >= len(body) / 2**16 and peak < 5 * len(body)


@pytest.mark.parametrize(
    "array", [np.zeros(300_000, "f"), np.array(["\0" * MB, "a"], object)], ids=["numbers", "text"]
)
def test_json_is_written_in_pieces(array):
    size = len(json.dumps(array.tolist(), separators=(",", ":")))
    steps, peak = count_steps(write_reply("m", RequestOptions(), Outputs({"y": array}), 2**30, int))
    assert steps >= size / 2**19 and peak < 1.5 * size


@pytest.mark.asyncio
async def test_other_tasks_run_between_steps():
    def steps():
        while not other.done():
            yield
        return "result"

    other = asyncio.create_task(asyncio.sleep(0))
    assert await paced(steps()) == "result"


@pytest.mark.asyncio
async def test_the_size_of_a_reply_is_foreseen_from_rows_and_padded_lengths():
    policy = BatchPolicy(pad={"ids": 0})
    async with open_session(onnx_models.embedding(), batching=policy) as session:
        model, inputs = Repository({"m": session}).model("m"), {"ids": np.ones((50, 7), np.int64)}
        size = (await session.run(inputs))["y"].nbytes
        check_expected_size(model, inputs, size)
        with pytest.raises(TooLargeError, match="send fewer rows"):
            check_expected_size(model, inputs, size - 1)


def test_replies_and_inflated_bodies_have_limits(folder):
    flags = "--max-reply-bytes=100000", "--max-body-bytes=1000000"
    with server(folder / "pooling.onnx", *flags) as (_, client):

        def infer(rows, **more):
            data = heavy.message("INT64", [rows, 1], heavy.repeated(b"1", rows))
            message = json.loads(data) | {"parameters": more}
            return ask(client.base_url.port, post("pooling", message)).status

        assert [infer(1562, binary_data_output=True), infer(1563)] == [200, 413]
        assert metric(client, 'asyncnnfw_requests_total{model="pooling",outcome="completed"}') == 1
        body = gzip.compress(bytes(MB + 1))
        request = post("pooling", body, headers={"Content-Encoding": "gzip"})
        assert ask(client.base_url.port, request).status == 413


def upload(size):
    return post("column", heavy.MODELS["column"][1].ljust(size))


def test_uploads_that_stop_short_share_a_total_and_give_way_to_one_that_does_not(folder):
    flags = f"--max-body-bytes={10 * MB}", f"--max-held-bytes={45 * MB}", "--read-timeout=600"
    with server(folder / "column.onnx", *flags) as (process, client), ExitStack() as stack:
        port, before, request = client.base_url.port, peak_bytes(process), upload(10 * MB)
        stalled = [stack.enter_context(Wire(port, request[:-1])) for _ in range(20)]
        assert ask(port, SMALL).status == 200
        wait_until(lambda: ask(port, request).status == 200)
        statuses = [wire.send(b" ").answer().status for wire in stalled]
        assert set(statuses) <= {200, 408, 503} and 408 in statuses and statuses.count(200) <= 4
        assert peak_bytes(process) - before < 100 * MB


def test_a_client_that_stalls_is_ended_and_its_memory_is_free_again(folder):
    flags = f"--max-body-bytes={20 * MB}", f"--max-held-bytes={21 * MB}", "--read-timeout=0.5"
    with server(folder / "column.onnx", folder / "text.onnx", *flags) as (_, client):
        port, request = client.base_url.port, upload(20 * MB)
        with (
            Wire(port) as silent,
            Wire(port, SMALL[:30]) as in_the_head,
            Wire(port, request[:-1]) as in_the_body,
            Wire(port, head("column", {"Content-Length": 10_000})) as trickling,
        ):
            wait_until(lambda: select.select([trickling.send(b" ").socket], [], [], 0)[0])
            for wire in in_the_head, in_the_body, trickling:
                assert [wire.answer().status, wire.answer()] == [408, None]
            assert silent.answer() is None
        with Wire(port) as not_reading:
            not_reading.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            not_reading.send(heavy.long_string(2 * MB)).file.peek(1)
            wait_until(lambda: ask(port, request).status == 200)


def test_a_client_that_resets_its_connection_frees_its_memory(folder):
    flags = f"--max-body-bytes={10 * MB}", f"--max-held-bytes={10 * MB}"
    with server(folder / "column.onnx", *flags) as (_, client):
        with Wire(client.base_url.port, upload(9 * MB)[:-1]) as wire:
            wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        wait_until(lambda: ask(client.base_url.port, upload(9 * MB)).status == 200)
        assert 'status="408"' not in client.get("/metrics").text


def test_300_silent_connections_do_not_use_up_256_descriptors(folder):
    flags = folder / "column.onnx", "--read-timeout=600"
    with server(*flags, under=["prlimit", "--nofile=256"]) as (_, client), ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(Wire(client.base_url.port))
        assert [ask(client.base_url.port, each).status for each in (LIVE, SMALL)] == [200, 200]


def test_busy_connections_leave_room_for_health_checks(tmp_path):
    (tmp_path / "slow.onnx").write_bytes(onnx_models.slow())
    endless = post("slow", heavy.message("FP32", [1, 1], b"[1e12]"))
    with server(tmp_path / "slow.onnx", "--max-connections=8") as (_, client), ExitStack() as stack:
        wires = [stack.enter_context(Wire(client.base_url.port, endless)) for _ in range(20)]
        assert wires[-1].answer().status == 503
        assert ask(client.base_url.port, LIVE).status == 200


@pytest.mark.anyio
async def test_the_app_alone_ends_an_upload_that_stalls():
    async def stalling():
        yield b"{"
        await anyio.sleep_forever()

    async with open_session(onnx_models.identity()) as session:
        app = build_app(Repository({"m": session}), Limits(read_timeout=0.05))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            response = await client.post("http://app/v2/models/m/infer", content=stalling())
    assert response.status_code == 408
