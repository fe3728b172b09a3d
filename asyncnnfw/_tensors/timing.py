from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """Where a request's time went. Any time that is left was spent on the caller's event loop.

    Attributes:
        queued: The seconds until a worker took the request, including any wait for room.
        computed: The seconds from then until its result was ready.
        batch_size: The rows in the batch that it ran in, counting its own. If its rows were spread
            over several batches, this is the largest.
        device: Where that batch ran, as a key of `stats().devices`.
    """

    __module__ = "asyncnnfw"

    queued: float
    computed: float
    batch_size: int
    device: str
