"""Servers under `h2load`: ours beside mosec and Triton, each at the best of several set-ups."""

import functools
import json
import os
import re
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks import workloads
from benchmarks.field import Settings, finalists
from benchmarks.harness import Row, WrongResultError, check, interleave

MODEL, CONNECTIONS = "ad01_float", 64
SCRIPTS = Path(__file__).parent / "servers"
JSON_SIZE = "Inference-Header-Content-Length"
# Workers, and the largest batch.
MOSEC = [(1, 64), (1, 32), (2, 32), (2, 16)]
# The same, then the microseconds to wait for a batch, and HTTP threads.
TRITON = [(1, 64, 0, 1), (1, 64, 1000, 2), (1, 32, 1000, 1), (2, 32, 1000, 2)]


class Request(NamedTuple):
    path: str
    headers: dict[str, str]
    body: bytes


class Round(NamedTuple):
    rate: float
    cpu_seconds: float
    """For one request, over all of the server's processes."""


class Server:
    def __init__(self, process: subprocess.Popen[bytes], port: int, folder: Path, request: Request):
        self.process, self.port, self.folder, self.request = process, port, folder, request
        (folder / "body").write_bytes(request.body)

    def answer(self) -> np.ndarray:
        """Waits for the server to start."""
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), closing(HTTPConnection("127.0.0.1", self.port)) as client:
                client.request("POST", self.request.path, self.request.body, self.request.headers)
                if (response := client.getresponse()).status == 200:
                    return self._values(response.read(), int(response.getheader(JSON_SIZE, 0)))
            time.sleep(0.1)
        raise SystemExit(f"{self.process.args} failed:\n{(self.folder / 'log').read_text()}")

    def _values(self, body: bytes, json_size: int) -> np.ndarray:
        if self.request.headers["Content-Type"] != "application/json":
            return np.frombuffer(body[json_size:], np.float32)
        message = json.loads(body)
        if "data" in message:  # An embedding, as OpenAI gives it.
            return np.float32(message["data"][0]["embedding"])
        return np.float32(message if isinstance(message, list) else message["outputs"][0]["data"])

    def cpu_seconds(self) -> float:
        parent = psutil.Process(self.process.pid)
        return sum(sum(each.cpu_times()[:2]) for each in (parent, *parent.children(recursive=True)))

    def load(self, seconds: float) -> Round:
        command = ["h2load", "--h1", f"-c{CONNECTIONS}", f"-D{max(50, round(seconds * 1000))}ms"]
        command += [f"-H{name}: {value}" for name, value in self.request.headers.items()]
        command += [f"-d{self.folder / 'body'}", f"http://127.0.0.1:{self.port}{self.request.path}"]
        before = self.cpu_seconds()
        report = subprocess.check_output(command, text=True)
        used = self.cpu_seconds() - before
        found = re.search(r"([\d.]+) req/s.*codes: (\d+) 2xx, 0 3xx, 0 4xx, 0 5xx", report, re.S)
        if not found:
            raise WrongResultError(f"{self.process.args} failed some requests:\n{report}")
        return Round(float(found[1]), used / max(1, int(found[2])))

    def rate(self, seconds: float) -> float:
        return self.load(seconds).rate


@contextmanager
def started(
    command: list[object], environment: Mapping[str, object], request: Request
) -> Iterator[Server]:
    """`{port}` in the command stands for a free one."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (
        tempfile.TemporaryDirectory() as folder,
        Path(folder, "log").open("w") as log,
        subprocess.Popen(
            [str(part).replace("{port}", str(port)) for part in command],
            env=os.environ | {name: str(value) for name, value in environment.items()},
            cwd=folder,
            stdout=log,
            stderr=log,
            process_group=0,
        ) as process,
    ):
        try:
            yield Server(process, port, Path(folder), request)
        finally:
            process.terminate()  # Triton removes its shared memory only if it ends in order.
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def requests_for(body: str, name: str, row: np.ndarray) -> tuple[Request, Request]:
    """One in the Open Inference Protocol, and one with no envelope, which is mosec's fastest."""
    tensor = {"name": name, "datatype": "FP32", "shape": row.shape}
    path = f"/v2/models/{MODEL}/infer"
    if body == "JSON":
        headers, data = {"Content-Type": "application/json"}, row.ravel().tolist()
        text = json.dumps({"inputs": [tensor | {"data": data}]}).encode()
        return Request(path, headers, text), Request(
            "/inference", headers, json.dumps(data).encode()
        )
    tensor["parameters"] = {"binary_data_size": row.nbytes}
    text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    headers = {"Content-Type": "application/octet-stream"}
    return (
        Request(path, headers | {JSON_SIZE: str(len(text))}, text + row.tobytes()),
        Request("/inference", headers, row.tobytes()),
    )


