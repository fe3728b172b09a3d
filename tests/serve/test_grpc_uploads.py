"""gRPC messages that arrive in part, from a client that speaks HTTP/2 by hand."""

import itertools
import socket
import struct
from contextlib import ExitStack, closing

import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from support.serving import DIGITS, server, wait_until

from asyncnnfw.serve._grpc.uploads import Uploads
from asyncnnfw.serve._limits import Budget, Claim

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RST_STREAM, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
MIB = 2**20


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + struct.pack("!BBI", kind, flags, stream) + payload


def call(method, stream=1):
    fields = {":method": "POST", ":scheme": "http", ":authority": "test", "te": "trailers"}
    fields = {":path": f"/inference.GRPCInferenceService/{method}"} | fields
    fields["content-type"] = "application/grpc"
    block = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in fields.items())
    return frame(HEADERS, 4, stream, block.encode())


class Caller:
    """One call on a connection of its own. It keeps to flow control."""

    def __init__(self, address, method):
        self.socket = socket.create_connection(address.split(":"))
        self.file, self.ending = self.socket.makefile("rb"), None
        self.initial, self.windows = 65535, [65535, 65535]
        self.socket.sendall(PREFACE + frame(SETTINGS, 0, 0) + call(method))

    def close(self):
        self.file.close()
        self.socket.close()

    def read_frame(self):
        if not (head := self.file.read(9)):
            self.ending = b"closed"
            return
        kind, flags, stream = struct.unpack("!3xBBI", head)
        payload = self.file.read(int.from_bytes(head[:3]))
        if kind == WINDOW_UPDATE:
            self.windows[stream] += int.from_bytes(payload)
        elif kind == HEADERS and flags & 1:
            self.ending = payload
        elif kind == PING and flags & 1:
            self.is_in_step = True
        elif kind in (SETTINGS, PING) and not flags & 1:
            initial = dict(struct.iter_unpack("!HI", payload * (kind == SETTINGS)))
            self.windows[1] += initial.get(4, self.initial) - self.initial
            self.initial = initial.get(4, self.initial)
            self.socket.sendall(frame(kind, 1, 0, payload * (kind == PING)))

    def send_all_but_a_byte(self, size):
        left = memoryview(b"\0" + size.to_bytes(4) + bytes(size - 1))
        while left and not self.ending:
            if (room := min(16384, len(left), *self.windows)) <= 0:
                self.read_frame()
                continue
            self.socket.sendall(frame(DATA, 0, 1, left[:room]))
            left, self.windows = left[room:], [window - room for window in self.windows]
        self.is_in_step = False
        self.socket.sendall(frame(PING, 0, 0, bytes(8)))  # Its answer shows that all has arrived.
        while not (self.is_in_step or self.ending):
            self.read_frame()

    def outcome(self):
        while not self.ending:
            self.read_frame()
        return self.ending


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
def test_stalled_uploads_count_towards_the_total_and_are_timed_out(method):
    flags = f"--max-body-bytes={8 * MIB}", f"--max-held-bytes={24 * MIB}", "--read-timeout=3"
    with server(DIGITS, "--grpc-port=0", *flags) as (process, _), ExitStack() as stack:
        memory, client = psutil.Process(process.pid).memory_info, triton.InferenceServerClient
        before, callers = memory().rss, []
        idle = stack.enter_context(closing(Caller(process.grpc, "ModelStreamInfer")))
        for _ in range(30):
            callers.append(stack.enter_context(closing(Caller(process.grpc, method))))
            callers[-1].send_all_but_a_byte(7 * MIB)
        assert memory().rss - before < 100 * MIB
        assert stack.enter_context(client(process.grpc)).is_server_ready()
        endings = [caller.outcome() for caller in callers]
        assert sum(b"other requests hold" in ending for ending in endings) > 10
        assert all(b"other requests" in ending or b"stalled" in ending for ending in endings)

        # Their room is free again, and a stream that had nothing to send is still open.
        idle.send_all_but_a_byte(7 * MIB)
        assert b"stalled" in idle.outcome()


def test_a_stalled_upload_gives_way_to_one_that_needs_its_room():
    flags = f"--max-body-bytes={8 * MIB}", f"--max-held-bytes={8 * MIB}", "--read-timeout=600"
    with (
        server(DIGITS, "--grpc-port=0", *flags) as (process, _),
        closing(Caller(process.grpc, "ModelStreamInfer")) as stalled,
    ):

        def gets_in():
            with closing(Caller(process.grpc, "ModelInfer")) as caller:
                caller.send_all_but_a_byte(2 * MIB)
                caller.socket.sendall(frame(DATA, 1, 1, b"\0"))
                return b"other requests" not in caller.outcome()

        stalled.send_all_but_a_byte(7 * MIB)
        wait_until(gets_in)
        assert b"stalled" in stalled.outcome()


def test_a_call_that_was_turned_down_holds_no_room(monkeypatch):
    monkeypatch.setenv("ASYNCNNFW_TOKEN", "secret")
    flags = f"--max-body-bytes={MIB}", f"--max-held-bytes={MIB}"
    with server(DIGITS, "--grpc-port=0", *flags) as (process, _), ExitStack() as stack:
        for method in "ModelInfer", "ModelStreamInfer", "Unknown":
            caller = stack.enter_context(closing(Caller(process.grpc, method)))
            assert caller.outcome() != b"closed"
            caller.socket.sendall(frame(DATA, 0, 1, b"\0" + MIB.to_bytes(4)))
            caller.socket.sendall(frame(DATA, 0, 1, bytes(16_000)) * 65)
        client = stack.enter_context(triton.InferenceServerClient(process.grpc))
        pixels = triton.InferInput("pixels", [800, 64], "FP32")
        pixels.set_data_from_numpy(np.zeros((800, 64), "f"))
        assert client.infer("digits", [pixels], headers={"authorization": "Bearer secret"})


def test_a_claim_that_gives_way_to_itself_leaves_the_budget_whole():
    budget = Budget(MIB, lambda: slow.release() or True)
    (slow := Claim(budget)).charge(MIB // 2)
    (other := Claim(budget)).charge(MIB // 2)
    slow.charge(1000)
    slow.release(), other.release()
    assert budget.free == MIB


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.integers(1, 70_000), st.integers(0, 255), st.lists(st.integers(0, 200_000), max_size=30))
def test_the_charge_is_the_unfinished_message_however_the_bytes_are_cut(size, padding, cuts):
    messages = b"\0\0\0\0\3abc" + bytes(5) + b"\0" + (90_000).to_bytes(4) + b"\7" * 80_000
    step = max(size, 1000)
    frames = [
        frame(DATA, 8, stream, bytes([padding]) + messages[at : at + step] + bytes(padding))
        for at in range(0, len(messages), step)
        for stream in (1, 3)
    ]
    sent = b"".join([PREFACE, call("a"), call("b", 3), *frames])
    uploads = Uploads(budget := Budget(MIB), 30)
    ends = sorted([0, 7, 25, 30, *cuts, len(sent)])
    passed = b"".join(uploads.pass_on(sent[a:b]) for a, b in itertools.pairwise(ends))
    assert passed.endswith(b"".join(frames)) and passed.count(uploads.key.encode()) == 2
    assert budget.free == MIB  # No handler has taken the calls, and so grpcio reads none of them.
    for upload in uploads.by_stream.values():
        upload.handler = True
        upload._charge(0)
    assert budget.free == MIB - 160_000
    uploads.pass_on(frame(RST_STREAM, 0, 1, bytes(4)) + frame(DATA, 0, 3, bytes(10_000)))
    assert budget.free == MIB and list(uploads.by_stream) == [3]
