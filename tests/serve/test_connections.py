"""HTTP itself, as the server's own connections speak it."""

import codecs
import json
import ssl

import gevent.ssl
import httpx
import numpy as np
import pytest
import tritonclient.http as triton
from support import onnx_models
from support.raw_http import Wire, ask, get, head, post
from support.serving import metric, self_signed, server, tensor, turns, wait_until

X = np.float32([[1, 2, 3, 4]])
BODY = json.dumps({"inputs": [tensor("x", X)]}).encode()
GOOD = post("m", BODY)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("connections")
    (folder / "m.onnx").write_bytes(onnx_models.identity())
    (folder / "slow.onnx").write_bytes(onnx_models.slow())
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with server(*folder.iterdir()) as (process, client):
        yield client
        process.terminate()
        assert (process.wait(), process.stderr.read()) == (0, "")


@pytest.fixture
def port(client):
    return client.base_url.port


def values(answer):
    return answer.json()["outputs"][0]["data"]


def test_pipelined_requests_are_answered_in_order_whichever_way_each_takes(port):
    arrays = [X * i for i in range(300)]
    arrays[7] = np.ones((10_000, 4), np.float32)
    requests = [post("m", {"inputs": [tensor("x", x)]}) for x in arrays]
    first = post("slow", turns(3000)) + get("/nowhere") + post("m", b"{") + get("/v2")
    with Wire(port, first + b"".join(requests)) as wire:
        assert [wire.answer().status for _ in range(4)] == [200, 404, 400, 200]
        assert [values(wire.answer()) for _ in arrays] == [x.ravel().tolist() for x in arrays]


def test_each_of_many_connections_gets_its_own_answers(port):
    wires = [Wire(port) for _ in range(40)]
    for turn in range(5):
        arrays = [np.full((1 + i % 3, 4), 100 * turn + i, np.float32) for i in range(len(wires))]
        for wire, x in zip(wires, arrays, strict=True):
            wire.send(post("m", {"inputs": [tensor("x", x)]}))
        assert [values(wire.answer()) for wire in wires] == [x.ravel().tolist() for x in arrays]
    for wire in wires:
        wire.__exit__()


CHUNKS = b"5;note=1\r\n%b\r\n%x\r\n%b\r\n0\r\n" % (BODY[:5], len(BODY) - 5, BODY[5:])
H2C = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
SPELLINGS = {
    "chunks": head("m", {"Transfer-Encoding": "chunked"}) + CHUNKS + b"Content-Encoding: a\r\n\r\n",
    "an offer of HTTP/2": post("m", BODY, headers=H2C),
    "capitals and spaces": head("m", {"CONTENT-LENGTH": f" {len(BODY)} "}) + BODY,
    "leading zeros": post("m", BODY, headers={"Content-Length": f"{len(BODY):05000}"}),
    "leading zeros, in the app": post(
        "m", BODY, headers={"Content-Length": f"{len(BODY):05000}", "Content-Encoding": "identity"}
    ),
    "a whole URL": GOOD.replace(b"/v2/models/m/infer", b"http://test/v2/models/%6D/infer?a=b"),
    "a version": post("m/versions/1", BODY),
    "a file from Windows": post("m", codecs.BOM_UTF8 + BODY.replace(b", ", b",\r\n") + b"\r\n"),
}


@pytest.mark.parametrize("request_", SPELLINGS.values(), ids=SPELLINGS)
def test_each_spelling_of_a_request_gets_the_same_answer(port, request_):
    with Wire(port, GOOD + request_) as wire:
        plain = wire.answer().body
        assert wire.answer().body == plain
        for i in range(0, len(request_), 7):
            wire.send(request_[i : i + 7])
        assert wire.answer().body == plain


@pytest.mark.parametrize(
    "request_",
    [
        post("m", BODY, headers={"Connection": "close"}),
        GOOD.replace(b"HTTP/1.1", b"HTTP/1.0"),
        post("m", BODY, headers={"Connection": "keep-alive"}).replace(b"HTTP/1.1", b"HTTP/1.0"),
    ],
)
def test_the_last_request_of_a_connection_is_answered_before_it_closes(port, request_):
    with Wire(port, request_) as wire:
        answer = wire.answer()
        assert (values(answer), answer.headers["connection"]) == ([1, 2, 3, 4], "close")
        assert wire.answer() is None


def test_a_client_is_asked_for_its_body_only_if_that_may_come(port):
    with Wire(port, head("m", {"Content-Length": len(BODY), "Expect": "100-Continue"})) as wire:
        assert [wire.answer().status, wire.send(BODY).answer().status] == [100, 200]
        wire.send(head("m", {"Content-Length": 2**30, "Expect": "100-continue"}))
        assert [wire.answer().status, wire.answer()] == [413, None]


