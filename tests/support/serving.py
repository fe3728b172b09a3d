"""Requests in the Open Inference Protocol, and servers to send them to."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import pytest

from asyncnnfw._tensors.dtypes import DATATYPES
from support.needs import ROOT

DIGITS = ROOT / "examples" / "digits" / "digits.tflite"
NO_REQUEST_LINES = """
import logging
logging.getLogger("asyncnnfw.serve.requests").addFilter(lambda record: not record.getMessage())
"""


def held_out():
    """The demo's images, each with its batch axis, and their labels."""
    with np.load(DIGITS.with_name("held_out.npz")) as file:
        return file["images"][:, None], file["labels"]


def tensor(name, array, **changes):
    datatype = next(key for key, dtype in DATATYPES.items() if dtype == array.dtype)
    fields = {"name": name, "datatype": datatype, "shape": list(array.shape)}
    return fields | {"data": array.ravel().tolist()} | changes


def rows(count):
    return {"inputs": [tensor("x", np.ones((count, 4), np.float32))]}


def turns(count, **parameters):
    """A request that keeps the `slow` ONNX model busy for that many turns."""
    return {"inputs": [tensor("x", np.float32([[count]]))], "parameters": parameters}


def metric(client, name):
    """The value of the first sample whose line starts like this."""
    return float(re.search(rf"^{re.escape(name)}.* (\S+)$", client.get("/metrics").text, re.M)[1])


def wait_until(condition):
    """For what another process shows only when asked. The test's timeout bounds it."""
    while not condition():
        time.sleep(0.01)


@contextmanager
def server(*arguments, under=(), first=NO_REQUEST_LINES):
    """`asyncnnfw serve` on a free port. Yields the process, with its `grpc` port, and a client.

    The process runs the code `first`. By default that leaves only surprises on standard error.
    """
    program = f"{first}\nimport runpy; runpy.run_module('asyncnnfw', run_name='__main__')"
    command = [sys.executable, "-Pc", program, "serve", "--port=0", "--json", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*under, *command], **pipes) as process:
        try:
            line = process.stdout.readline() or pytest.fail(process.stderr.read())
            url, process.grpc = map(json.loads(line).get, ["url", "grpc"])
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield process, client
        finally:
            process.kill()


def self_signed(folder):
    """The paths of a self-signed certificate for 127.0.0.1, and of its key."""
    chain, key = folder / "certificate.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    more = "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", chain
    subprocess.run([*command.split(), *more], check=True, capture_output=True)
    return chain, key


def reload(process):
    """What a server says after SIGHUP, without the lines that describe a model."""
    process.send_signal(signal.SIGHUP)
    lines = []
    while not (lines and ("is over" in lines[-1] or "nothing was reloaded" in lines[-1])):
        lines.append(process.stderr.readline().strip() or pytest.fail(f"it ended after {lines}"))
    return [line for line in lines if "; batching: " not in line and "a function" not in line]


def fenced(text):
    """The (language, code) of each block of a page that the shell or a script of its own runs."""
    return re.findall(r"^```(sh|py)\n(.*?)^```", text, re.M | re.S)


def run_shell(script, folder):
    """What a page's commands print, with free ports for 8000 and 8001. It ends all they start."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        free = {"8000": a.getsockname()[1], "8001": b.getsockname()[1]}
        script = re.sub("800[01]", lambda port: str(free[port[0]]), script)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    options = {"cwd": folder, "env": os.environ | {"PATH": path, "no_proxy": "127.0.0.1"}}
    with (folder / "out").open("w") as out:
        shell = subprocess.Popen(["bash", "-ec", script], stdout=out, process_group=0, **options)
    try:
        assert shell.wait() == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    return (folder / "out").read_text()
