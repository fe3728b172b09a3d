"""A server's spans join its clients' traces."""

import json

import grpc
import httpx
import pytest
from support import onnx_models, raw_http
from support.needs import installed
from support.serving import rows, server, turns, wait_until
from support.text_models import embedder_folder
from tritonclient.grpc import service_pb2

from asyncnnfw import open_session
from asyncnnfw.serve import create_app

installed("opentelemetry")

PROVIDER = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
provider = TracerProvider()
lines = export.ConsoleSpanExporter(
    out=open({path!r}, "w"), formatter=lambda span: span.to_json(None) + "\\n"
)
provider.add_span_processor(export.SimpleSpanProcessor(lines))
trace.set_tracer_provider(provider)
"""
CONFIG = """
[models.same]
path = "same.onnx"

[models.slow]
path = "slow.onnx"
batching = false

[embedders.words]
path = "words"
"""
SAME = "/v2/models/same/infer"
PARENT = "00f067aa0ba902b7"


def parent(trace, flags="01"):
    return {"traceparent": f"00-{trace:032x}-{PARENT}-{flags}"}


class Traced:
    def __init__(self, process, http, path):
        self.process, self.http, self.path = process, http, path

    def spans(self, trace=None):
        spans = map(json.loads, self.path.read_text().split("\n")[:-1])
        return [each for each in spans if trace in (None, int(each["context"]["trace_id"], 16))]

    def ended(self, trace, count=2):
        """The trace's spans, of which the request's own ends last, and after its response."""
        wait_until(lambda: len(self.spans(trace)) >= count)
        return self.spans(trace)


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    (folder / "same.onnx").write_bytes(onnx_models.identity())
    (folder / "slow.onnx").write_bytes(onnx_models.slow())
    embedder_folder(folder / "words")
    (config := folder / "server.toml").write_text(CONFIG)
    first = PROVIDER.format(path=str(path := folder / "spans"))
    with server("--config", config, "--grpc-port=0", first=first) as (process, http):
        yield Traced(process, http, path)


def check(work, request, name, attributes):
    assert (request["kind"], request["parent_id"]) == ("SpanKind.SERVER", f"0x{PARENT}")
    assert request["attributes"] == {f"asyncnnfw.{k}": v for k, v in attributes.items()}
    assert (work["name"], work["parent_id"]) == (name, request["context"]["span_id"])
    assert work["attributes"]["asyncnnfw.computed"] > 0
    assert work["attributes"]["asyncnnfw.model"] == attributes["model"]


@pytest.mark.parametrize("count", [1, 3000, 9000], ids=["small", "large reply", "large"])
def test_an_inference_over_http(traced, count):
    traced.http.post(SAME, json=rows(count), headers=parent(count)).raise_for_status()
    attributes = {"protocol": "http", "status": 200, "model": "same"}
    check(*traced.ended(count), "asyncnnfw.run", attributes)


def test_a_route_under_v1(traced):
    traced.http.post("/v1/embeddings", json={"model": "words", "input": "a"}, headers=parent(2))
    attributes = {"protocol": "http", "status": 200, "model": "words"}
    check(*traced.ended(2), "asyncnnfw.embed", attributes)


def test_an_inference_over_grpc_and_in_a_stream(traced):
    x = {"name": "x", "datatype": "FP32", "shape": [1, 4]}
    fields = {"model_name": "same", "inputs": [x], "raw_input_contents": [bytes(16)]}
    data = service_pb2.ModelInferRequest(**fields).SerializeToString()
    with grpc.insecure_channel(traced.process.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        for trace, method in (3, "ModelInfer"), (4, "ModelStreamInfer"):
            send = channel.stream_stream(f"/inference.GRPCInferenceService/{method}")
            metadata = [*parent(trace).items(), ("other-bin", b"\xff")]
            assert len(list(send(iter([data]), metadata=metadata))) == 1
            attributes = {"protocol": "grpc", "status": "OK", "model": "same"}
            check(*traced.ended(trace), "asyncnnfw.run", attributes)


def test_a_request_does_not_join_the_trace_of_the_one_before_it(traced):
    earlier = len(traced.spans())
    texts = json.dumps({"model": "words", "input": "a"})
    head = f"POST /v1/embeddings HTTP/1.1\r\nContent-Length: {len(texts)}\r\n"
    data = f"{head}traceparent: {parent(5)['traceparent']}\r\n\r\n{texts}".encode()
    data += raw_http.post("same", rows(1), headers={"traceparent": "\xe9"})
    data += raw_http.post("same", rows(1), headers=parent(6, flags="00"))
    data += raw_http.post("same", rows(1), headers=parent(7))
    with raw_http.Wire(traced.http.base_url.port, data) as wire:
        assert [wire.answer().status for _ in range(4)] == [200] * 4
    assert [len(traced.ended(7)), len(traced.spans(6)), len(traced.ended(5))] == [2, 0, 2]
    wait_until(lambda: len(traced.spans()) >= earlier + 6)
    assert [each["parent_id"] for each in traced.spans()[earlier:]].count(None) == 1


def test_failures_show_and_a_clients_text_does_not(traced):
    traced.http.post("/v2/models/secret/infer?secret", json=rows(1), headers=parent(8))
    traced.http.post("/v2/models/slow/infer", json=turns(1e12, timeout=1000), headers=parent(9))
    (absent,), (_, late) = traced.ended(8, 1), traced.ended(9)
    assert absent["attributes"] == {"asyncnnfw.protocol": "http", "asyncnnfw.status": 404}
    assert [each["status"] for each in (absent, late)] == [
        {"status_code": code} for code in ("UNSET", "ERROR")
    ]
    assert late["attributes"]["error.type"] == "DeadlineError"
    assert "secret" not in traced.path.read_text()
    assert f"trace={8:032x}" in next(line for line in traced.process.stderr if "secret" in line)


def test_a_client_that_leaves_ends_its_spans(traced):
    def statuses():
        return [s["attributes"]["asyncnnfw.status"] for s in traced.spans(10) if is_request(s)]

    def is_request(span):
        return span["name"] == "asyncnnfw.request"

    with raw_http.Wire(traced.http.base_url.port) as wire:
        wire.send(raw_http.post("slow", turns(1e12), headers=parent(10)))
    wait_until(statuses)
    assert statuses() == [499]


@pytest.mark.anyio
async def test_an_app_keeps_under_the_span_that_its_host_made(spans):
    async with open_session(onnx_models.identity()) as session:
        transport = httpx.ASGITransport(create_app({"same": session}))
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as http:
            with spans.under("host") as host:
                for headers in {}, parent(host.context.trace_id), parent(1):
                    await http.post(SAME, json=rows(1), headers=headers)
                await http.get("/v2/health/live")
    requests = spans("asyncnnfw.request")
    assert [each.parent.span_id for each in requests] == [host.context.span_id] * 2 + [
        int(PARENT, 16)
    ]
    assert [each.parent for each in spans("asyncnnfw.run")] == [each.context for each in requests]
