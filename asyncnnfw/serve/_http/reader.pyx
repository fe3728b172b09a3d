"""Turns the callbacks of httptools into whole requests, and refuses those past a limit."""

cimport cython
from libc.stdlib cimport strtoll
from posix.strings cimport strncasecmp

import re
from time import monotonic
from urllib.parse import unquote

import httptools

from asyncnnfw import InputError
from asyncnnfw.serve._errors import UnauthenticatedError
from asyncnnfw.serve._http.bodies import check_body_size
from asyncnnfw.serve._http.errors import HttpError
from asyncnnfw.serve._http.inference import INFERENCE_PATH, MODEL_PATH
from asyncnnfw.serve._limits import SMALL_BYTES, Claim, next_deadline, token_matches, too_slow

cdef Py_ssize_t MAX_HEADERS = 256
cdef Py_ssize_t SMALL = SMALL_BYTES
cdef str NEEDS_TOKEN = "this needs the server's token, as `Authorization: Bearer TOKEN`"

_HEALTH_CHECK = re.compile(f"/v2/health/live|/v2/health/ready|{MODEL_PATH}/ready")


@cython.final
cdef class Target:
    """Holds the parts of a request's URL, and what they ask for."""

    def __init__(self, bytes url):
        parts = httptools.parse_url(url)
        self.raw_path, self.query = parts.path or b"/", parts.query or b""
        self.path = unquote(self.raw_path.decode("ascii"))
        if inference := INFERENCE_PATH.fullmatch(self.path):
            self.model = inference.groups()
        self.is_health_check = _HEALTH_CHECK.fullmatch(self.path) is not None


cdef inline bint is_named(bytes name, bytes wanted) noexcept:
    return len(name) == len(wanted) and strncasecmp(name, wanted, len(wanted)) == 0


