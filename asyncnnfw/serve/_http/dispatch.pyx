"""Answers a server's requests: small inferences directly, and all others through the ASGI app.

A task, a scope and the app's layers together cost several times as much as a small model. So a
small request goes from the socket's callback to the session's queue, and its reply is written from
the callback that ends it.
"""

cimport cython

from asyncnnfw.serve._http.connections cimport Connection
from asyncnnfw.serve._http.reader cimport Exchange

import asyncio
import contextlib
import functools
import logging
from time import monotonic

from asyncnnfw import Error
from asyncnnfw._runtime.calls import is_traced
from asyncnnfw._streaming.endpoint import served_model
from asyncnnfw.serve._codec import small
from asyncnnfw.serve._codec.pacing import run_steps
from asyncnnfw.serve._codec.replies import RequestChecker, write_reply
from asyncnnfw.serve._errors import BusyError
from asyncnnfw.serve._http.asgi import AsgiCall, send_large_reply
from asyncnnfw.serve._http.errors import DISCONNECTED, describe_error
from asyncnnfw.serve._http.inference import JSON_SIZE, read_inference
from asyncnnfw.serve._http.observing import observe
from asyncnnfw.serve._limits import SMALL_BYTES
from asyncnnfw.serve._log import request_logger

cdef Py_ssize_t SMALL = SMALL_BYTES
# Requests that arrive in one turn of the loop are queued together, up to this many. Queued one by
# one, each would wake a worker and run alone.
cdef Py_ssize_t GROUP = 16
cdef bytes JSON = b"content-length: %d\r\ncontent-type: application/json\r\n"
cdef bytes BINARY = (
    b"content-length: %d\r\ncontent-type: application/octet-stream\r\n" + JSON_SIZE + b": %d\r\n"
)


cdef str path_of(Exchange exchange):
    if exchange.target is None:
        return exchange.url.partition(b"?")[0].decode("latin-1")
    return exchange.target.path


cdef observed(Connection connection, Exchange exchange):
    """Returns the exchange's Observation, which it begins if need be."""
    if exchange.observation is None:
        method, client = (exchange.method or b"-").decode(), connection.client
        exchange.observation = observe(
            method, path_of(exchange), exchange.headers(), client, exchange.began, False
        )
    return exchange.observation


cdef bytes timing_header(Exchange exchange):
    return b"server-timing: %b\r\n" % exchange.observation.server_timing().encode()


cdef conclude(Exchange exchange, responses, int status):
    responses.record(status, monotonic() - exchange.began)
    if exchange.observation is not None:
        exchange.observation.end(status, responses.model)


@cython.final
cdef class Dispatcher:
    cdef readonly set tasks
    cdef object repository, app, loop, max_reply_bytes, check
    cdef Py_ssize_t max_busy
    cdef bint logs_all
    cdef list arrived
    cdef Py_ssize_t size, json_size  # `headers` were made for a reply of these sizes.
    cdef bytes headers

    def __init__(self, repository, limits, app, max_busy):
        """Once `max_busy` connections are being answered, only health checks are let in."""
        self.tasks, self.arrived = set(), []
        self.repository, self.app, self.max_busy = repository, app, max_busy
        self.max_reply_bytes = limits.max_reply_bytes
        self.check = RequestChecker(limits.max_reply_bytes).check
        self.loop = asyncio.get_running_loop()
        self.logs_all = request_logger.isEnabledFor(logging.INFO)

    def answer(self, Connection connection, Exchange exchange):
        cdef Py_ssize_t busy = len(connection.shared.connections) - len(connection.shared.waiting)
        if busy > self.max_busy and exchange.error is None and not exchange.target.is_health_check:
            exchange.keep_alive = False
            exchange.error = BusyError(
                f"the server is answering {self.max_busy} connections; try again later"
            )
        if exchange.error is not None:
            self.fail(connection, exchange, exchange.error)
        elif (
            exchange.target.model is None
            or exchange.method != b"POST"
            or len(exchange.body) > SMALL
            or exchange.is_encoded
        ):
            self.hand_over(connection, exchange, self.app)
        else:
            if self.logs_all or exchange.wants_timing or is_traced():
                observed(connection, exchange)
            self.gather(connection, exchange)

    def start(self, work):
        task = self.loop.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    cdef hand_over(self, Connection connection, Exchange exchange, app):
        observed(connection, exchange)
        self.start(AsgiCall(connection, exchange).run(app))

    cdef gather(self, Connection connection, Exchange exchange):
        cdef Inference inference = Inference.__new__(Inference)
        inference.dispatcher, inference.connection, inference.exchange = self, connection, exchange
        self.arrived.append(inference)
        if len(self.arrived) == 1:
            self.loop.call_soon(self.submit_arrived)
        elif len(self.arrived) == GROUP:
            self.submit_arrived()

    def submit_arrived(self):
        cdef Inference inference
        cdef list arrived = self.arrived
        self.arrived = []
        for inference in [inference for inference in arrived if inference.read()]:
            inference.submit()

    cdef bytes headers_for(self, Py_ssize_t size, Py_ssize_t json_size):
        if size != self.size or json_size != self.json_size:
            self.size, self.json_size = size, json_size
            self.headers = BINARY % (size, json_size) if json_size else JSON % size
        return self.headers

    cdef fail(self, Connection connection, Exchange exchange, error):
        with observed(connection, exchange):
            status, body = describe_error(error, path_of(exchange))
        headers = JSON % len(body) + b"www-authenticate: Bearer\r\n" * (status == 401)
        if exchange.wants_timing:
            headers += timing_header(exchange)
        connection.write_head(status, headers, [] if exchange.method == b"HEAD" else [body])
        exchange.release()
        responses = self.repository.http.other
        if exchange.target is not None and exchange.target.model is not None and status != 401:
            with contextlib.suppress(Error):
                responses = self.repository.model(*exchange.target.model).http
        conclude(exchange, responses, status)
        connection.finish()


