"""Tries a model in a short-lived process, for a caller that then repeats each step itself."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Self

from asyncnnfw._engines.isolated import IsolatedModel, IsolatedRunner
from asyncnnfw._engines.limits import TimeLimits
from asyncnnfw._errors import Crash as Crash
from asyncnnfw._errors import Error, ModelError
from asyncnnfw._graphs.source import ModelSource
from asyncnnfw._tensors.dtypes import Array


class Preflight:
    """Entering loads the model in a worker process, and raises ModelError if that kills it.

    It reports none of the engine's own errors: the caller meets those for itself.
    """

    def __init__(
        self, engine: str, source: ModelSource, settings: Mapping[str, str], *, signature: str = ""
    ) -> None:
        self._arguments = engine, source, settings, TimeLimits.of(source)
        self._signature = signature
        self._runner: IsolatedRunner | None = None

    def __enter__(self) -> Self:
        try:
            self._runner = IsolatedRunner(
                IsolatedModel(*self._arguments, signature=self._signature)
            )
        except Crash as crash:
            raise ModelError(str(crash)) from None
        except Error:
            pass
        return self

    def __exit__(self, *_: object) -> None:
        if self._runner:
            self._runner.close()

    def run(self, arrays: Sequence[Array]) -> None:
        """Takes arrays of the model's dtypes and ranks. Raises Crash."""
        if self._runner:
            with contextlib.suppress(Error):
                self._runner.run(arrays)
