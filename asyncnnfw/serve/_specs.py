"""Describes what the server has been asked to serve, before any of it is loaded."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asyncnnfw import Error, ModelError, TensorInfo


@dataclass(frozen=True)
class Spec:
    """Two specs are equal if a model that was loaded for one will do for the other."""

    where: str = field(compare=False)
    """This names the file and the table. It is empty for a model from the command line."""
    table: Mapping[str, Any]
    """This is the table as the file has it."""

    def with_location(self, error: Error) -> Error:
        """Returns a copy of the error, prefixed with the file, the table and the key at fault."""
        if not self.where:
            return error
        message = str(error)
        named = (key for key in self.table if re.match(rf"(unknown )?{key}\b", message))
        quoted = (
            key
            for key, value in self.table.items()
            if key != "path" and any(repr(text) in message for text in _texts(value))
        )
        key = next(named, None) or next(quoted, None)
        key = key or ("path" if isinstance(error, ModelError) else None)
        return type(error)(f"{self.where}{f' {key}' if key else ''}: {message}")


@dataclass(frozen=True)
class SessionSpec(Spec):
    path: Path | str
    """A hub name is a str."""
    options: Mapping[str, Any] = field(compare=False)
    """These go to `open_session`. They follow from the table, the examples and the flags."""
    examples_hash: str = ""


@dataclass(frozen=True)
class EmbedderSpec(SessionSpec):
    """Its options go to `open_embedder`."""


@dataclass(frozen=True)
class RerankerSpec(SessionSpec):
    """Its options go to `open_reranker`."""


@dataclass(frozen=True)
class GeneratorSpec(Spec):
    path: Path | str
    options: Mapping[str, Any] = field(compare=False)
    """These go to `open_generator`. They follow from the table and the flags."""

    def with_location(self, error: Error) -> Error:
        if self.where or not isinstance(error, ModelError):
            return super().with_location(error)
        # The command line names no kind, so the user may not have meant a generator.
        return ModelError(f"{error}\n  To serve any other kind of model, give the path of its file")


@dataclass(frozen=True)
class FunctionSpec(Spec):
    folder: Path
    """The module is looked for here first."""
    module: str
    attribute: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(item)
