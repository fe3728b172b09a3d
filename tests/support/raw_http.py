"""HTTP as bytes on a socket, for what a proper client would refuse to send."""

import json
import re
import socket
from http.client import parse_headers
from pathlib import Path
from typing import NamedTuple

import psutil

JSON_SIZE = "Inference-Header-Content-Length"


class Answer(NamedTuple):
    status: int
    headers: dict
    body: bytes

    def json(self):
        return json.loads(self.body[: int(self.headers.get(JSON_SIZE.lower(), len(self.body)))])


def head(model, headers):
    lines = [f"POST /v2/models/{model}/infer HTTP/1.1", "Host: test"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode()


def post(model, message, binary=None, headers=None):
    """The message is an object for JSON, or else the bytes themselves."""
    text = message if isinstance(message, bytes) else json.dumps(message).encode()
    sizes = {"Content-Length": len(text) + len(binary or b"")}
    if binary is not None:
        sizes[JSON_SIZE] = len(text)
    return head(model, sizes | (headers or {})) + text + (binary or b"")


def get(path, *lines):
    return "\r\n".join([f"GET {path} HTTP/1.1", "Host: test", *lines, "", ""]).encode()


class Wire:
    """One connection to a port on loopback."""

    def __init__(self, port, data=b""):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        self.file = self.socket.makefile("rb")
        self.send(data)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def send(self, data):
        self.socket.sendall(data)
        return self

    def answer(self):
        """The next one, or None if the server has closed the connection."""
        if not (line := self.file.readline()):
            return None
        headers = {name.lower(): value for name, value in parse_headers(self.file).items()}
        body = self.file.read(int(headers.get("content-length", 0)))
        return Answer(int(line.split()[1]), headers, body)


def ask(port, data):
    with Wire(port, data) as wire:
        return wire.answer()


def peak_bytes(process):
    """The sum of the most that a server and each of its workers have held in memory."""
    family = [process, *psutil.Process(process.pid).children(recursive=True)]
    texts = [Path(f"/proc/{each.pid}/status").read_text() for each in family]
    return sum(int(re.search(r"VmHWM:\s*(\d+)", text)[1]) for text in texts) * 1024
