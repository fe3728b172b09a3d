"""`asyncnnfw serve --grpc-port`, with Triton's clients and with messages that are wrong."""

import asyncio
import hashlib
import queue
import random
import re
import socket
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
import tritonclient.http as triton_http
from google.protobuf.message import DecodeError
from support import grpc_fuzz, onnx_models
from support.serving import DIGITS, held_out, metric, self_signed, server, wait_until
from tritonclient.grpc import model_config_pb2, service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from asyncnnfw import InputError
from asyncnnfw._models.encoding import field
from asyncnnfw.serve._codec.pacing import run_steps
from asyncnnfw.serve._grpc.messages import MESSAGES
from asyncnnfw.serve._grpc.sizes import measure

CONFIG = """
[models.sum]
path = "sum.onnx"
state = { y = "a" }

[models.slow]
path = "slow.onnx"
workers = 1
batching = false

[functions.any]
call = "service:echo"
inputs = [{ name = "x", datatype = "BYTES", shape = [-1, -1] }]
outputs = [{ name = "x", datatype = "BYTES", shape = [-1, -1] }]

[functions.echo]
call = "service:echo"
inputs = TENSORS
outputs = TENSORS
"""
DTYPES = ["bool", "int8", "int32", "int64", "uint16", "uint64", "float16", "float32", "float64"]
ARRAYS = {name: np.array([0, 1, 100], name) for name in DTYPES}
ARRAYS["text"] = np.array([b"", "é".encode(), b"\xff\xd8\0"], object)
ENDLESS = {"x": np.float32([[1e12]])}
SERVICE = "/inference.GRPCInferenceService"
Code = grpc.StatusCode


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpc")
    (folder / "sum.onnx").write_bytes(onnx_models.add(("n", 1)))
    (folder / "slow.onnx").write_bytes(onnx_models.slow())
    (folder / "service.py").write_text("async def echo(inputs, models): return inputs")
    tensors = ", ".join(
        f'{{ name = "{name}", datatype = "{np_to_triton_dtype(x.dtype)}", shape = [-1] }}'
        for name, x in ARRAYS.items()
    )
    (folder / "server.toml").write_text(CONFIG.replace("TENSORS", f"[{tensors}]"))
    return folder


@pytest.fixture(scope="module")
def running(folder):
    with server(DIGITS, "--config", folder / "server.toml", "--grpc-port=0") as (process, http):
        yield process, http
        process.terminate()
        assert (process.wait(), process.stderr.read()) == (0, "")


@pytest.fixture
def http(running):
    return running[1]


@pytest.fixture
def client(running):
    with triton.InferenceServerClient(running[0].grpc) as client:
        yield client


@contextmanager
def channel_to(process, **more):
    options = {"enable_http_proxy": 0, "max_receive_message_length": -1, **more}
    with grpc.insecure_channel(
        process.grpc, [(f"grpc.{k}", v) for k, v in options.items()]
    ) as made:
        yield made


@pytest.fixture
def send(running):
    with channel_to(running[0]) as channel:
        yield channel.unary_unary(f"{SERVICE}/ModelInfer")


def tensors(arrays):
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in arrays.items()
    ]


def digit_request(**fields):
    pixels = {"name": "pixels", "datatype": "FP32", "shape": [1, 64]} | fields.pop("pixels", {})
    whole = {"model_name": "digits", "inputs": [pixels], "raw_input_contents": [bytes(256)]}
    return service_pb2.ModelInferRequest(**whole | fields).SerializeToString()


