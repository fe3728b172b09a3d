"""Turns the callbacks of httptools into whole requests, and refuses those past a limit."""

cimport cython

import functools
import re
from time import monotonic
from urllib.parse import unquote

import httptools

from asyncnnfw.serve._http.bodies import check_body_size, extended, too_slow
from asyncnnfw.serve._limits import SMALL_BYTES, Claim, Refusal, token_matches

cdef Py_ssize_t MAX_HEADERS = 256
cdef Py_ssize_t MAX_CACHED_URL = 256
cdef Py_ssize_t SMALL = SMALL_BYTES

_MODEL = "/v2/models/([^/]+)(?:/versions/([^/]+))?"
_INFERENCE = re.compile(f"{_MODEL}/infer")
_HEALTH_CHECK = re.compile(f"/v2/health/live|/v2/health/ready|{_MODEL}/ready")


@cython.final
cdef class Target:
    """What a request's URL asks for."""

    def __init__(self, bytes url):
        parts = httptools.parse_url(url)
        self.raw_path, self.query = parts.path or b"/", parts.query or b""
        self.path = unquote(self.raw_path.decode("ascii"))
        if inference := _INFERENCE.fullmatch(self.path):
            self.model = inference.groups()
        self.is_health_check = _HEALTH_CHECK.fullmatch(self.path) is not None


cdef object cached_target = functools.lru_cache(256)(Target)


@cython.final
@cython.freelist(256)
cdef class Exchange:
    """One request. Whoever is answering it sets `abandon`, to be called if the client leaves."""

    cpdef claim(self):
        """Its part of the server's budget. A small request never needs one."""
        if self.own_claim is None:
            self.own_claim = Claim(self.budget)
        return self.own_claim

    cpdef release(self):
        if self.own_claim is not None:
            self.own_claim.release()


cdef Exchange new_exchange(budget):
    cdef Exchange exchange = Exchange.__new__(Exchange)
    exchange.began = monotonic()
    exchange.budget = budget
    exchange.body = b""
    return exchange


