"""TFLite's rules, one operator at a time, against each engine that reads the format."""

import itertools

import numpy as np
import pytest
from support.proofs import analysis_of, count_apart
from support.tflite_cases import CASES, normal
from support.tflite_models import Graph, build, hybrid


@pytest.mark.parametrize(
    ("target", "least", "departures"),
    [
        ("litert cpu", 95, ""),
        ("litert gpu", 70, "MIRROR_PAD PAD PADV2"),
        ("onert cpu", 65, "FULLY_CONNECTED GATHER SELECT SPLIT_V"),
        ("openvino cpu", 90, ""),
        ("armnn cpu", 25, ""),
    ],
)
def test_where_a_rule_keeps_rows_apart_the_engine_does(target, least, departures):
    def analysis(case):
        return analysis_of(case.model, dict.fromkeys(range(len(case.inputs)), 0), engine=target)

    size = 3 if target == "armnn cpu" else None  # It runs only the shapes that a file stores.
    cases = [
        ((c.kind, i), c.stored_for_three_rows if size else c.model, analysis(c), c.rows(), size)
        for i, c in enumerate(CASES)
    ]
    assert {case[0][0] for case in cases if not case[2].proves} == set(departures.split())
    ran = count_apart(target, (case for case in cases if case[2].proves))
    assert len({kind for kind, _ in ran}) > least


@pytest.mark.parametrize("target", ["litert cpu", "litert gpu", "onert cpu", "openvino cpu"])
def test_an_operator_that_quantizes_as_it_runs_has_a_scale_for_each_row(target):
    kinds = {"BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"}
    cases = []
    for (i, case), *form in itertools.product(enumerate(CASES), (False, True), (False, True)):
        if case.kind in kinds and len(case.inputs) == 1:
            analysis = analysis_of(model := hybrid(case.model, *form), {0: 0}, engine=target)
            rows = [[x * 30.0**k for x in row] for k, row in enumerate(case.rows())]
            cases += [((case.kind, i, *form), model, analysis, rows, None)] * analysis.proves
    ran = {kind for kind, *_ in count_apart(target, cases)}
    assert ran == kinds if target == "litert cpu" else "FULLY_CONNECTED" in ran


@pytest.mark.parametrize("per_channel", [False, True])
def test_so_does_a_transposed_convolution(per_channel):
    graph = Graph()
    x, y = graph.input("x", (None, 4, 4, 4)), graph.output("y", (None, 4, 4, 4))
    graph.op("SHAPE", [x], [shape := graph.tensor((4,), np.int32)], "ShapeOptions", outType=2)
    operands = [shape, graph.constant(normal(4, 3, 3, 4)), x]
    graph.op("TRANSPOSE_CONV", operands, [y], "TransposeConvOptions", strideW=1, strideH=1)
    analysis = analysis_of(model := hybrid(build(graph), per_channel))
    rows = [[normal(1, 4, 4, 4) * 30.0**k] for k in range(4)]
    assert analysis.proves and count_apart("litert cpu", [("it", model, analysis, rows, None)])