def refusal(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    return caught.value.code(), caught.value.details()


def peak_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def count(http, model, code):
    name = f'asyncnnfw_responses_total{{model="{model}",protocol="grpc",status="{code}"}}'
    return metric(http, name) if name in http.get("/metrics").text else 0


def test_each_of_our_fields_is_as_in_tritons_own_definitions():
    def compare(ours, theirs):
        for mine in ours.fields:
            if mine.name not in theirs.fields_by_name:
                assert mine.name in ("parameters", "contents", "properties")
                assert "Metadata" in theirs.name and mine.number not in theirs.fields_by_number
                continue
            other = theirs.fields_by_name[mine.name]
            assert (mine.number, mine.type) == (other.number, other.type), mine.full_name
            assert mine.has_presence == other.has_presence, mine.full_name
            if mine.message_type:
                compare(mine.message_type, other.message_type)
            if mine.enum_type:
                values = [[(v.name, v.number) for v in f.enum_type.values] for f in (mine, other)]
                assert dict(values[0]) == dict(values[1])

    roots = [name for name in vars(MESSAGES) if name.endswith(("Request", "Response"))]
    assert len(roots) == 19
    for name in roots:
        compare(getattr(MESSAGES, name).DESCRIPTOR, getattr(service_pb2, name).DESCRIPTOR)


def test_health_metadata_and_tritons_extensions(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("digits", "1")
    assert not client.is_model_ready("other") and not client.is_model_ready("digits", "2")
    assert "statistics" in client.get_server_metadata().extensions
    assert client.get_model_metadata("sum", as_json=True)["outputs"] == [
        {"name": "y", "datatype": "FP32", "shape": ["-1", "1"]}
    ]
    config = client.get_model_config("digits").config
    assert (
        config.parameters["sha256"].string_value == hashlib.sha256(DIGITS.read_bytes()).hexdigest()
    )
    assert config.max_batch_size > 1 and config.HasField("dynamic_batching")
    assert (config.input[0].data_type, config.input[0].dims) == (model_config_pb2.TYPE_FP32, [64])
    assert client.get_model_config("sum").config.HasField("sequence_batching")
    index = {model.name: model.state for model in client.get_model_repository_index().models}
    assert index == dict.fromkeys(["digits", "sum", "slow", "any", "echo"], "READY")

    before = client.get_inference_statistics("digits").model_stats[0]
    client.infer("digits", tensors({"pixels": np.zeros((3, 64), "f4")}))
    after, *others = client.get_inference_statistics().model_stats
    assert (after.inference_count - before.inference_count, len(others)) == (3, 4)
    for call, status in (client.get_model_config, "NOT_FOUND"), (client.load_model, "UNIMPLEM"):
        with pytest.raises(InferenceServerException, match=status):
            call("other")


def test_metadata_has_the_hash_whichever_type_a_client_gives_that_field(running):
    with channel_to(running[0]) as channel:
        ask = channel.unary_unary(f"{SERVICE}/ModelMetadata")
        reply = ask(service_pb2.ModelMetadataRequest(name="digits").SerializeToString())
    key = f"sha256:{hashlib.sha256(DIGITS.read_bytes()).hexdigest()}"
    assert MESSAGES.ModelMetadataResponse.FromString(reply).properties == {key: ""}
    # MLServer's field 6 is a map of InferParameter, as field 4 of this message is.
    entry = reply[reply.index(key.encode()) - 2 :]
    assert reply.endswith(b"".join(field(6, [entry])))
    as_mlserver_reads_it = service_pb2.ModelInferResponse.FromString(b"".join(field(4, [entry])))
    assert [*as_mlserver_reads_it.parameters] == [key]


def test_results_are_right_for_each_datatype(client):
    images, labels = held_out()
    options = {"request_id": "a", "priority": 1, "timeout": 60_000_000, "model_version": "1"}
    options |= {"client_timeout": 60, "compression_algorithm": "gzip"}
    result = client.infer("digits", tensors({"pixels": images[:, 0]}), **options)
    assert (result.as_numpy("probabilities").argmax(1) == labels).mean() == 0.975
    assert (result.get_response().id, result.get_response().model_name) == ("a", "digits")

    for arrays in ARRAYS, {name: x[:0] for name, x in ARRAYS.items()}:
        result = client.infer("echo", tensors(arrays))
        for name, array in arrays.items():
            assert result.as_numpy(name).tolist() == array.tolist()
    wanted = [triton.InferRequestedOutput(name) for name in ("text", "int8")]
    response = client.infer("echo", tensors(ARRAYS), outputs=wanted).get_response()
    assert [output.name for output in response.outputs] == ["text", "int8"]


@pytest.mark.parametrize("rows", [1, 30_000], ids=["small", "measured"])
def test_typed_contents_mean_the_same_as_raw_ones(send, rows):
    pixels = np.random.default_rng(0).random((rows, 64), np.float32)
    shape = {"shape": pixels.shape}
    typed = shape | {"contents": {"fp32_contents": pixels.ravel().tolist()}}
    raw = send(digit_request(pixels=shape, raw_input_contents=[pixels.tobytes()]))
    assert send(digit_request(pixels=typed, raw_input_contents=[])) == raw


def test_integers_and_text_come_as_contents(send):
    def request(**changes):
        keys = "bool", "int", "int", "int64", "uint", "uint64", "fp32", "fp32", "fp64", "bytes"
        inputs = [
            {"name": name, "datatype": np_to_triton_dtype(x.dtype), "shape": x.shape}
            | {"contents": {f"{key}_contents": changes.get(name, x.tolist())}}
            for key, (name, x) in zip(keys, ARRAYS.items(), strict=True)
        ]
        inputs[DTYPES.index("float16")]["datatype"] = "FP32"
        return service_pb2.ModelInferRequest(model_name="echo", inputs=inputs).SerializeToString()

    result = triton.InferResult(service_pb2.ModelInferResponse.FromString(send(request())))
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(result.as_numpy(name), array, strict=True)
    assert "from -128 to 127" in refusal(send, request(int8=[0, 0, 128]))[1]


ONE = {"contents": {"fp32_contents": [1]}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"raw_input_contents": [bytes(255)]}, "needs 256 bytes"),
        ({"raw_input_contents": [bytes(256)] * 2}, "one item for each"),
        ({"raw_input_contents": [], "pixels": ONE}, "needs 64 values in fp32_contents"),
        ({"raw_input_contents": [], "pixels": {"datatype": "FP16"}}, "as raw_input_contents"),
        ({"pixels": ONE}, "both contents and raw"),
        ({"pixels": {"shape": [-1, -64]}}, "negative"),
        ({"pixels": {"shape": [2**20, 0]}, "raw_input_contents": [b""]}, "an empty tensor"),
        ({"pixels": {"shape": [2, 32]}}, "'pixels' needs shape"),
        ({"pixels": {"datatype": "FP8"}}, "datatype must be"),
        ({"pixels": {"name": "é" * 100_000}}, "1024 characters"),
        ({"pixels": {"name": "é" * 1000}}, "the model has no input"),
        ({"inputs": [{}] * 2000}, "1024 inputs"),
        ({"outputs": [{"name": "z"}]}, "no output 'z'"),
        ({"outputs": [{"parameters": {"classification": {"int64_param": 1}}}]}, "not supported"),
        ({"parameters": {"priority": {"string_param": "high"}}}, "priority must be"),
        ({"parameters": {"sequence_id": {"int64_param": 1}}}, "carries no state"),
    ],
)
def test_a_bad_request_is_an_invalid_argument(send, fields, message):
    code, details = refusal(send, digit_request(**fields))
    assert code == Code.INVALID_ARGUMENT and message in details