@cython.final
cdef class Reader:
    """One connection's requests. The `on_` methods are httptools' callbacks."""

    def __init__(self, limits, budget, token, invite):
        """`invite` is called for a client that waits to be asked for its body."""
        self.max_header_bytes = min(limits.max_header_bytes, 2**62)
        self.max_body_bytes = min(limits.max_body_bytes, 2**62)
        self.read_timeout = limits.read_timeout
        self.budget, self.token, self.invite = budget, token, invite
        self.ready, self.headers = [], []
        self.new_parser()

    cdef new_parser(self):
        self.parser = httptools.HttpRequestParser(self)
        self.feed_data = self.parser.feed_data

    cdef feed(self, data):
        # httptools gathers a header in silence, so we count what it has been fed since it last
        # made progress.
        self.overhead += len(data)
        try:
            while not self.stopped:
                try:
                    self.feed_data(data)
                    break
                except httptools.HttpParserUpgrade as upgrade:
                    data, self.upgrade = self.upgrade + bytes(data[upgrade.args[0]:]), None
                    self.new_parser()
        except httptools.HttpParserCallbackError as error:
            self.refuse(error.__context__)
        except httptools.HttpParserError as error:
            self.refuse(Refusal(400, f"the request is not valid HTTP: {error}"))
        if self.overhead > self.max_header_bytes or len(self.headers) > MAX_HEADERS:
            self.refuse(self.too_long())

    cdef refuse(self, error):
        """Makes the error the answer to the partial request, and reads no more."""
        if self.stopped:
            return
        cdef Exchange exchange = self.partial or new_exchange(self.budget)
        exchange.release()
        exchange.body, exchange.keep_alive = b"", False
        exchange.error = error.with_traceback(None)
        self.ready.append(exchange)
        self.partial, self.stopped, self.headers = None, True, []

    cdef close(self):
        for exchange in (*self.ready, self.partial):
            if exchange is not None:
                exchange.release()
        self.ready, self.partial, self.stopped = [], None, True
        # These refer back to this, which would leave the connection to the garbage collector.
        self.parser = self.feed_data = self.invite = None

    cdef too_long(self):
        return Refusal(
            431,
            f"a request's URL and headers may take {self.max_header_bytes} bytes, "
            f"in {MAX_HEADERS} headers",
        )

    def on_message_begin(self):
        if self.stopped:
            raise Refusal(400, "a request follows the connection's last")
        self.partial = new_exchange(self.budget)
        self.deadline = self.partial.began + self.read_timeout
        self.url, self.headers = b"", []

    def on_url(self, bytes url):
        self.url += url

    def on_header(self, bytes name, bytes value):
        self.headers.append((name.lower(), value.rstrip()))

    def on_headers_complete(self):
        cdef Exchange exchange = self.partial
        cdef list headers = self.headers
        if len(headers) > MAX_HEADERS or (
            self.overhead > self.max_header_bytes
            and len(self.url) + sum([len(name) + len(value) + 4 for name, value in headers])
            > self.max_header_bytes
        ):
            raise self.too_long()
        self.overhead, self.headers = 0, []  # Trailers go to the new list, and are ignored.
        exchange.method, exchange.version = self.parser.get_method(), self.parser.get_http_version()
        exchange.headers, exchange.fields = headers, dict(headers)
        try:
            read = Target if len(self.url) > MAX_CACHED_URL else cached_target
            exchange.target = read(self.url)
        except (httptools.HttpParserInvalidURLError, UnicodeDecodeError):
            raise Refusal(400, "the request's URL is not valid") from None
        if self.parser.should_upgrade():
            return self.decline_upgrade(exchange)
        exchange.keep_alive = exchange.version == "1.1" and self.parser.should_keep_alive()
        if not (
            self.token is None
            or exchange.target.is_health_check
            or token_matches(exchange.fields.get(b"authorization", b""), self.token)
        ):
            raise Refusal(401, "this needs the server's token, as `Authorization: Bearer TOKEN`")
        if (size := int(exchange.fields.get(b"content-length", 0))) > self.max_body_bytes:
            check_body_size(size, self.max_body_bytes)
        if (expect := exchange.fields.get(b"expect")) and expect.lower() == b"100-continue":
            self.invite()

    cdef decline_upgrade(self, Exchange exchange):
        """httptools would skip the body, so the request is parsed again without its offer.

        Java's client and `curl --http2` offer HTTP/2 in this way.
        """
        if exchange.method == b"CONNECT":
            raise Refusal(405, "this server is not a proxy")
        lines = [b"%b %b HTTP/%b" % (exchange.method, self.url, exchange.version.encode())]
        lines += [b": ".join(header) for header in exchange.headers if header[0] != b"upgrade"]
        self.upgrade = b"\r\n".join([*lines, b"", b""])

    def on_body(self, bytes chunk):
        cdef Exchange exchange = self.partial
        cdef Py_ssize_t before = len(exchange.body), size = before + len(chunk)
        self.overhead = 0
        if size > self.max_body_bytes:
            check_body_size(size, self.max_body_bytes)
        if not before:
            exchange.body = chunk
            return
        self.deadline = extended(self.deadline, len(chunk), self.read_timeout)
        if size > SMALL:
            exchange.claim().take(len(chunk) if before > SMALL else size)
            if self.stopped:  # This upload was itself ended, as the slowest, to make room.
                exchange.release()
                raise too_slow(self.read_timeout)
        if type(exchange.body) is bytes:
            exchange.body = bytearray(exchange.body)
        exchange.body += chunk

    def on_message_complete(self):
        cdef Exchange exchange = self.partial
        self.partial, self.overhead = None, 0
        if self.upgrade is None:
            self.ready.append(exchange)
            self.stopped = not exchange.keep_alive
