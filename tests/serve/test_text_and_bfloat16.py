"""The datatypes BYTES and BF16, as Triton's client writes and reads them."""

import json

import httpx
import ml_dtypes
import numpy as np
import pytest
from support import ml_models, onnx_models
from tritonclient.utils import deserialize_bytes_tensor, serialize_byte_tensor

from asyncnnfw import open_session
from asyncnnfw.serve import create_app

pytestmark = pytest.mark.asyncio
LENGTH = "Inference-Header-Content-Length"


async def post(model, inputs, binary=None):
    """The model's metadata, the response's JSON part, and its binary part."""
    message = {"inputs": inputs, "parameters": {"binary_data_output": binary is not None}}
    if binary is not None:
        inputs[0]["parameters"] = {"binary_data_size": len(binary)}
    text = json.dumps(message).encode()
    async with open_session(model) as session:
        transport = httpx.ASGITransport(create_app({"m": session}))
        async with httpx.AsyncClient(
            transport=transport, base_url="http://app/v2/models"
        ) as client:
            metadata = (await client.get("/m")).json()
            response = await client.post(
                "/m/infer", content=text + (binary or b""), headers={LENGTH: str(len(text))}
            )
    split = int(response.headers.get(LENGTH, len(response.content)))
    return metadata, json.loads(response.content[:split]), response.content[split:]


def entry(datatype, shape, name="x", **more):
    return {"name": name, "datatype": datatype, "shape": shape, **more}


async def test_text_and_maps_as_json():
    inputs = [
        entry("BYTES", [2, 1], "city", data=[["Köln"], ["Oslo"]]),
        entry("FP32", [2, 1], "age", data=[1, 2]),
    ]
    metadata, message, _ = await post(ml_models.classifier(), inputs)
    assert metadata["outputs"] == [entry("BYTES", [-1], "label"), entry("BYTES", [-1], "scores")]
    labels, scores = (output["data"] for output in message["outputs"])
    assert labels == [max(row, key=row.get) for row in map(json.loads, scores)]
    assert len(labels) == 2


async def test_any_bytes_as_binary_data():
    items = np.array([[b"", b"\xff\0 caf\xc3\xa9"]], object)
    _, _, data = await post(
        ml_models.shout(), [entry("BYTES", [1, 2])], serialize_byte_tensor(items).item()
    )
    assert deserialize_bytes_tensor(data).tolist() == [item + b"!" for item in items.flat]


@pytest.mark.parametrize(
    "data", [b"\1\0\0\0a", b"\0" * 12, b"\0" * 9, b"\0" * 4 + b"\xff" * 4, b""]
)
async def test_lengths_must_fit_the_data_and_the_shape(data):
    _, message, _ = await post(ml_models.shout(), [entry("BYTES", [1, 2])], data)
    assert "needs 2 elements of BYTES data" in message["error"]


async def test_a_number_is_not_text():
    _, message, _ = await post(ml_models.shout(), [entry("BYTES", [1, 2], data=["a", 1])])
    assert "Expected `str`" in message["error"]


async def test_bfloat16_of_any_rank():
    model, values = onnx_models.identity(ml_dtypes.bfloat16, None), [1.5, -256.0]
    metadata, message, _ = await post(model, [entry("BF16", [1, 2], data=values)])
    assert metadata["inputs"] == [entry("BF16", [-1])]
    assert message["outputs"] == [entry("BF16", [1, 2], "y", data=values)]
    raw = np.array(values, ml_dtypes.bfloat16).tobytes()
    assert (await post(model, [entry("BF16", [2])], raw))[2] == raw