def test_requests_that_would_take_much_memory_are_refused_unparsed(running, send):
    def nested(*numbers, data):
        for number in reversed(numbers):
            data = b"".join(field(number, [data]))
        return data

    many = 10 * 2**20
    process = psutil.Process(running[0].pid)
    before = process.memory_info().rss
    for request, message in (
        (nested(5, data=b"") * many, "a request may have"),
        (nested(5, 3, data=bytes(2 * many)), "apart from its tensors' data"),
        (nested(5, 5, 3, data=bytes(2 * many)), "integers as contents"),
        (nested(7, data=bytes(64 * 2**20)), "larger than max"),
    ):
        code, details = refusal(send, request)
        assert code == Code.RESOURCE_EXHAUSTED and message in details
    assert process.memory_info().rss < before + 256 * 2**20


def test_a_compressed_message_is_not_inflated_past_the_limit():
    with server(DIGITS, "--grpc-port=0", "--max-body-bytes=1000000") as (process, _):
        before = peak_memory(process)
        with channel_to(process) as channel:
            send = channel.unary_unary(f"{SERVICE}/ModelInfer")
            code, _ = refusal(send, bytes(100 * 2**20), compression=grpc.Compression.Gzip)
        assert code == Code.RESOURCE_EXHAUSTED and peak_memory(process) < before + 50 * 2**20


def test_a_message_over_the_limit_ends_its_stream(running):
    with channel_to(running[0]) as channel:
        call = channel.stream_stream(f"{SERVICE}/ModelStreamInfer")
        assert refusal(list, call(iter([bytes(65 * 2**20)])))[0] == Code.RESOURCE_EXHAUSTED


