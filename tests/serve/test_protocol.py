"""The ASGI app, called in this process."""

import asyncio
import gzip
import json
import zlib
from contextlib import asynccontextmanager

import httpx
import numpy as np
import pytest
from fastapi import FastAPI
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.applications import Starlette
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import Response
from starlette.routing import Mount
from support import onnx_models as models
from support.serving import tensor, turns

from asyncnnfw import InputError, open_session
from asyncnnfw._tensors.dtypes import DATATYPES
from asyncnnfw.serve import create_app
from asyncnnfw.serve._codec.pacing import run_steps
from asyncnnfw.serve._codec.requests import read_request

INFER = "/v2/models/m/infer"
LENGTH = "Inference-Header-Content-Length"
X = np.float32([[1, 2, 3, 4]])


def client_for(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")


@asynccontextmanager
async def serving(model, max_body_bytes=2**20, **options):
    async with (
        open_session(model, **options) as session,
        client_for(create_app({"m": session}, max_body_bytes=max_body_bytes)) as client,
    ):
        yield session, client


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def read(message, binary=b""):
    text = json.dumps(message).encode()
    return run_steps(read_request(text + binary, len(text), lambda size: None))[0]


def binary_input(size, **changes):
    fields = {"name": "x", "datatype": "FP32", "shape": [1, 4]}
    return fields | {"parameters": {"binary_data_size": size}} | changes


@pytest.mark.anyio
async def test_infer_returns_the_id_and_the_outputs_asked_for_in_their_order():
    async with serving(models.fan_out()) as (_, client):
        request = {
            "id": "é\n42",
            "inputs": [tensor("a", X), tensor("b", 3 * X, data=(3 * X).tolist())],
            "outputs": [{"name": "product"}, {"name": "difference"}],
        }
        assert (await client.post(INFER, json=request)).json() == {
            "model_name": "m",
            "model_version": "1",
            "id": "é\n42",
            "outputs": [tensor("product", 3 * X * X), tensor("difference", 2 * X)],
        }


@pytest.mark.asyncio
async def test_binary_and_json_tensors_mix_in_both_directions():
    request = {
        "inputs": [tensor("a", X), binary_input(16, name="b")],
        "parameters": {"binary_data_output": True},
        "outputs": [
            {"name": "sum"},
            {"name": "product", "parameters": {"binary_data": False}},
            {"name": "difference"},
        ],
    }
    text = json.dumps(request).encode()
    async with serving(models.fan_out()) as (_, client):
        body = text + (3 * X).tobytes()
        response = await client.post(INFER, content=body, headers={LENGTH: str(len(text))})
    split = int(response.headers[LENGTH])
    assert json.loads(response.content[:split])["outputs"] == [
        binary_input(16, name="sum"),
        tensor("product", 3 * X * X),
        binary_input(16, name="difference"),
    ]
    assert response.content[split:] == (4 * X).tobytes() + (2 * X).tobytes()


@pytest.mark.asyncio
async def test_health_and_metadata_follow_a_mapping_that_fills_late_under_fastapi():
    sessions, app = {}, FastAPI()
    app.mount("/ai", create_app(sessions))
    async with client_for(app) as client:

        async def get(path):
            response = await client.get(f"/ai/v2{path}")
            return response.status_code, response.json()

        assert await get("/health/live") == (200, {"live": True})
        assert (await get("/health/ready"))[0] == 503
        async with open_session(models.embedding()) as sessions["m"]:
            assert (await get("/health/ready"))[0] == 200
            assert await get("/models/m/versions/1/ready") == (200, {"name": "m", "ready": True})
            assert (await get("/models/m"))[1] == {
                "name": "m",
                "versions": ["1"],
                "platform": "onnxruntime",
                "inputs": [{"name": "ids", "datatype": "INT64", "shape": [-1, -1]}],
                "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, -1, 4]}],
            }
            assert "binary_tensor_data" in (await get(""))[1]["extensions"]
            for path in ("/models/other", "/models/m/versions/2", "/repository/models/m/load"):
                status, body = await get(path)
                assert (status, list(body)) == (404, ["error"])
        assert await get("/models/m/ready") == (503, {"name": "m", "ready": False})
        request = {"inputs": [tensor("ids", np.int64([[1]]))]}
        assert (await client.post(f"/ai{INFER}", json=request)).status_code == 503


@pytest.mark.parametrize("dtype", DATATYPES.values(), ids=str)
def test_the_ends_of_every_type_survive_json(dtype):
    limits = {"f": np.finfo, "i": np.iinfo, "u": np.iinfo}.get(dtype.kind)
    array = np.array([limits(dtype).min, limits(dtype).max] if limits else [False, True], dtype)
    arrays = {"x": array, "scalar": array[1, ...], "empty": array[:0].reshape(3, 0)}
    inputs = read({"inputs": [tensor(*item) for item in arrays.items()]})
    for name, sent in arrays.items():
        np.testing.assert_array_equal(inputs[name], sent, strict=True)


@pytest.mark.parametrize(
    ("fields", "binary", "message"),
    [
        (tensor("x", X, shape=[2**40, 2**40]), b"", "does not fill"),
        (tensor("x", X, shape=[-1, 4]), b"", r"inputs\[0\].shape\[0\]"),
        (tensor("x", X, shape=[2**40, 0], data=[]), b"", "an empty tensor"),
        (tensor("x", X, data=[[1], [2], [3], [4]]), b"", "does not fill"),
        (tensor("x", X, data=[[1, 2, 3], [4]]), b"", "input 'x'"),
        (tensor("x", X, data=[[[1, 2, 3, 4]]]), b"", "flat array"),
        (tensor("x", X, datatype="INT8", data=[1, 2, 3, None]), b"", "got `null`"),
        (tensor("x", X, data=[1, 2, 3, True]), b"", "got `bool`"),
        (tensor("x", X, data=[1, 2, 3, "4"]), b"", "got `str`"),
        (tensor("x", X, data=[1, 2, 3, 1e39]), b"", "overflow"),
        (tensor("x", X, datatype="INT32", data=[1, 2, 3, 4.5]), b"", "got `float`"),
        (tensor("x", X, datatype="UINT8", data=[1, 2, 3, 256]), b"", "<= 255"),
        (tensor("x", X, datatype="INT64", data=[1, 2, 3, 2**63]), b"", "input 'x'"),
        (tensor("x", X, datatype="FP8"), b"", "datatype must be one of"),
        (binary_input(16, shape=[2**40, 4]), bytes(16), "needs 17592186044416 bytes"),
        (binary_input(16), bytes(15), "has 15 bytes left"),
        (binary_input(16), bytes(17), "no input claims"),
        (binary_input(16, data=[1, 2, 3, 4]), bytes(16), "either data or"),
        (binary_input(None), b"", "either data or"),
        (binary_input(4, datatype="BOOL"), b"\0\1\2\0", "0 or 1"),
    ],
)
def test_a_tensor_that_belies_its_declaration_is_refused(fields, binary, message):
    with pytest.raises(InputError, match=message):
        read({"inputs": [fields]}, binary)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from(list(DATATYPES)), st.sampled_from(["shape", "data", "parameters"]), JSON)
