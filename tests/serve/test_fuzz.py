"""Seeded random requests. $FUZZ_SEEDS sets how many seeds there are, for a longer run."""

import gzip
import json
import os
from contextlib import ExitStack, suppress
from random import Random

import numpy as np
import pytest
from support import http_fuzz as fuzz
from support import onnx_models
from support.raw_http import Wire, ask, get, post
from support.serving import server, tensor

from asyncnnfw import InputError, Outputs
from asyncnnfw._tensors.dtypes import DATATYPES
from asyncnnfw.serve._codec import json_data, outline, small
from asyncnnfw.serve._codec.pacing import run_steps
from asyncnnfw.serve._codec.replies import write_reply
from asyncnnfw.serve._codec.requests import RequestOptions, read_request

pytestmark = pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_SEEDS", 1))))

MODELS = {"FP32": np.float32, "INT64": np.int64, "BOOL": bool, "BYTES": str}
PATHS = ["/v2/", "/metrics", "/v2/models/FP32/", "/v2/models/stats", "/v2/models/BYTES/config"]


@pytest.fixture(params=["whole", "in pieces"])
def pieces(request, monkeypatch):
    """Small bodies then take the way that large ones do."""
    if request.param == "in pieces":
        monkeypatch.setattr(json_data, "_PIECE_BYTES", 64)
        monkeypatch.setattr(json_data, "_PIECE_ELEMENTS", 4)
        monkeypatch.setattr(outline, "_WINDOW", 150)


def read(text, binary):
    """The inputs, or None. The quick reader must agree with the full one, or else decline."""
    quick = small.read(text + binary, b"%d" % len(text))
    try:
        inputs, options = run_steps(read_request(text + binary, len(text), int))
    except InputError:
        assert quick is None or len(text) > json_data._PIECE_BYTES, text
        return None
    if quick:
        assert quick[1] == options
        assert_same(quick[0], inputs)
    return inputs


def assert_same(arrays, expected):
    assert list(arrays) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(arrays[name], array, strict=True)


def test_a_sound_request_gives_its_arrays(seed, pieces):
    random = Random(seed)
    for _ in range(500):
        message, binary, arrays = fuzz.sound_request(random, "abc"[: random.randint(1, 3)])
        assert_same(read(fuzz.as_json(random, message), binary), arrays)


def test_a_damaged_request_is_refused_or_means_what_its_json_says(seed, pieces):
    random, accepted = Random(seed), 0
    for _ in range(5000):
        message, binary, _ = fuzz.sound_request(random, "ab"[: random.randint(1, 2)])
        inputs = read(text := fuzz.unsound_json(random, message), binary)
        if inputs is None:
            continue
        try:
            declared = json.loads(text)["inputs"]
        except (ValueError, RecursionError):  # The damage is in a field that we do not read.
            continue
        for fields in declared:
            if "data" in fields and fields["datatype"] in DATATYPES:
                expected = np.array(fields["data"], DATATYPES[fields["datatype"]])
                got = inputs[fields["name"]]
                np.testing.assert_array_equal(got, expected.reshape(fields["shape"]), str(text))
                accepted += 1
    assert accepted > 100


def test_a_reply_holds_each_value_exactly_whichever_way_it_is_written(seed, pieces):
    random = Random(seed)
    for _ in range(500):
        arrays = fuzz.sound_request(random, "ab")[2]
        wanted = {name: random.random() < 0.5 for name in "ba"}
        options = RequestOptions(random.choice([None, "é"]), outputs=random.choice([None, wanted]))
        outputs = Outputs(arrays)
        assert_holds(run_steps(write_reply("m", options, outputs, 2**20, int)), options, arrays)
        if quick := small.write("m", options, outputs, 2**20):
            assert_holds(quick, options, arrays)