def test_replies_that_are_not_read_count_towards_the_total(folder):
    flags = "--grpc-port=0", "--max-body-bytes=1000000", "--max-held-bytes=2500000"
    arrays = ARRAYS | {"int8": np.zeros(900_000, np.int8)}
    request = service_pb2.ModelInferRequest(model_name="echo")
    for tensor in tensors(arrays):
        request.inputs.append(tensor._get_tensor())
        request.raw_input_contents.append(tensor._get_content())
    with (
        server(DIGITS, "--config", folder / "server.toml", *flags) as (process, http),
        channel_to(process, **{"http2.bdp_probe": 0}) as channel,
    ):
        send = channel.unary_unary(f"{SERVICE}/ModelInfer")
        start = channel.unary_stream(f"{SERVICE}/ModelInfer")  # It reads only when iterated.
        unread = []
        for number in 1, 2:
            unread.append(start(data := request.SerializeToString()))
            wait_until(lambda number=number: count(http, "echo", "OK") == number)
        assert refusal(send, data)[0] == Code.UNAVAILABLE and send(digit_request())
        unread[0].cancel()
        assert len(next(unread[1])) > 900_000
        wait_until(lambda: send.future(data).code() == Code.OK)


def test_no_random_request_is_an_internal_error(running):
    source = random.Random(0)
    requests = [grpc_fuzz.mutated(source, grpc_fuzz.request(source)) for _ in range(1500)]
    with channel_to(running[0]) as channel:
        infer = channel.unary_unary(f"{SERVICE}/ModelInfer")
        codes = Counter(infer.future(data, timeout=60).code() for data in requests)
        assert min(codes[Code.OK], codes[Code.INVALID_ARGUMENT], codes[Code.NOT_FOUND]) > 20

        stream = channel.stream_stream(f"{SERVICE}/ModelStreamInfer")
        responses = map(service_pb2.ModelStreamInferResponse.FromString, stream(iter(requests)))
        assert len(errors := [response.error_message for response in responses]) == len(requests)
        assert not [error for error in errors if "its log has the cause" in error]

        for name in vars(MESSAGES):
            if name.endswith("Request") and name != "ModelInferRequest":
                ask = channel.unary_unary(f"{SERVICE}/{name.removesuffix('Request')}")
                named = service_pb2.ModelReadyRequest(name="sum", version="1").SerializeToString()
                codes.update(ask.future(grpc_fuzz.mutated(source, named)).code() for _ in range(30))
    assert not codes.keys() & {Code.INTERNAL, Code.UNKNOWN, Code.UNAVAILABLE}


def test_measuring_a_request_does_not_change_what_it_means():
    source, parse, measured = random.Random(1), MESSAGES.ModelInferRequest.FromString, 0
    for _ in range(3000):
        data = grpc_fuzz.mutated(source, grpc_fuzz.request(source))
        with suppress(DecodeError, InputError):
            expected = parse(data)
            rest, raw, _ = run_steps(measure(data))
            (got := parse(rest)).raw_input_contents.extend(map(bytes, raw))
            assert got.SerializeToString(deterministic=True) == expected.SerializeToString(
                deterministic=True
            )
            measured += 1
    assert measured > 1500


def test_deadlines_and_cancellation_free_the_worker(client, http):
    for options in {"client_timeout": 0.3}, {"timeout": 1000}:
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            client.infer("slow", tensors(ENDLESS), **options)
    calls = [client.async_infer("slow", tensors(ENDLESS), lambda **_: None) for _ in range(2)]
    wait_until(lambda: metric(http, 'asyncnnfw_queued_requests{model="slow"}') >= 1)
    for call in calls:
        call.cancel()
    assert client.infer("slow", tensors({"x": np.float32([[7]])})).as_numpy("y") == 7
    wait_until(lambda: count(http, "slow", "CANCELLED") >= 1)
    assert count(http, "slow", "DEADLINE_EXCEEDED") >= 1 == count(http, "slow", "OK")


def test_a_stream_carries_sequences_in_order_and_outlives_an_error(client):
    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put(error or result.as_numpy("y").item()))
    for step in range(1, 301):
        for sequence, value in (7, step), ("seven", -1):
            flags = {"sequence_start": step == 1, "sequence_end": step == 300}
            inputs = tensors({"b": np.float32([[value]])})
            client.async_stream_infer("sum", inputs, sequence_id=sequence, **flags)
        if step == 100:
            client.async_stream_infer("other", inputs)
    client.stop_stream()
    got = list(answers.queue)
    assert "no model is named 'other'" in str(got.pop(200))
    assert got == [total for n in range(1, 301) for total in (n * (n + 1) / 2, -n)]
    with pytest.raises(InferenceServerException, match="sequence 7 is not open"):
        client.infer("sum", inputs, sequence_id=7)


