"""Sessions for code that has no event loop: Flask, Django, scripts and notebooks."""

import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Self

from asyncnnfw import _session
from asyncnnfw._options import Batching
from asyncnnfw._runtime.calls import run_blocking
from asyncnnfw._runtime.cpus import usable_cpus
from asyncnnfw._runtime.stats import Stats
from asyncnnfw._runtime.threads import without_loop
from asyncnnfw._streaming.endpoint import served_model
from asyncnnfw._tensors.info import TensorInfo
from asyncnnfw._tensors.outputs import Outputs

if TYPE_CHECKING:
    from asyncnnfw._models.source import ModelLike

__all__ = ["Session", "open_session"]

_Arguments = ParamSpec("_Arguments")


class Session:
    """A model being served. Get one from `open_session`. Calls from many threads share batches."""

    def __init__(self, session: _session.Session) -> None:
        self._session = session
        self._spare_cpu = usable_cpus() > 1

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._session.inputs

    @property
    def optional_inputs(self) -> tuple[TensorInfo, ...]:
        return self._session.optional_inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._session.outputs

    @property
    def engine(self) -> str:
        return self._session.engine

    @property
    def isolation(self) -> Literal["process", "thread"]:
        return self._session.isolation

    @property
    def signatures(self) -> tuple[str, ...]:
        return self._session.signatures

    @property
    def batching(self) -> Batching:
        return self._session.batching

    @property
    def closed(self) -> bool:
        return self._session.closed

    def run(self, inputs: object, *, timeout: float | None = None, priority: int = 0) -> Outputs:
        """Runs one request, and waits for it with the GIL released. Ctrl-C withdraws it.

        `inputs` is an array, a list in the model's order, or a mapping by name. `timeout` is in
        seconds, and a higher `priority` goes first.
        """
        return run_blocking(
            served_model(self._session).pool, inputs, timeout, priority, self._spare_cpu
        )

    def stats(self) -> Stats:
        return self._session.stats()

    def reload(self, model: "ModelLike") -> None:
        """Swaps in a `model` with the same inputs and outputs, while other threads keep calling."""
        without_loop(self._session.reload(model))

    def close(self, drain: bool = True) -> None:
        """Refuses new requests, lets accepted ones finish, and releases the engine.

        With `drain=False`, requests that have not started fail with ClosedError.
        """
        without_loop(self._session.aclose(drain))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        without_loop(self._session.__aexit__(*error))

    def __del__(self, warn: Any = warnings.warn) -> None:
        if not self.closed and self._session._close(drain=True):
            warn(f"unclosed {self!r}; use `with` or close()", ResourceWarning, source=self)

    def __repr__(self) -> str:
        return repr(self._session).replace("<", "<sync.", 1)


def _blocking(
    opener: Callable[_Arguments, _session.SessionOpener],
) -> Callable[_Arguments, Session]:
    def open_session(*args: _Arguments.args, **options: _Arguments.kwargs) -> Session:
        return Session(without_loop(opener(*args, **options)))

    summary = "Opens a session as `asyncnnfw.open_session` does, but blocks until it is open."
    use = "Use it with `with`, or later call `session.close()`."
    options = (opener.__doc__ or "").partition("aclose()`.")[2]
    open_session.__doc__ = f"{summary}\n\n    {use}{options}"
    open_session.__qualname__ = open_session.__name__
    signature = inspect.signature(opener).replace(return_annotation=Session)
    open_session.__signature__ = signature  # type: ignore[attr-defined]
    return open_session


open_session = _blocking(_session.open_session)
