"""Calls a server with KServe's client, in an environment of that client's own.

The arguments are its URL and its gRPC address. It has the models of tests/serve/test_clients.py.
"""

import asyncio
import sys

import httpx
import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.errors import InvalidInput

URL, GRPC = sys.argv[1:]


async def infer(client, model, name, datatype, array, binary, **parameters):
    tensor = InferInput(name, list(array.shape), datatype)
    tensor.set_data_from_numpy(array, binary_data=binary)
    request = InferRequest(model, [tensor], parameters=parameters)
    return (await client.infer(URL, request, model)).outputs[0].as_numpy()


async def error_of(call):
    try:
        await call
    except (httpx.HTTPStatusError, InvalidInput) as error:
        return str(error)
    raise AssertionError("there was no error")


async def main():
    client = InferenceRESTClient(RESTConfig(protocol="v2", retries=0))
    assert await client.is_server_live(URL) and await client.is_server_ready(URL)
    assert await client.is_model_ready(URL, "same")

    x, words = np.float32([[0.1, -2, 3e38, 0]]), np.array([["Köln", ""]], object)
    for binary in False, True:
        y = await infer(client, "same", "x", "FP32", x, binary, binary_data_output=binary)
        np.testing.assert_array_equal(y, x, strict=True)
        y = await infer(client, "shout", "x", "BYTES", words, binary, binary_data_output=binary)
        assert [w if isinstance(w, str) else w.decode() for w in y.flat] == ["Köln!", "!"], y
    assert "needs shape" in await error_of(infer(client, "same", "x", "FP32", x[:, :3], False))

    steps = {"sequence_start": True}, {}, {"sequence_end": True}
    for total, flags in enumerate(steps, 1):
        one = np.float32([[1]])
        assert await infer(client, "sum", "b", "FP32", one, False, sequence_id=7, **flags) == total

    # What docs/protocol.md says of this client and values that are not finite.
    x = np.float32([[np.nan, np.inf, -np.inf, 1]])
    y = await infer(client, "same", "x", "FP32", x, True, binary_data_output=True)
    np.testing.assert_array_equal(y, x)
    y = await infer(client, "same", "x", "FP32", x, False, binary_data_output=True)
    np.testing.assert_array_equal(y, [[np.nan, np.nan, np.nan, 1]])
    assert "Unrecognized" in await error_of(infer(client, "same", "x", "FP32", x, True))
    await client.close()


async def over_grpc():
    async with InferenceGRPCClient(GRPC) as client:
        assert await client.is_server_live() and await client.is_server_ready()
        assert await client.is_model_ready("same")
        x, words = np.float32([[0.1, np.nan, -np.inf, 0]]), np.array([[b"a", b""]], object)
        for binary in False, True:
            for model, datatype, given, expected in (
                ("same", "FP32", x, x),
                ("shout", "BYTES", words, words + b"!"),
            ):
                tensor = InferInput("x", list(given.shape), datatype)
                tensor.set_data_from_numpy(given, binary_data=binary)
                response = await client.infer(InferRequest(model, [tensor]))
                np.testing.assert_array_equal(response.outputs[0].as_numpy(), expected)


asyncio.run(main())
asyncio.run(over_grpc())
