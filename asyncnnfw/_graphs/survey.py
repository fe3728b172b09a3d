"""What a model's file says about its rows, beyond the shapes that an engine reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from asyncnnfw._errors import ModelError, UnsupportedError
from asyncnnfw._graphs.blob import survey_onnx
from asyncnnfw._graphs.source import ModelSource


@dataclass(frozen=True)
class Survey:
    coupling: str | None = None
    """Why its rows affect each other, whether or not trial inputs show that."""
    symbols: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By input, the name of each dimension. Equal names declare equal sizes."""


def survey(source: ModelSource) -> Survey:
    if source.format != "onnx":
        return Survey()
    try:
        dynamic, symbols = survey_onnx(source.blob)
    except (ModelError, UnsupportedError):
        return Survey()  # The engine has read it, so it is in ONNX Runtime's own format.
    for name, names in symbols.items():
        if names is None:
            raise UnsupportedError(
                f"input {name!r} of {source.label} has no declared rank; "
                "export the model with a shape for it, in which any size may be dynamic"
            )
    coupling = "the model quantizes dynamically, with one scale for all the rows of a batch"
    return Survey(coupling if dynamic else None, {k: v or () for k, v in symbols.items()})