def assert_holds(reply, options, arrays):
    pieces, size, json_size = reply
    body, expected, binary = b"".join(pieces), [], b""
    for name, as_binary in (options.outputs or dict.fromkeys(arrays, False)).items():
        expected.append(tensor(name, arrays[name]))
        if as_binary:
            del expected[-1]["data"]
            expected[-1]["parameters"] = {"binary_data_size": arrays[name].nbytes}
            binary += arrays[name].tobytes()
    message = {"model_name": "m", "model_version": "1", "outputs": expected}
    message |= {"id": options.id} if options.id else {}
    assert json.dumps(json.loads(body[:json_size])) == json.dumps(message)
    assert (len(body), body[json_size or size :]) == (size, binary)


def test_the_quick_writer_gives_floats_of_every_size_exactly(seed):
    bits = np.random.default_rng(seed).integers(0, 2**32, 10_000, np.uint32)
    powers = np.float32([*10.0 ** np.arange(-45, 39), *2.0 ** np.arange(-149, 128)])
    near = [(powers.view(np.int32) + step).view(np.float32) for step in (-1, 0, 1)]
    values = np.concatenate([bits.view(np.float32), *near, -powers, np.float32([-0.0, 1200])])
    arrays = {"y": values[np.isfinite(values)]}
    assert_holds(
        small.write("m", RequestOptions(), Outputs(arrays), 2**20), RequestOptions(), arrays
    )


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    for name, dtype in MODELS.items():
        (folder / f"{name}.onnx").write_bytes(onnx_models.identity(dtype, None))
    with server(*folder.iterdir(), "--read-timeout=0.1") as running:
        yield running


def random_request(random):
    model = random.choice(list(MODELS))
    message, binary, _ = fuzz.sound_request(random, "x", model.replace("BYTES", "UINT8"))
    if model == "BYTES":
        fields = message["inputs"][0]
        fields["datatype"] = "BYTES"
        if "data" in fields:
            fields["data"] = np.array(fields["data"], str).tolist()
        else:
            binary = b"".join(b"\1\0\0\0%c" % byte for byte in binary)
            fields["parameters"]["binary_data_size"] = len(binary)
    text, headers = fuzz.as_json(random, message), {}
    for name in random.sample(list(fuzz.HEADERS), random.choice([0, 0, 0, 1, 2])):
        headers[name] = random.choice(fuzz.HEADERS[name])
    match random.randrange(7):
        case 0:
            request = get(random.choice(PATHS), *(": ".join(each) for each in headers.items()))
        case 1:
            body = fuzz.damaged(random, gzip.compress(text, mtime=0), fuzz.JSON_SCRAPS)
            request = post(model, body, headers={"Content-Encoding": "gzip"})
        case 2:
            request = post(model, text, fuzz.damaged(random, binary, fuzz.HTTP_SCRAPS), headers)
        case 3:
            request = post(model, fuzz.unsound_json(random, message), headers=headers)
            request = request.replace(b"models/%b/infer" % model.encode(), b"repository/index")
        case 4:
            request = post(model, text, binary, headers)
        case _:
            request = post(model, fuzz.unsound_json(random, message), binary or None, headers)
    if random.random() < 0.3:
        cut = request.index(b"\r\n\r\n") + 4
        request = fuzz.damaged(random, request[:cut], fuzz.HTTP_SCRAPS) + request[cut:]
    return request


def test_no_request_is_a_server_error_or_goes_unanswered(seed, running):
    (process, client), random, statuses = running, Random(seed), set()
    for _ in range(10):
        requests = [random_request(random) for _ in range(300)]
        with ExitStack() as stack:
            wires = [stack.enter_context(Wire(client.base_url.port, each)) for each in requests]
            for wire, request in zip(wires, requests, strict=True):
                with suppress(ConnectionResetError):
                    if answer := wire.answer():
                        assert answer.status < 500, (request, answer)
                        statuses.add(answer.status)
    assert statuses >= {200, 400, 404, 408, 415}
    assert process.poll() is None
    assert b'status="5' not in ask(client.base_url.port, get("/metrics")).body