@cython.final
@cython.freelist(256)
cdef class Exchange:
    """Holds one request. Its handler sets `on_disconnect`, to be called if the client leaves."""

    def headers(self):
        """Returns the headers as an ASGI scope has them."""
        if self.fields is None:
            return []
        pairs = zip(self.fields[::2], self.fields[1::2])
        return [(name.lower(), value.rstrip()) for name, value in pairs]

    cpdef claim(self):
        """Returns its part of the server's budget. A small request never needs one."""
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
    """Reads one connection's requests. The `on_` methods are httptools' callbacks."""

    def __init__(self, limits, budget, token, send_continue):
        """`send_continue` is called for a client that sent `Expect: 100-continue`."""
        self.max_header_bytes = min(limits.max_header_bytes, 2**62)
        self.max_body_bytes = min(limits.max_body_bytes, 2**62)
        self.read_timeout = limits.read_timeout
        self.budget, self.token, self.send_continue = budget, token, send_continue
        self.ready, self.fields = [], []
        self.new_parser()

    cdef new_parser(self):
        self.parser = httptools.HttpRequestParser(self)
        self.feed_data = self.parser.feed_data

    cdef feed(self, data):
        # httptools reports nothing until a header is whole, so we count the bytes that it has been
        # fed since it last made progress.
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
            self.refuse(InputError(f"the request is not valid HTTP: {error}"))
        if self.overhead > self.max_header_bytes or len(self.fields) > 2 * MAX_HEADERS:
            self.refuse(self.too_long())

    cdef refuse(self, error):
        """Makes the error the answer to the partial request, and reads no more."""
        if self.stopped:
            return
        cdef Exchange exchange = self.partial or new_exchange(self.budget)
        exchange.url = b"" if self.partial is None else self.url
        exchange.release()
        exchange.body, exchange.keep_alive = b"", False
        exchange.error = error.with_traceback(None)
        self.ready.append(exchange)
        self.partial, self.stopped, self.fields = None, True, []

    cdef close(self):
        for exchange in (*self.ready, self.partial):
            if exchange is not None:
                exchange.release()
        self.ready, self.partial, self.stopped = [], None, True
        # These refer back to this, which would leave the connection to the garbage collector.
        self.parser = self.feed_data = self.send_continue = None

    cdef too_long(self):
        return HttpError(
            431,
            f"a request's URL and headers may take {self.max_header_bytes} bytes, "
            f"in {MAX_HEADERS} headers",
        )

    def on_message_begin(self):
        if self.stopped:
            raise InputError("a request follows the connection's last")
        self.partial = new_exchange(self.budget)
        self.deadline = self.partial.began + self.read_timeout
        self.url, self.fields = b"", []

    def on_url(self, bytes url):
        self.url += url

    def on_header(self, bytes name, bytes value):
        self.fields.append(name)
        self.fields.append(value)

    def on_headers_complete(self):
        cdef Exchange exchange = self.partial
        cdef list fields = self.fields
        if len(fields) > 2 * MAX_HEADERS or (
            self.overhead > self.max_header_bytes
            and len(self.url) + sum(map(len, fields)) + 2 * len(fields) > self.max_header_bytes
        ):
            raise self.too_long()
        self.overhead, self.fields = 0, []  # Trailers go to the new list, and are ignored.
        exchange.method, exchange.fields = self.parser.get_method(), fields
        exchange.target = self.read_target()
        self.read_headers(exchange)

    cdef Target read_target(self):
        if self.url != self.last_url:
            try:
                self.last_target, self.last_url = Target(self.url), self.url
            except (httptools.HttpParserInvalidURLError, UnicodeDecodeError):
                raise InputError("the request's URL is not valid") from None
        return self.last_target

    cdef read_headers(self, Exchange exchange):
        cdef bytes name, value, authorization = b""
        cdef long long size = 0
        cdef bint has_options = False, expects = False
        for i in range(0, len(exchange.fields), 2):
            name, value = exchange.fields[i], exchange.fields[i + 1]
            if is_named(name, b"content-length"):
                size = strtoll(value, NULL, 10)  # The parser has checked it.
            elif is_named(name, b"inference-header-content-length"):
                exchange.json_size = value
            elif is_named(name, b"content-encoding"):
                exchange.is_encoded = True
            elif is_named(name, b"server-timing"):
                exchange.wants_timing = True
            elif is_named(name, b"authorization"):
                authorization = value
            elif is_named(name, b"expect"):
                expects = is_named(value.rstrip(), b"100-continue")
            elif is_named(name, b"connection") or is_named(name, b"proxy-connection"):
                has_options = True
        exchange.version, exchange.keep_alive = "1.1", self.parser.should_keep_alive()
        if has_options or not exchange.keep_alive:  # Only HTTP/1.1 keeps alive unasked.
            exchange.version = self.parser.get_http_version()
            exchange.keep_alive &= exchange.version == "1.1"
        if self.parser.should_upgrade():
            return self.decline_upgrade(exchange)
        if not (
            self.token is None
            or exchange.target.is_health_check
            or token_matches(authorization, self.token)
        ):
            raise UnauthenticatedError(NEEDS_TOKEN)
        if size > self.max_body_bytes:
            check_body_size(size, self.max_body_bytes)
        if expects and exchange.version == "1.1":
            self.send_continue()

    cdef decline_upgrade(self, Exchange exchange):
        """httptools would skip the body, so the request is parsed again without its offer.

        Java's client and `curl --http2` offer HTTP/2 in this way.
        """
        if exchange.method == b"CONNECT":
            raise HttpError(405, "this server is not a proxy")
        lines = [b"%b %b HTTP/%b" % (exchange.method, self.url, exchange.version.encode())]
        lines += [b": ".join(header) for header in exchange.headers() if header[0] != b"upgrade"]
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
        self.deadline = next_deadline(self.deadline, len(chunk), self.read_timeout)
        if size > SMALL:
            exchange.claim().charge(len(chunk) if before > SMALL else size)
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
