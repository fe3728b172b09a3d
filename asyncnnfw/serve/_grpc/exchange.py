"""Takes one gRPC request to its response, in a call of its own or in a stream."""

import asyncio
import math
from time import monotonic
from typing import Any

from grpc import StatusCode

from asyncnnfw import ClosedError, DeadlineError, Error, InputError, QueueFullError
from asyncnnfw._models.encoding import Part
from asyncnnfw._runtime import tracing
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw.serve import _errors
from asyncnnfw.serve._codec import replies
from asyncnnfw.serve._codec.pacing import paced
from asyncnnfw.serve._codec.requests import RequestOptions
from asyncnnfw.serve._grpc import inference
from asyncnnfw.serve._grpc.messages import MESSAGES
from asyncnnfw.serve._grpc.sizes import MAX_OUTLINE_BYTES
from asyncnnfw.serve._limits import Budget, Claim, Limits
from asyncnnfw.serve._observing import TIMING, Observation
from asyncnnfw.serve._peers import Peer
from asyncnnfw.serve._repository import Repository

_CODES: dict[type, StatusCode] = {
    InputError: StatusCode.INVALID_ARGUMENT,
    _errors.UnauthenticatedError: StatusCode.UNAUTHENTICATED,
    _errors.NotFoundError: StatusCode.NOT_FOUND,
    _errors.TooLargeError: StatusCode.RESOURCE_EXHAUSTED,
    _errors.DisconnectedError: StatusCode.CANCELLED,
    **dict.fromkeys([_errors.BusyError, QueueFullError, ClosedError], StatusCode.UNAVAILABLE),
    **dict.fromkeys([_errors.TooSlowError, DeadlineError], StatusCode.DEADLINE_EXCEEDED),
    **dict.fromkeys([Error, Exception], StatusCode.INTERNAL),
}
_OUR_FAULTS = StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED, StatusCode.INTERNAL
_INFERENCES = "ModelInfer", "ModelStreamInfer"
# A message travels percent-encoded in the trailers, of which clients take 8 KiB.
_MAX_MESSAGE_BYTES = 2048
# A client's deadline reaches us late by the time in transit, so its cancellation comes first.
_DEADLINE_SLACK = 0.02


class Exchange:
    """Holds one request's state. Its creator must call `finish` exactly once."""

    def __init__(
        self, repository: Repository, limits: Limits, budget: Budget, method: str, context: Any
    ) -> None:
        self._repository, self._limits, self._budget = repository, limits, budget
        self._claim = Claim(budget)
        self._began = monotonic()
        left = context.time_remaining()
        self._deadline = math.inf if left is None else self._began + left
        self._responses = repository.grpc.other
        self._address: tuple[str, str | None] = "", None
        self._inputs: dict[str, Array] = {}
        self._options = RequestOptions()
        self.peer = Peer()
        metadata = dict(context.invocation_metadata())
        self.observation = Observation("gRPC", method, None, self._began, TIMING in metadata)
        if tracing.enabled() and (method in _INFERENCES or "traceparent" in metadata):
            text = {key: value for key, value in metadata.items() if isinstance(value, str)}
            self.observation.trace("grpc", text)
        self.code: StatusCode | None = None
        """This is None until the outcome is known."""
        self.head = MESSAGES.ModelInferResponse()
        """This is the response without its tensors' data."""

    async def read(self, data: bytes) -> None:
        if len(data) > MAX_OUTLINE_BYTES:
            await asyncio.sleep(0.002)  # grpcio has just held the loop up, to copy the message.
        request, raw = await paced(inference.parse(data, self._claim.charge))
        self.head.id = request.id
        self._address = request.model_name, request.model_version or None
        self._responses = self._repository.model(*self._address).grpc
        self.head.model_name = request.model_name
        self._options = inference.read_options(request)
        self._inputs = await paced(inference.read_inputs(request, raw))

    async def infer(self) -> list[Part]:
        """The request takes its place in the model's queue before this first suspends."""
        model, options = self._repository.model(*self._address), self._options
        replies.check_wanted(model, options)
        replies.check_expected_size(model, self._inputs, self._limits.max_reply_bytes)
        left = min(options.timeout or math.inf, max(0, self._deadline - monotonic()))
        timeout = None if left == math.inf else left
        with self.observation:
            outputs = await model.run(
                self._inputs, timeout, options.priority, options.step, self.peer
            )
        self._inputs = {}
        self._claim.release()
        limit, charge = self._limits.max_reply_bytes, self._claim.charge
        return await paced(inference.write_response(self.head, options, outputs, limit, charge))

    def fail(self, error: Exception) -> str:
        """Sets the code, and returns what the client is told."""
        self.code, message = _errors.explain(error, _CODES)
        if self.code is not StatusCode.CANCELLED:
            is_ours = self.code in _OUR_FAULTS and not isinstance(error, _errors.TooSlowError)
            self.observation.fail(error, message, is_clients_fault=not is_ours)
        return message.encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore")

    def give_up_claim(self) -> Claim:
        """Hands the claim to the caller, who releases it once the response has been sent."""
        claim, self._claim = self._claim, Claim(self._budget)
        return claim

    def finish(self) -> None:
        self._claim.release()
        now = monotonic()
        if self.code is None and now > self._deadline - _DEADLINE_SLACK:
            self.fail(DeadlineError("the call's deadline passed"))
        status = (self.code or StatusCode.CANCELLED).name
        self._responses.record(status, now - self._began)
        self.observation.client = self.peer.client
        self.observation.end(status, self._responses.model)