@cython.final
@cython.freelist(256)
cdef class Inference:
    """Runs a small request on a session. It is called if the client leaves meanwhile."""

    cdef Dispatcher dispatcher
    cdef Connection connection
    cdef Exchange exchange
    cdef object model, inputs, options, call

    cdef bint read(self) except -1:
        """Returns false if the request has been dealt with in another way."""
        cdef Exchange exchange = self.exchange
        if self.connection.lost:
            conclude(exchange, self.dispatcher.repository.http.other, DISCONNECTED)
            return False
        try:
            model = self.model = self.dispatcher.repository.model(*exchange.target.model)
            if model.session is not None and model.sequences is None:
                json_size = exchange.json_size
                self.inputs, self.options = small.read(exchange.body, json_size) or run_steps(
                    read_inference(model, exchange.body, json_size, exchange.claim().charge)
                )
                if self.options.step is None:
                    self.dispatcher.check(model, self.inputs, self.options)
                    return True
        except Exception as error:
            self.dispatcher.fail(self.connection, exchange, error)
        else:
            self.dispatcher.hand_over(self.connection, exchange, self.dispatcher.app)
        return False

    cdef submit(self):
        try:
            pool = served_model(self.model.session).pool
            timeout, priority = self.options.timeout, self.options.priority
            if self.exchange.observation is None:
                self.call = pool.submit(self.inputs, timeout, priority, False)
            else:
                with self.exchange.observation.span.current():
                    self.call = pool.submit(self.inputs, timeout, priority, False)
        except Exception as error:
            self.dispatcher.fail(self.connection, self.exchange, error)
        else:
            self.call.on_done = self.reply
            self.exchange.on_disconnect = self

    def __call__(self):
        """Cancels the request, because its client has left."""
        self.call.cancel()
        self.exchange.on_disconnect = None
        self.exchange.release()
        conclude(self.exchange, self.model.http, DISCONNECTED)

    def reply(self, call):
        cdef Exchange exchange = self.exchange
        exchange.on_disconnect = None
        name, limit = self.model.name, self.dispatcher.max_reply_bytes
        try:
            outputs = call.outputs()
            if exchange.observation is not None:
                exchange.observation.note(outputs)
            reply = small.write(name, self.options, outputs, limit) or self.write(outputs)
        except Exception as error:
            self.dispatcher.fail(self.connection, exchange, error)
            return
        if reply is not None:
            pieces, size, json_size = reply
            headers = self.dispatcher.headers_for(size, json_size or 0)
            if exchange.wants_timing:
                headers += timing_header(exchange)
            self.connection.write_head(200, headers, pieces)
            exchange.release()
            conclude(exchange, self.model.http, 200)
            self.connection.finish()

    cdef write(self, outputs):
        """Writes what `small.write` declines. A large reply goes to a task, and gives None."""
        limit, charge = self.dispatcher.max_reply_bytes, self.exchange.claim().charge
        steps = write_reply(self.model.name, self.options, outputs, limit, charge)
        try:
            next(steps)
        except StopIteration as end:
            return end.value
        rest = functools.partial(send_large_reply, steps, self.model.http)
        self.dispatcher.hand_over(self.connection, self.exchange, rest)
