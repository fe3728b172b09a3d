"""Proves a PyTorch module's rows from its exported graph, which then runs in the module's place."""

import functools
import sys
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from asyncnnfw._errors import ModelError
from asyncnnfw._models.graph import ModelGraph
from asyncnnfw._options import Device, Options
from asyncnnfw._proof.analysis import Analysis, analyse
from asyncnnfw._python.code import Code
from asyncnnfw._python.examples import Request
from asyncnnfw._python.results import cannot_export
from asyncnnfw._runtime.jobs import Job
from asyncnnfw._runtime.layout import MayShare
from asyncnnfw._tensors.dtypes import Array, is_float
from asyncnnfw._tensors.lists import list_tensors
from asyncnnfw._trials.comparison import HALF_ROUNDING, ROUNDING, compare

if TYPE_CHECKING:
    from asyncnnfw._python.modules import Module
    from asyncnnfw._python.traced import Traced

_USUAL_LIMIT = 64  # Rows, as in batching.py.
_ROUTING = ("aten.argsort", "aten.nonzero", "aten.sort", "aten.topk")


@dataclass(frozen=True)
class CodeProof:
    analysis: Analysis = field(default_factory=Analysis)
    graph: ModelGraph | None = None
    most_rows: int = sys.maxsize
    may_share: MayShare | None = None


def prove_code(code: Code, options: Options, job: Job) -> CodeProof:
    asked = options.policy
    if code.engine != "torch" or not (asked and asked.verify) or asked.max_size == 1:
        return _doubt("the model is Python code")
    from asyncnnfw._python.graphs import BATCH
    from asyncnnfw._python.modules import Module

    assert isinstance(code, Module)
    job.step(f"Running the examples on a copy of {code.label}")
    if obstacle := code.obstacle(options.devices[0]):
        return _doubt(f"{code.label} {obstacle}")
    job.step(f"Exporting {code.label} to follow its rows")
    try:
        traced = code.trace()
    except Exception as error:
        return _doubt(cannot_export(code.label, error))
    shapes = [
        tuple(
            BATCH if axis == rows and size is None else size for axis, size in enumerate(spec.shape)
        )
        for spec, rows in zip(code.inputs.specs, code.rows, strict=True)
    ]
    analysis = analyse(traced.graph, shapes, code.output_names, dict(enumerate(code.rows)))
    routes = any(str(node).startswith(_ROUTING) for node in traced.graph.main.nodes)
    if analysis.fault and routes:  # A mixture of experts sorts the rows, and then puts them back.
        return _doubt(analysis.fault.text)
    if not analysis.proves:
        # The module itself will run, so nothing else that the graph tells is sure to hold.
        return CodeProof(Analysis(fault=analysis.fault, doubt=analysis.doubt))
    limit = int(asked.max_size or _USUAL_LIMIT)
    seen = [tuple(array.shape for array in example) for example in code.inputs.examples]
    is_fixed = not any(BATCH in shape for shape in shapes)  # As a program may be.
    most = limit if is_fixed else max(traced.most_rows(each, limit) for each in seen)
    if most < 2 or traced.branches_on_one_row:
        return _doubt(f"the graph of {code.label} depends on the number of rows")
    if problem := _difference(code, traced, analysis, options.devices[0]):
        code.traced = None
        advice = " (an nn.TransformerEncoder needs enable_nested_tensor=False)"
        return _doubt(f"the graph of {code.label} {problem}{advice * code.has_nested_encoder}")
    axes = {code.output_names[i]: axis for i, axis in analysis.output_axes.items()}
    names = (spec.name for spec in code.inputs.specs)
    code.given = replace(code.given, axis=axes | dict(zip(names, code.rows, strict=True)))
    may_share = functools.lru_cache(4096)(functools.partial(traced.may_share, limit=most))
    return CodeProof(analysis, traced.graph, most, None if is_fixed else may_share)


def _doubt(text: str) -> CodeProof:
    return CodeProof(Analysis(doubt=text))


def _difference(code: "Module", traced: "Traced", analysis: Analysis, device: Device) -> str | None:
    """Puts the graph in the module's place, and says how its answers differ from the module's.

    A request of one row is given twice over if the graph holds only for more.
    """
    answers, wanted, got = code.answers(code.trial_forward(device)), [], []
    examples = code.inputs.examples
    cases: list[tuple[Request, Request]] = [
        *zip(examples, zip(*answers.values(), strict=True), strict=True)
    ]
    masked = list(map(_with_last_place_masked, examples[0]))
    try:
        if code.has_nested_encoder or not all(map(np.array_equal, masked, examples[0])):
            cases += code.own_answers(device, [masked, *examples[: 4 * code.has_nested_encoder]])
        code.traced = traced
        forward = code.trial_forward(device)
        for given, answer in cases:
            for times in 1, 2:
                pairs = zip(given, code.rows, strict=True)
                request = [x if axis is None else x.repeat(times, axis) for x, axis in pairs]
                if traced.holds(tuple(array.shape for array in request)):
                    axes = analysis.output_axes
                    wanted.append([y.repeat(times, axes[i]) for i, y in enumerate(answer)])
                    got.append(list(code.answer(forward, request, "an example").values()))
                    break
    except ModelError as error:
        return f"cannot stand for it: {error}"
    if not got:
        return "holds for none of the examples"
    specs = [code.inputs.output(*each, code.given) for each in answers.items()]
    tolerance = HALF_ROUNDING if code.computes_in_half else ROUNDING
    problem = compare(wanted, got, list_tensors("output", specs).infos, tolerance)
    return problem and f"disagrees with it on {problem}"


def _with_last_place_masked(array: Array) -> Array:
    """A module may take a shorter way when nothing is masked, as in most examples."""
    changed = array.copy()
    if array.ndim == 2 and array.shape[1] > 1 and not is_float(array.dtype):
        changed[:, -1] = ~array[:, 0] if array.dtype.kind == "b" else 0
    return changed
