"""The error for a feature whose extra is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{error.name} is not installed; install asyncnnfw with its {extra!r} extra: "
            f"`pip install '.[{extra}]'` in its source folder"
        ) from None