@pytest.mark.parametrize(
    "request_",
    [
        b"\x16\3\1\2\0\1\0",
        post("m", BODY, headers={"Transfer-Encoding": "chunked"}),
        post("m", BODY, headers={"content-length": 1}),
        head("m", {"Content-Length": -1}),
        head("m", {"Transfer-Encoding": "chunked"}) + b"zz\r\n",
        get("/é"),
    ],
)
def test_nothing_is_read_after_a_request_that_is_not_http(port, request_):
    with Wire(port, GOOD + request_ + GOOD) as wire:
        assert [wire.answer().status, wire.answer().status, wire.answer()] == [200, 400, None]


def test_head_other_methods_and_a_final_slash(client):
    response = client.head("/v2/health/live")
    assert (response.status_code, response.content) == (200, b"") and response.headers["date"]
    response = client.get("/v2/models/m/infer")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
    assert client.get("/v2/", follow_redirects=True).json()["name"] == "asyncnnfw"


def test_metrics_count_each_status_once_and_hold_no_clients_text(folder):
    with server(*folder.iterdir()) as (_, client):
        port, plainly = client.base_url.port, {"Content-Encoding": "identity"}
        for headers in {}, plainly:  # The second kind goes through the ASGI app.
            for model, body in ("m", BODY), ("m", b"{"), ("intruder", BODY):
                ask(port, post(model, body, headers=headers))
            with Wire(port, post("slow", turns(1e12), headers=headers)):
                assert (
                    ask(port, post("slow", turns(1e12, timeout=1000), headers=headers)).status
                    == 504
                )
        ask(port, head("m", {"Content-Length": 2**30}))
        ask(port, get("/intruder", "A: " + "a" * 2**16))

        def count(model, status):
            labels = f'model="{model}",protocol="http",status="{status}"'
            return metric(client, f"asyncnnfw_responses_total{{{labels}}}")

        wait_until(lambda: 'status="499"} 2' in client.get("/metrics").text)
        twice = ("m", 200), ("m", 400), ("", 404), ("slow", 499), ("slow", 504)
        assert [count(*each) for each in (*twice, ("m", 413), ("", 431))] == [2] * 5 + [1] * 2
        seconds = 'asyncnnfw_request_duration_seconds_%s{model="m",protocol="http"}'
        assert metric(client, seconds % "count") == 5 and metric(client, seconds % "sum") > 0
        assert "intruder" not in client.get("/metrics").text


def test_tls_and_the_token_guard_all_but_health_checks(folder, tmp_path, monkeypatch):
    chain, key = self_signed(tmp_path)
    monkeypatch.setenv("ASYNCNNFW_TOKEN", "secret")
    flags = f"--ssl-certfile={chain}", f"--ssl-keyfile={key}", "--read-timeout=1"
    trust, token = ssl.create_default_context(cafile=chain), {"Authorization": "Bearer secret"}
    with (
        server(folder / "m.onnx", *flags) as (process, untrusting),
        httpx.Client(base_url=untrusting.base_url, verify=trust, trust_env=False) as client,
        Wire(client.base_url.port) as silent,
    ):
        for path in "health/live", "health/ready", "models/m/ready", "models/m/versions/1/ready":
            assert client.get(f"/v2/{path}").status_code == 200
        for path in "/v2", "/v2/models/m", "/v2/models/m/config", "/metrics", "/v1/models", "/a":
            assert client.get(path).status_code == 401
        assert "'m'" not in client.get("/v2/models/other/ready").text
        for given in "", "secret", "Bearer", "Bearer secre", "Bearer secrets", "Basic secret":
            headers = {"Authorization": given}
            response = client.post("/v2/models/m/infer", content=BODY, headers=headers)
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
        assert client.post("/v2/models/m/infer", content=bytes(10**7)).status_code == 401
        assert 'model="",protocol="http",status="401"' in client.get("/metrics", headers=token).text

        options = {
            "ssl": True,
            "ssl_context_factory": lambda: gevent.ssl.create_default_context(cafile=chain),
        }
        with triton.InferenceServerClient(client.base_url.netloc.decode(), **options) as tls:
            for x in X, np.random.default_rng(0).random((500_000, 4), np.float32):
                given = triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
                assert (tls.infer("m", [given], headers=dict(token)).as_numpy("y") == x).all()

        with pytest.raises(httpx.TransportError):
            client.get(client.base_url.copy_with(scheme="http"))
        assert silent.answer() is None
        client.close()
        process.terminate()
        assert (process.wait(), process.stderr.read()) == (0, "")
