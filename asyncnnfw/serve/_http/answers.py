"""Answers a server's exchanges: small inferences directly, and all others through the ASGI app.

A task, a scope and the app's layers together cost several times as much as a small model. So a
small request goes from the socket's callback to the session's queue, and its reply is written from
the callback that ends it.
"""

import asyncio
import contextlib
import functools
from collections.abc import Coroutine
from time import monotonic

from starlette.types import ASGIApp, Receive, Scope, Send

from asyncnnfw import Error
from asyncnnfw._runtime.calls import Call
from asyncnnfw.serve._http.asgi import Cycle
from asyncnnfw.serve._http.errors import DISCONNECTED, describe_error, error_response
from asyncnnfw.serve._http.exchanges import Channel, Exchange
from asyncnnfw.serve._http.inference import JSON_SIZE, read_inference, send_reply
from asyncnnfw.serve._limits import SMALL_BYTES, Limits
from asyncnnfw.serve._models import Model
from asyncnnfw.serve._repository import Repository
from asyncnnfw.serve._wire import replies
from asyncnnfw.serve._wire.pacing import Steps, at_once, paced
from asyncnnfw.serve._wire.requests import Terms

_JSON = b"content-length: %d\r\ncontent-type: application/json\r\n"
_BINARY = (
    b"content-length: %%d\r\ncontent-type: application/octet-stream\r\n%b: %%d\r\n" % JSON_SIZE
)


class Answers:
    def __init__(self, repository: Repository, limits: Limits, app: ASGIApp) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._repository = repository
        self._max_reply_bytes = limits.max_reply_bytes
        self._app = app

    def answer(self, channel: Channel, exchange: Exchange) -> None:
        if exchange.error:
            self._fail(channel, exchange, exchange.error)
            return
        try:
            if self._submit(channel, exchange):
                return
        except Exception as error:
            self._fail(channel, exchange, error)
        else:
            self.start(Cycle(channel, exchange).run(self._app))

    def start(self, work: Coroutine[object, object, None]) -> None:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    def _submit(self, channel: Channel, exchange: Exchange) -> bool:
        """Returns False for a request that is the app's to answer."""
        address, fields = exchange.target.model, exchange.fields
        if (
            address is None
            or exchange.method != b"POST"
            or len(exchange.body) > SMALL_BYTES
            or b"content-encoding" in fields
        ):
            return False
        model = self._repository.model(*address)
        if model.session is None or model.sequences:
            return False
        steps = read_inference(model, exchange.body, fields.get(JSON_SIZE), exchange.claim.take)
        inputs, terms = at_once(steps)
        if terms.step:
            return False
        replies.check_wanted(model, terms)
        replies.check_expected_size(model, inputs, self._max_reply_bytes)
        call = model.session._served.pool.submit(inputs, terms.timeout, terms.priority, False)
        call.set_waiter(functools.partial(self._reply, channel, exchange, model, terms, call))
        exchange.abandon = functools.partial(self._cancel, exchange, model, call)
        return True

    def _cancel(self, exchange: Exchange, model: Model, call: Call) -> None:
        exchange.abandon = None
        call.set_waiter(None)
        call.cancel()
        exchange.claim.release()
        model.http.record(DISCONNECTED, monotonic() - exchange.began)

    def _reply(
        self, channel: Channel, exchange: Exchange, model: Model, terms: Terms, call: Call
    ) -> None:
        exchange.abandon = None
        claim = exchange.claim
        try:
            limit = self._max_reply_bytes
            steps = replies.write_reply(model.name, terms, call.outputs(), limit, claim.take)
            next(steps)
        except StopIteration as end:
            pieces, size, json_size = end.value
            headers = _JSON % size if json_size is None else _BINARY % (size, json_size)
            channel.write_head(200, headers, b"".join(pieces))
            claim.release()
            model.http.record(200, monotonic() - exchange.began)
            channel.finish()
        except Exception as error:
            self._fail(channel, exchange, error)
        else:
            rest = functools.partial(_send_large_reply, exchange, model, steps)
            self.start(Cycle(channel, exchange).run(rest))

    def _fail(self, channel: Channel, exchange: Exchange, error: Exception) -> None:
        status, body = describe_error(error)
        headers = _JSON % len(body) + b"www-authenticate: Bearer\r\n" * (status == 401)
        channel.write_head(status, headers, b"" if exchange.method == b"HEAD" else body)
        exchange.claim.release()
        tally = self._repository.http.other
        if exchange.target.model and status != 401:
            with contextlib.suppress(Error):
                tally = self._repository.model(*exchange.target.model).http
        tally.record(status, monotonic() - exchange.began)
        channel.finish()


async def _send_large_reply(
    exchange: Exchange,
    model: Model,
    steps: Steps[replies.Reply],
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    status = 200
    try:
        reply = await paced(steps)
    except Exception as error:
        response = error_response(error)
        status = response.status_code
        await response(scope, receive, send)
    else:
        await send_reply(reply, send)
    model.http.record(status, monotonic() - exchange.began)
