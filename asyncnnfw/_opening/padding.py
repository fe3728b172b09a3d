"""Decides which inputs to pad, from what the user asked for and what the graph proves."""

from collections.abc import Mapping

from asyncnnfw._errors import InputError
from asyncnnfw._options import BatchPolicy
from asyncnnfw._proof.survey import Survey
from asyncnnfw._runtime.layout import Padding
from asyncnnfw._tensors.dtypes import Array, is_text
from asyncnnfw._tensors.inputs import as_array, convert
from asyncnnfw._tensors.lists import TensorList
from asyncnnfw._trials.axes import Axes
from asyncnnfw._trials.samples import Samples

UNPADDED = "padding is off, so only equal shapes batch"
_MASK = "attention_mask"


def choose_padding(
    inputs: TensorList, samples: Samples, asked: BatchPolicy | None, survey: Survey, engine: str
) -> tuple[Padding, str | None]:
    """Also says why a model with an attention mask is not to be padded, if so."""
    axes, mask = samples.axes, inputs.positions.get(_MASK)
    if mask is None and (graph := survey.graph):  # In IR, a tensor has several names.
        named = (
            i for i, name in enumerate(graph.main.inputs) if _MASK in graph.names.get(name, ())
        )
        mask = next(named, None)
    if mask is not None and not (inputs.infos[mask].rank == 2 and axes.lengths[mask] == (1,)):
        mask = None
    if asked is None or (asked.pad is None and (mask is None or not asked.verify)):
        return Padding(), None
    values = _pad_values(inputs, axes, 0 if asked.pad is None else asked.pad)
    mask = mask if mask in values and values[mask] == 0 else None
    if not asked.verify:
        return Padding(values, evidence="trusted"), None
    obstacle = survey.analysis.doubt or "the examples' inputs differ in length"
    for chosen in _equally_long(values, mask, samples, survey) if survey.analysis.proves else ():
        if asked.pad is None or chosen.keys() == values.keys():
            found = _proved(chosen, mask, samples, survey, engine)
            if isinstance(found, Padding):
                return found, None
            obstacle = found
    if asked.pad is not None:
        return Padding(values, mask=mask, evidence="tested"), None
    advice = "to pad it if a trial passes, open with batching=BatchPolicy(pad=0)"
    return Padding(), f"{UNPADDED}: it is not proved, because {obstacle}; {advice}"


def _equally_long(
    values: Mapping[int, Array], mask: int | None, samples: Samples, survey: Survey
) -> list[dict[int, Array]]:
    """Lists the groups of inputs that may be as long as the mask, the likeliest first."""
    if not values:
        return []
    lead, lengths = next(iter(values)) if mask is None else mask, samples.axes.lengths
    at = lengths[lead][0]
    seen = {
        i: value
        for i, value in values.items()
        if all(
            row[i].shape[axis] == row[lead].shape[at]
            for row in samples.examples
            for axis in lengths[i]
        )
    }
    name = survey.shapes[lead][at]
    named = {i: seen[i] for i in seen if all(survey.shapes[i][axis] == name for axis in lengths[i])}
    return [named] * (1 < len(named) < len(seen)) + [seen] * bool(seen)


def _proved(
    values: Mapping[int, Array], mask: int | None, samples: Samples, survey: Survey, engine: str
) -> Padding | str:
    from asyncnnfw._proof.padding.proof import prove_padding  # Most models never need it.

    assert survey.graph is not None
    axes, dtypes = samples.axes, [info.dtype for info in samples.inputs]
    proof = prove_padding(survey.graph, survey.shapes, dtypes, axes.inputs, values, mask, engine)
    first, *others = ((i, axis) for i in values for axis in axes.lengths[i])
    trims, ties = dict.fromkeys(proof.axes, first), [(first, other) for other in others]
    return proof.obstacle or Padding(
        values, trims, ties, (), mask, {first: proof.lengths}, "proved"
    )


def _pad_values(
    inputs: TensorList, axes: Axes, pad: float | Mapping[str, float]
) -> dict[int, Array]:
    if isinstance(pad, Mapping):
        wanted = {inputs.position(name): value for name, value in pad.items()}
    else:
        wanted = dict.fromkeys(range(len(inputs.infos)), pad)
    values = {}
    for i, value in wanted.items():
        info = inputs.infos[i]
        if is_text(info.dtype) and isinstance(pad, Mapping):
            raise InputError(f"input {info.name!r} holds text, which cannot be padded")
        if axes.lengths[i] and not is_text(info.dtype):
            whole = isinstance(value, float) and value.is_integer() and info.dtype.kind != "f"
            try:
                values[i] = convert(as_array(int(value) if whole else value, info), info, True)
            except InputError as error:
                raise InputError(f"pad={value!r} does not fit: {error}") from None
            if values[i].ndim:
                raise InputError(f"pad must be one number for each input, got {value!r}")
    return values