@pytest.mark.parametrize("first", ["http", "grpc"])
@pytest.mark.parametrize("second", ["http", "grpc"])
def test_a_sequence_is_not_started_over_one_that_a_live_connection_has(running, first, second):
    process, http = running

    def connect(protocol, stack):
        if protocol == "http":
            url = f"{http.base_url.host}:{http.base_url.port}"
            client, module = triton_http.InferenceServerClient(url), triton_http
        else:
            apart = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
            client, module = triton.InferenceServerClient(process.grpc, channel_args=apart), triton
        stack.enter_context(client)

        def add(value, **flags):
            x = module.InferInput("b", [1, 1], "FP32").set_data_from_numpy(np.float32([[value]]))
            try:
                result = client.infer("sum", [x], sequence_id=first + second, **flags)
            except InferenceServerException as error:
                return "another connection has sequence" in str(error) and "refused"
            return result.as_numpy("y").item()

        return add

    with ExitStack() as outer:
        theirs, pooled = connect(second, outer), connect(second, outer)
        with ExitStack() as inner:
            mine = connect(first, inner)
            assert [mine(5, sequence_start=True), mine(1, sequence_start=True)] == [5, 1]
            assert theirs(100, sequence_start=True) == "refused"
            assert theirs(100) == theirs(100, sequence_end=True) == "refused"
            assert [pooled(2), mine(4)] == [3, 7]
        wait_until(lambda: theirs(100, sequence_start=True) == 100)
        assert theirs(1, sequence_end=True) == 101


def test_cancelling_a_stream_cancels_its_requests(client, http):
    queued = 'asyncnnfw_queued_requests{model="slow"}'
    client.start_stream(lambda result, error: None)
    for _ in range(300):
        client.async_stream_infer("slow", tensors(ENDLESS))
    wait_until(lambda: metric(http, queued) == 255)  # One more runs, and the rest are unread.
    client.stop_stream(cancel_requests=True)
    wait_until(lambda: metric(http, queued) == 0)
    assert client.infer("slow", tensors({"x": np.float32([[3]])})).as_numpy("y") == 3


@pytest.mark.asyncio
async def test_the_asyncio_client_infers_and_streams(running):
    images, labels = held_out()

    async def requests():
        for number, image in enumerate(images):
            inputs = tensors({"pixels": image})
            yield {"model_name": "digits", "inputs": inputs, "request_id": str(number)}

    async with triton_aio.InferenceServerClient(running[0].grpc) as client:
        assert await client.is_server_ready()
        calls = [client.infer("digits", tensors({"pixels": image})) for image in images]
        apart = [
            result.as_numpy("probabilities").argmax() for result in await asyncio.gather(*calls)
        ]
        streamed = [result async for result, _ in client.stream_infer(requests())]
    assert (np.array(apart) == labels).mean() == 0.975
    assert [result.as_numpy("probabilities").argmax() for result in streamed] == apart
    assert [result.get_response().id for result in streamed] == [*map(str, range(len(images)))]


def test_sigterm_finishes_calls_and_does_not_wait_for_an_idle_stream(folder):
    options = "--workers=1", "--no-batching", "--grpc-port=0", "--drain-seconds=600"
    with (
        server(folder / "slow.onnx", *options) as (process, http),
        triton.InferenceServerClient(process.grpc) as client,
    ):
        answers = queue.Queue()

        def answer(result, error):
            answers.put(error.status() if error else result.as_numpy("y").item())

        client.start_stream(answer)
        client.async_stream_infer("slow", tensors({"x": np.float32([[1]])}))
        assert answers.get() == 1
        endless = client.async_infer("slow", tensors(ENDLESS), lambda **_: None, priority=1)
        client.async_infer("slow", tensors(ENDLESS), lambda **_: None, timeout=500_000)
        wait_until(lambda: count(http, "slow", "DEADLINE_EXCEEDED"))
        client.async_infer("slow", tensors({"x": np.float32([[7]])}), answer)
        wait_until(lambda: metric(http, "asyncnnfw_queued_requests") == 1)
        process.terminate()
        assert answers.get() == str(Code.UNAVAILABLE)
        endless.cancel()
        assert (answers.get(), process.wait(), process.stderr.read()) == (7, 0, "")