def contenders(body: str, settings: Settings, stack: ExitStack) -> dict[str, dict[str, Server]]:
    """For each kind of server, its set-ups. Each has given a right answer."""
    workload, peers = settings.workload(MODEL), settings.peers
    with workloads.opened(workload.path, batching=False) as session:
        names = {"INPUT": session.inputs[0].name, "OUTPUT": session.outputs[0].name}
    request, bare = requests_for(body, names["INPUT"], workload.requests[0][0])
    model = workload.path.resolve()

    def start(command: list[object], request: Request = request, **more: object) -> Server:
        environment = {"MODEL": model, "BODY": body, **names, **more}
        return stack.enter_context(started(command, environment, request))

    on_uvicorn = SCRIPTS / "on_uvicorn.py", "{port}"
    found = {
        "`serve`": {
            "": start([sys.executable, "-m", "asyncnnfw", "serve", model, "--port={port}"])
        },
        "`create_app`": {"": start([sys.executable, *on_uvicorn])},
    }
    if settings.earlier:
        found["The earlier `create_app`"] = {"": start([settings.earlier, *on_uvicorn])}
    if peers:
        mosec = [peers, SCRIPTS / "on_mosec.py", "--address=127.0.0.1", "--port={port}"]
        mosec += ["--log-level=error"]
        found["mosec"] = {
            f"{n} x {size}": start(mosec, bare, WORKERS=n, BATCH=size) for n, size in MOSEC
        }
        if body == "JSON":
            found["mosec with its own JSON"] = {
                f"2 x {size}": start(mosec, bare, WORKERS=2, BATCH=size, BODY="own JSON")
                for size in (16, 32)
            }
        triton = [peers, SCRIPTS / "on_triton.py", "--http-address=127.0.0.1", "--http-port={port}"]
        triton += ["--allow-grpc=false", "--allow-metrics=false"]
        found["Triton"] = {
            f"{n} x {size}, {delay} µs, {threads} HTTP": start(
                [*triton, f"--http-thread-count={threads}"], WORKERS=n, BATCH=size, DELAY=delay
            )
            for n, size, delay, threads in TRITON
        }
    for servers in found.values():
        for server in servers.values():
            check([server.answer()], [workload.expected[0][0].ravel()])
            server.load(0.2)
    return found


def race(groups: dict[str, dict[str, Server]], settings: Settings) -> dict[str, tuple[str, Round]]:
    """The best set-up of each kind, with its medians."""
    seconds = 2.5 * settings.seconds  # Opening the connections takes some of each round.
    trials = {
        (group, name): functools.partial(servers[name].load, seconds)
        for group, servers in groups.items()
        for name in finalists({name: each.rate for name, each in servers.items()}, seconds)
    }
    results = {
        key: Round(*map(statistics.median, zip(*rounds, strict=True)))
        for key, rounds in interleave(trials, settings.rounds).items()
    }
    slowest_first = sorted(results, key=results.__getitem__)
    return {group: (name, results[group, name]) for group, name in slowest_first}


def serving(settings: Settings) -> Iterator[Row]:
    """Servers: requests a second from 64 connections, and CPU time for each"""
    for body in "binary", "JSON":
        if not settings.wants("serving", body.lower()):
            continue
        if not shutil.which("h2load"):
            print("serving is left out: it needs h2load, of nghttp2-client", file=sys.stderr)
            return
        if not settings.peers:
            print("mosec and Triton are left out: they need --peers", file=sys.stderr)
        with ExitStack() as stack:
            groups = contenders(body, settings, stack)
            best = race(groups, settings)
        for group in groups:
            name, (rate, cpu_seconds) = best[group]
            yield {
                "Body": body,
                "Server": f"{group} ({name})" if name else group,
                "Requests": f"{rate:,.0f}",
                "CPU": f"{cpu_seconds * 1e6:.0f} µs",
                "`serve` against it": f"{best['`serve`'][1].rate / rate:.2f}x",
            }
