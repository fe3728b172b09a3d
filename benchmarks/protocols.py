"""One server's gRPC port beside its HTTP port."""

import functools
import itertools
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from http.client import HTTPConnection

import grpc
import numpy as np

from asyncnnfw.serve._grpc.messages import MESSAGES
from benchmarks import workloads
from benchmarks.field import Settings
from benchmarks.harness import Row, WrongResultError, check, interleave
from benchmarks.serving import CONNECTIONS, MODEL, Round, Server, requests_for, started

SERVICE = "/inference.GRPCInferenceService"
STREAMED = 4000


def measured(server: Server, load: Callable[[], tuple[int, float]]) -> Round:
    """`load` gives the requests that were answered, and their rate."""
    before = server.cpu_seconds()
    count, rate = load()
    return Round(rate, (server.cpu_seconds() - before) / max(1, count))


def calls(server: Server, address: str, seconds: float) -> tuple[int, float]:
    command = ["h2load", f"-c{CONNECTIONS}", f"-D{round(seconds * 1000)}ms", "-Hte: trailers"]
    command += ["-Hcontent-type: application/grpc", f"-d{server.folder / 'message'}"]
    report = subprocess.check_output([*command, f"http://{address}{SERVICE}/ModelInfer"], text=True)
    rate, count = re.findall(r"([\d.]+) req/s.*codes: (\d+) 2xx", report, re.S)[0]
    return int(count), float(rate)


def stream(channel: grpc.Channel, message: bytes) -> tuple[int, float]:
    began = time.perf_counter()
    call = channel.stream_stream(f"{SERVICE}/ModelStreamInfer")
    count = sum(1 for _ in call(itertools.repeat(message, STREAMED)))
    return count, count / (time.perf_counter() - began)


def check_codes(server: Server) -> None:
    """h2load does not read gRPC's codes. It cancels the calls that are open when it ends."""
    with closing(HTTPConnection("127.0.0.1", server.port)) as client:
        client.request("GET", "/metrics")
        metrics = client.getresponse().read().decode()
    codes = set(re.findall(r'protocol="grpc",status="(\w+)"', metrics))
    if codes - {"CANCELLED"} != {"OK"}:
        raise WrongResultError(f"gRPC calls ended with {codes}")


def protocols(settings: Settings) -> Iterator[Row]:
    """gRPC beside HTTP: requests a second, and the server's CPU time for each"""
    if not settings.wants("grpc"):
        return
    if not shutil.which("h2load"):
        print("grpc is left out: it needs h2load, of nghttp2-client", file=sys.stderr)
        return
    workload, seconds = settings.workload(MODEL), 2.5 * settings.seconds
    with workloads.opened(workload.path, batching=False) as session:
        name, row = session.inputs[0].name, workload.requests[0][0]
    message = MESSAGES.ModelInferRequest(
        model_name=MODEL,
        inputs=[{"name": name, "datatype": "FP32", "shape": row.shape}],
        raw_input_contents=[row.tobytes()],
    ).SerializeToString()
    command = [sys.executable, "-m", "asyncnnfw", "serve", workload.path.resolve()]
    command += ["--port={port}", "--grpc-port=0"]
    with started(command, {}, requests_for("binary", name, row)[0]) as server:
        server.answer()
        address = re.findall(r"gRPC is at (\S+)", (server.folder / "log").read_text())[0]
        (server.folder / "message").write_bytes(len(message).to_bytes(5) + message)
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            # The output's data is the response's last field.
            response = channel.unary_unary(f"{SERVICE}/ModelInfer")(message)
            expected = workload.expected[0][0].ravel()
            check([np.frombuffer(response[-expected.nbytes :], np.float32)], [expected])
            trials = {
                "HTTP, binary tensors": functools.partial(server.load, seconds),
                "`ModelInfer`": lambda: measured(server, lambda: calls(server, address, seconds)),
                "`ModelStreamInfer`": lambda: measured(server, lambda: stream(channel, message)),
            }
            results = interleave(trials, settings.rounds)
        check_codes(server)
    for protocol, rounds in results.items():
        rate, cpu_seconds = map(statistics.median, zip(*rounds, strict=True))
        yield {
            "Sent as": protocol,
            "Requests": f"{rate:,.0f}",
            "CPU": f"{cpu_seconds * 1e6:.0f} µs",
        }