def test_tls_and_the_token_guard_all_but_health_checks(tmp_path, monkeypatch):
    certificate, key = self_signed(tmp_path)
    monkeypatch.setenv("ASYNCNNFW_TOKEN", "secret\n")
    flags = "--grpc-port=0", f"--ssl-certfile={certificate}", f"--ssl-keyfile={key}"
    inputs = tensors({"pixels": held_out()[0][0]})
    with (
        server(DIGITS, *flags) as (process, _),
        triton.InferenceServerClient(process.grpc) as plain,
        triton.InferenceServerClient(process.grpc, ssl=True, root_certificates=certificate) as tls,
    ):
        with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
            plain.is_server_live()
        assert tls.is_server_live() and tls.is_server_ready() and tls.is_model_ready("digits")
        result = tls.infer("digits", inputs, headers={"authorization": "Bearer secret"})
        assert result.as_numpy("probabilities").argmax() == held_out()[1][0]
        for headers in None, {"authorization": "Bearer secre"}:
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                tls.infer("digits", inputs, headers=headers)
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                tls.get_model_repository_index(headers=headers)
        errors = queue.Queue()
        tls.start_stream(lambda result, error: errors.put(error))
        assert "UNAUTHENTICATED" in errors.get().status()


def test_the_limits_on_replies_headers_uploads_and_connections():
    limits = {"body": 2**20, "held": 2**21, "reply": 4000, "header": 4096}
    flags = [f"--max-{name}-bytes={size}" for name, size in limits.items()]
    flags += ["--grpc-port=0", "--read-timeout=4", "--max-connections=8"]
    with server(DIGITS, *flags) as (process, http), channel_to(process) as channel:
        send = channel.unary_unary(f"{SERVICE}/ModelInfer")
        large = digit_request(pixels={"shape": [101, 64]}, raw_input_contents=[bytes(101 * 256)])
        assert "reply would be over" in refusal(send, large)[1]
        metadata = [("padding", "x" * 5000)]
        assert refusal(send, digit_request(), metadata=metadata)[0] == Code.RESOURCE_EXHAUSTED

        with ExitStack() as stack:
            stack.callback((never := threading.Event()).set)
            upload = channel.stream_unary(f"{SERVICE}/ModelInfer")
            stalled = [upload.future(iter(never.wait, True)) for _ in range(5)]
            host, port = process.grpc.split(":")
            silent = [
                stack.enter_context(socket.create_connection((host, port))) for _ in range(50)
            ]
            assert send(digit_request()) and http.get("/v2/health/live").is_success
            codes = sorted(call.code().name for call in stalled)
            assert codes == 5 * ["DEADLINE_EXCEEDED"]
            for connection in silent:  # The server has ended each, or will.
                while connection.recv(4096):
                    pass


def test_at_the_limit_on_streams_one_that_has_long_been_quiet_gives_way():
    flags = "--grpc-port=0", "--max-grpc-streams=2", "--read-timeout=1"
    with server(DIGITS, *flags) as (process, _), channel_to(process) as channel, ExitStack() as end:

        def stream():
            end.callback((requests := queue.Queue()).put, None)
            call = channel.stream_stream(f"{SERVICE}/ModelStreamInfer")(iter(requests.get, None))

            def ask():
                requests.put(digit_request())
                try:
                    return next(call) and "answered"
                except grpc.RpcError as error:
                    return f"{error.code().name}: {error.details()}"

            return ask

        busy, quiet = stream(), stream()
        assert quiet() == busy() == "answered"
        refusals = set()
        while (outcome := stream()()) != "answered":
            refusals.add(outcome)
            assert busy() == "answered"
        assert refusals <= {"UNAVAILABLE: the server has its limit of 2 open streams"}
        assert quiet().startswith("UNAVAILABLE: this stream was idle") and busy() == "answered"


def test_a_taken_port_is_an_error(running):
    port = running[0].grpc.rpartition(":")[2]
    with pytest.raises(pytest.fail.Exception, match=f"gRPC cannot listen on 127.0.0.1:{port}"):
        with server(DIGITS, f"--grpc-port={port}"):
            pass