def test_any_field_gives_the_declared_array_or_an_input_error(datatype, key, value):
    fields = tensor("x", np.int8([[1]]), datatype=datatype) | {key: value}
    try:
        array = read({"inputs": [fields]})["x"]
    except InputError:
        return
    assert (list(array.shape), array.dtype) == (fields["shape"], DATATYPES[datatype])


@pytest.mark.asyncio
async def test_each_bad_request_gets_its_status_and_an_error_object():
    good = {"inputs": [tensor("ids", np.int64([[1, 2]]))]}
    text = json.dumps(good).encode()

    async def chunks():
        for _ in range(100):
            yield b" " * 1000

    def encoded(body, encoding="gzip"):
        return {"content": body, "headers": {"Content-Encoding": encoding}}

    cases = [
        (200, {"json": good}),
        (200, encoded(gzip.compress(text))),
        (200, encoded(zlib.compress(text), "deflate")),
        (400, {"content": b""}),
        (400, {"content": b'{"id": "\xff", "inputs": []}'}),
        (400, {"content": b'{"other": ' + b"[" * 40_000}),
        (400, {"json": {"inputs": []}}),
        (400, {"json": {"inputs": good["inputs"] * 2}}),
        (400, {"json": {"inputs": [tensor("other", np.int64([[1]]))]}}),
        (400, {"json": {"inputs": [tensor("ids", X)]}}),
        (400, {"json": good | {"outputs": [{"name": "other"}]}}),
        (400, {"json": good | {"outputs": [{"name": "y", "parameters": {"classification": 1}}]}}),
        (400, {"json": good | {"parameters": {"sequence_id": 7}}}),
        (400, {"json": good | {"parameters": {"timeout": -1}}}),
        (400, {"json": good, "headers": {LENGTH: "-1"}}),
        (400, {"json": good, "headers": {LENGTH: "9999"}}),
        (400, encoded(text)),
        (400, encoded(gzip.compress(text)[:-4])),
        (413, {"content": text + b" " * 50_000}),
        (413, {"content": chunks()}),
        (413, encoded(gzip.compress(text + b" " * 50_000))),
        (415, encoded(text, "br")),
        (500, {"json": {"inputs": [tensor("ids", np.int64([[99]]))]}}),
    ]
    async with serving(models.embedding(), max_body_bytes=50_000) as (_, client):
        for status, request in cases:
            response = await client.post(INFER, **request)
            assert response.status_code == status, (request, response.text)
            assert ("error" in response.json()) == (status != 200)


