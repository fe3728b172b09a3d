"""No random graph is proved and yet gives a row another result in a batch.

ASYNCNNFW_GRAPHS=20000 tries that many of each kind.
"""

import collections
import os

import pytest
from support.proofs import (
    Rejected,
    analysis_of,
    as_ir,
    as_ort,
    assert_rows_apart,
    count_apart,
    lift,
    stock,
)
from support.random_onnx import RandomOnnx
from support.random_tflite import RandomTflite

from asyncnnfw import TensorInfo
from asyncnnfw._models.source import read_model
from asyncnnfw._proof.survey import survey

GRAPHS = int(os.environ.get("ASYNCNNFW_GRAPHS", "200"))
pytestmark = pytest.mark.timeout(120 + GRAPHS)


def made_up_rows(declared, axes, random):
    def value(shape, dtype, axis):
        sizes = [1 if i == axis else {"n": 2, "t": 3}.get(n, n) for i, n in enumerate(shape)]
        array = random.standard_normal(sizes)
        return array > 0 if dtype is bool else array.astype(dtype)

    inputs = [(*each, axis) for each, axis in zip(declared, axes, strict=True)]
    shared = [value(*each) for each in inputs]
    return [
        [
            same if each[2] is None else value(*each)
            for each, same in zip(inputs, shared, strict=True)
        ]
        for _ in range(4)
    ]


def rows_and_size(graph, analysis):
    pairs = zip(graph.declared, analysis.input_axes, strict=True)
    sizes = {shape[axis] for (shape, _), axis in pairs if axis is not None}
    size = next((size for size in sizes if isinstance(size, int) and size > 1), None)
    return made_up_rows(graph.declared, analysis.input_axes, graph.values), size


def analysis_of_file(path, declared):
    inputs = [
        TensorInfo(name=name, shape=[None if isinstance(n, str) else n for n in shape], dtype=dtype)
        for name, (dtype, shape) in declared.items()
    ]
    return survey(read_model(path), "", inputs, inputs[:1], {}).analysis


def verdict(kind, seed, fixed, convert=None):
    """With `convert`, the analysis is of another file that is made from the model."""
    graph = kind(seed, fixed)
    model = graph.make()
    try:
        converted = convert and analysis_of_file(convert(model), graph.inputs)
    except Rejected:
        return "not converted"
    analysis = converted or analysis_of(model, may_lift=kind is RandomOnnx)
    if not analysis.proves:
        return "refused" if analysis.fault else "doubted"
    rows, size = rows_and_size(graph, analysis)
    try:
        original = run = stock(model)
        if analysis.edits is not None:
            model = lift(model, analysis)
            if not analysis_of(model, dict(enumerate(analysis.input_axes))).proves:
                return "not lifted"
            run = stock(model)
        assert_rows_apart(run, analysis, rows, size, original)
    except Rejected:
        return "rejected"
    return "proved"


def check_graphs(count, kind, fixed, convert=None):
    verdicts = collections.Counter()
    for seed in range(count):
        try:
            verdicts[verdict(kind, seed, fixed, convert)] += 1
        except AssertionError as error:
            error.add_note(f"The seed is {seed}.")
            raise
    assert min(verdicts["proved"], verdicts["refused"]) > count / 6
    # LiteRT fails on a batch where a reshape spells out one row, which onert would stretch.
    assert verdicts["rejected"] + verdicts["not lifted"] < verdicts["proved"] / 2


@pytest.mark.parametrize("fixed", [None, 1, 2, 3])
@pytest.mark.parametrize("kind", [RandomOnnx, RandomTflite], ids=["onnx", "tflite"])
def test_what_is_proved_keeps_rows_apart(kind, fixed):
    check_graphs(GRAPHS, kind, fixed)


@pytest.mark.parametrize("fixed", [None, 2])
@pytest.mark.parametrize("convert", [as_ort, as_ir])
def test_what_is_proved_after_conversion_keeps_rows_apart(convert, fixed, tmp_path):
    check_graphs(GRAPHS // 2, RandomOnnx, fixed, lambda model: convert(model, tmp_path))


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        (RandomOnnx, "openvino cpu"),
        *((RandomTflite, f"{engine} cpu") for engine in ("litert", "onert", "openvino")),
    ],
)
def test_what_is_proved_for_an_engine_keeps_rows_apart_there(kind, target):
    def cases():
        for seed in range(GRAPHS):
            model = (graph := kind(seed, [None, None, 1, 3][seed % 4])).make()
            if (analysis := analysis_of(model, engine=target)).proves:
                yield seed, model, analysis, *rows_and_size(graph, analysis)

    assert len(count_apart(target, cases())) > GRAPHS / 10
