"""Turns the callbacks of httptools into whole requests, and refuses those past a limit."""

import functools
import math
import re
from collections import deque
from collections.abc import Callable
from time import monotonic
from urllib.parse import unquote

import httptools

from asyncnnfw.serve._http.bodies import check_body_size, extended, too_slow
from asyncnnfw.serve._http.exchanges import Exchange, Headers, Target
from asyncnnfw.serve._limits import Budget, Claim, Limits, Refusal, token_matches

MAX_HEADERS = 256

_MODEL = "/v2/models/([^/]+)(?:/versions/([^/]+))?"
_INFERENCE = re.compile(f"{_MODEL}/infer")
_HEALTH_CHECK = re.compile(f"/v2/health/live|/v2/health/ready|{_MODEL}/ready")
_MAX_CACHED_URL = 256


def _target(url: bytes) -> Target:
    parts = httptools.parse_url(url)
    raw_path = parts.path or b"/"
    path = unquote(raw_path.decode("ascii"))
    inference = _INFERENCE.fullmatch(path)
    model = (inference[1], inference[2]) if inference else None
    return Target(path, raw_path, parts.query or b"", model, bool(_HEALTH_CHECK.fullmatch(path)))


_cached_target = functools.lru_cache(256)(_target)


class Reader:
    """One connection's requests. The `on_` methods are httptools' callbacks."""

    def __init__(
        self, limits: Limits, budget: Budget, token: bytes | None, invite: Callable[[], None]
    ) -> None:
        """`invite` is called for a client that waits to be asked for its body."""
        self.ready: deque[Exchange] = deque()
        self.partial: Exchange | None = None
        self.deadline = math.inf
        """For the partial request."""
        self.stopped = False
        """No request can follow one that was refused, or that asked to be the last."""
        self._limits, self._budget, self._token, self._invite = limits, budget, token, invite
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: Headers = []
        self._upgrade: bytes | None = None
        # httptools gathers a header in silence, so we count what it has been fed since it last
        # made progress.
        self._overhead = 0

    def feed(self, data: bytes | memoryview) -> None:
        self._overhead += len(data)
        try:
            while not self.stopped:
                try:
                    self._parser.feed_data(data)
                    break
                except httptools.HttpParserUpgrade as upgrade:
                    head, self._upgrade = self._upgrade or b"", None
                    data = head + data[upgrade.args[0] :]
                    self._parser = httptools.HttpRequestParser(self)
            if self._overhead > self._limits.max_header_bytes or len(self._headers) > MAX_HEADERS:
                raise self._too_long()
        except httptools.HttpParserCallbackError as error:
            assert isinstance(error.__context__, Exception)
            self.refuse(error.__context__)
        except httptools.HttpParserError as error:
            self.refuse(Refusal(400, f"the request is not valid HTTP: {error}"))
        except Refusal as refusal:
            self.refuse(refusal)

    def refuse(self, error: Exception) -> None:
        """Makes the error the answer to the partial request, and reads no more."""
        if not self.stopped:
            exchange = self.partial or Exchange(monotonic(), Claim(self._budget))
            exchange.claim.release()
            exchange.body, exchange.keep_alive = b"", False
            exchange.error = error.with_traceback(None)
            self.ready.append(exchange)
            self.partial, self.stopped, self._headers = None, True, []

    def close(self) -> None:
        for exchange in *self.ready, self.partial:
            if exchange:
                exchange.claim.release()
        self.ready.clear()
        self.partial, self.stopped = None, True
        # Both refer back to this, which would leave the connection to the garbage collector.
        del self._parser, self._invite

    def _too_long(self) -> Refusal:
        return Refusal(
            431,
            f"a request's URL and headers may take {self._limits.max_header_bytes} bytes, "
            f"in {MAX_HEADERS} headers",
        )

    def on_message_begin(self) -> None:
        if self.stopped:
            raise Refusal(400, "a request follows the connection's last")
        now = monotonic()
        self.partial = Exchange(now, Claim(self._budget))
        self.deadline = now + self._limits.read_timeout
        self._url, self._headers = b"", []

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value.rstrip()))

    def on_headers_complete(self) -> None:
        exchange, parser, url, headers = self.partial, self._parser, self._url, self._headers
        assert exchange
        most = self._limits.max_header_bytes
        if len(headers) > MAX_HEADERS or (
            self._overhead > most and len(url) + sum(len(a) + len(b) + 4 for a, b in headers) > most
        ):
            raise self._too_long()
        self._overhead, self._headers = 0, []  # Trailers go to the new list, and are ignored.
        exchange.method, exchange.version = parser.get_method(), parser.get_http_version()
        try:
            exchange.target = (_target if len(url) > _MAX_CACHED_URL else _cached_target)(url)
        except (httptools.HttpParserInvalidURLError, UnicodeDecodeError):
            raise Refusal(400, "the request's URL is not valid") from None
        exchange.headers = headers
        fields = exchange.fields = dict(headers)
        if parser.should_upgrade():
            return self._decline_upgrade(exchange)
        exchange.keep_alive = parser.should_keep_alive() and exchange.version == "1.1"
        if not (
            self._token is None
            or exchange.target.is_health_check
            or token_matches(fields.get(b"authorization", b""), self._token)
        ):
            raise Refusal(401, "this needs the server's token, as `Authorization: Bearer TOKEN`")
        check_body_size(int(fields.get(b"content-length", 0)), self._limits.max_body_bytes)
        if b"expect" in fields and fields[b"expect"].lower() == b"100-continue":
            self._invite()

    def _decline_upgrade(self, exchange: Exchange) -> None:
        """httptools would skip the body, so the request is parsed again without its offer.

        Java's client and `curl --http2` offer HTTP/2 in this way.
        """
        if exchange.method == b"CONNECT":
            raise Refusal(405, "this server is not a proxy")
        lines = [b"%b %b HTTP/%b" % (exchange.method, self._url, exchange.version.encode())]
        lines += [b"%b: %b" % header for header in exchange.headers if header[0] != b"upgrade"]
        self._upgrade = b"\r\n".join([*lines, b"", b""])

    def on_body(self, chunk: bytes) -> None:
        exchange = self.partial
        assert exchange
        self._overhead = 0
        check_body_size(len(exchange.body) + len(chunk), self._limits.max_body_bytes)
        self.deadline = extended(self.deadline, len(chunk), self._limits.read_timeout)
        exchange.claim.take(len(chunk))
        if self.stopped:  # This upload was itself ended, as the slowest, to make room.
            exchange.claim.release()
            raise too_slow(self._limits.read_timeout)
        if not exchange.body:
            exchange.body = chunk
            return
        if isinstance(exchange.body, bytes):
            exchange.body = bytearray(exchange.body)
        exchange.body += chunk

    def on_message_complete(self) -> None:
        exchange, self.partial, self._overhead = self.partial, None, 0
        if exchange and self._upgrade is None:
            self.ready.append(exchange)
            self.stopped = not exchange.keep_alive