@pytest.mark.asyncio
async def test_values_that_are_not_finite_stay_apart_in_json():
    x = np.float32([[np.nan, np.inf, -np.inf, 0.1]])
    text = json.dumps({"inputs": [binary_input(16)]}).encode()
    async with serving(models.identity()) as (_, client):
        headers = {LENGTH: str(len(text))}
        response = await client.post(INFER, content=text + x.tobytes(), headers=headers)
    np.testing.assert_array_equal(np.float32(response.json()["outputs"][0]["data"]), x[0])


@pytest.mark.asyncio
async def test_a_busy_model_gives_504_then_503_and_serves_level_1_first():
    options = {"workers": 1, "batching": False, "max_queue": 3, "overflow": "reject"}
    order = []
    async with serving(models.slow(), **options) as (session, client):

        async def post(priority):
            response = await client.post(INFER, json=turns(2000, priority=priority))
            order.append((priority, response.status_code))

        busy = asyncio.create_task(session.run(np.float32([[1e12]])))
        await asyncio.sleep(0)
        await until(lambda: session.stats().queued == 0)
        assert (await client.post(INFER, json=turns(1, timeout=1000))).status_code == 504
        waiting = asyncio.gather(post(0), post(2), post(1))
        await until(lambda: session.stats().queued == 3)
        await post(5)
        busy.cancel()
        await waiting
    assert order == [(5, 503), (1, 200), (2, 200), (0, 200)]


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "FP64"])
@pytest.mark.parametrize("rows", [1, 10_000])
def test_json_floats_may_be_nan_infinity_or_null(datatype, rows):
    data = [[np.nan, np.inf, -np.inf, None, 0.5]] * rows
    array = read({"inputs": [tensor("x", X, datatype=datatype, shape=[rows, 5], data=data)]})["x"]
    np.testing.assert_array_equal(array, [[np.nan, np.inf, -np.inf, np.nan, 0.5]] * rows)


@pytest.mark.anyio
async def test_under_any_server_a_client_that_leaves_cancels_only_its_request():
    messages = [{"type": "http.request", "body": json.dumps(turns(1e12)).encode()}]
    scope = {"type": "http", "method": "POST", "path": INFER, "headers": []}

    async def receive():
        return messages.pop() if messages else {"type": "http.disconnect"}

    async def send(message):
        statuses.append(message.get("status"))

    async with open_session(models.slow()) as session:
        statuses = []
        await create_app({"m": session})(scope, receive, send)
        assert (statuses[0], session.stats().cancelled) == (499, 1)
        assert (await session.run(np.float32([[2]])))["y"] == 2


def mounted(app):
    outer = FastAPI()
    outer.mount("/{tenant}/ai", app)
    outer.middleware("http")(lambda request, call_next: call_next(request))
    return outer


@pytest.mark.parametrize(
    ("embed", "prefix"),
    [
        (mounted, "/acme/ai"),
        (lambda app: Starlette(routes=[Mount("/ai", routes=app.routes)]), "/ai"),
    ],
    ids=["mounted", "its routes copied"],
)
@pytest.mark.asyncio
async def test_inside_another_app_each_route_keeps_its_statuses(embed, prefix):
    async with (
        open_session(models.identity()) as session,
        client_for(embed(create_app({"m": session}))) as client,
    ):
        response = await client.post(prefix + INFER, json={"inputs": [tensor("x", X)]})
        assert response.json()["outputs"] == [tensor("y", X)]
        assert (await client.post(prefix + INFER, content=b"{")).status_code == 400
        assert (await client.get(f"{prefix}/v2/models/other")).status_code == 404
        metrics = (await client.get(f"{prefix}/metrics")).text
    assert 'model="m",protocol="http",status="400"} 1.0' in metrics


@pytest.mark.asyncio
async def test_middleware_and_handlers_that_are_added_to_the_app_see_inferences():
    async with open_session(models.identity()) as session:
        guarded, handled = create_app({"m": session}), create_app({"m": session})
        guarded.add_middleware(TrustedHostMiddleware, allowed_hosts=["other"])
        handled.add_exception_handler(InputError, lambda request, error: Response("mine"))
        for app, text in (guarded, "Invalid host header"), (handled, "mine"):
            async with client_for(app) as client:
                assert (await client.post(INFER, content=b"{")).text == text
