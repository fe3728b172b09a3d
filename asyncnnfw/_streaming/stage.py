from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from asyncnnfw._options import require, whole
from asyncnnfw._streaming.endpoint import Endpoint
from asyncnnfw._streaming.sequence import Sequence

StageFunction: TypeAlias = Endpoint | Sequence | Callable[[Any], Any]


@dataclass(frozen=True)
class Stage:
    """A stage of a pipeline, with its options.

    Attributes:
        function: A session, a sequence or a function.
        concurrency: How many items it works on at once, still keeping their order. The default is
            one, except for a session, which takes enough to fill its batches.
        carry: Whether each item is a pair, (value, input), which becomes (value, result).
    """

    __module__ = "asyncnnfw"

    function: StageFunction
    _: KW_ONLY
    concurrency: int | None = None
    carry: bool = False

    def __post_init__(self) -> None:
        usable = isinstance(self.function, Endpoint | Sequence) or callable(self.function)
        require(usable, "a stage", self.function, "an open session, a sequence or a function")
        require(isinstance(self.carry, bool), "carry", self.carry, "True or False")
        if self.concurrency is not None:
            whole("concurrency", self.concurrency)
            in_turn = self.concurrency == 1 or not isinstance(self.function, Sequence)
            require(in_turn, "concurrency", self.concurrency, "1 for a sequence")
