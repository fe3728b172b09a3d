"""The rules, against ONNX's own test cases for its operators.

ASYNCNNFW_CASES=500 gives the slower engines up to that many of each operator's cases.
"""

import collections
import contextlib
import itertools
import os
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case import node as onnx_cases
from support.proofs import Rejected, analysis_of, assert_rows_apart, count_apart, stock

from asyncnnfw._models.readers import onnx as reader
from asyncnnfw._proof.follow import Follower
from asyncnnfw._proof.rules.onnx import RULES

EACH = int(os.environ.get("ASYNCNNFW_CASES", "2"))


@pytest.fixture(scope="module")
def cases():
    """Those whose inputs and outputs are plain arrays."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        every = onnx_cases.collect_testcases(None)

    def is_plain(value):
        return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiub"

    return [case for case in every if all(map(is_plain, itertools.chain(*case.data_sets[0])))]


def with_constants(case, kept):
    """The case's model, in which all inputs but those `kept` have become initializers."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.ir_version = min(model.ir_version, 10)
    for i, array in reversed(list(enumerate(case.data_sets[0][0]))):
        if i not in kept:
            name = model.graph.input.pop(i).name
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model.SerializeToString()


def test_the_shapes_and_numbers_that_rules_give_are_right(cases):
    wrong, checked = [], 0
    for case in cases:
        model = reader.read(memoryview(with_constants(case, ())))
        (values,) = Follower(model, RULES, 10_000).follow([])
        for value, expected in zip(values, case.data_sets[0][1], strict=True):
            if value.doubt:
                continue
            checked += 1
            pairs = list(itertools.zip_longest(value.shape, expected.shape))
            if value.numbers is not None:
                pairs += itertools.zip_longest(value.numbers.flat, expected.flatten().tolist())
            if any(b is None or (a != b and not isinstance(a, tuple)) for a, b in pairs):
                wrong.append((case.name, value.shape, expected.shape))
    assert not wrong and checked > len(cases) * 0.8


def ways_to_batch(inputs):
    """Each axis of each input, alone and with the like axes of other inputs."""
    ways = []
    for i, x in enumerate(inputs):
        for axis, size in enumerate(x.shape):
            ways.append({i: axis})
            for from_end in False, True:
                places = {k: axis + from_end * (y.ndim - x.ndim) for k, y in enumerate(inputs)}
                ways.append(
                    {
                        k: at
                        for k, at in places.items()
                        if at >= 0 and inputs[k].shape[at:][:1] == (size,)
                    }
                )
    unique = dict.fromkeys(tuple(way.items()) for way in ways)
    return [dict(way) for way in unique if inputs[way[0][0]].shape[way[0][1]] > 1]


def proved(cases, target=""):
    """Each way to batch a case of one operator that the rules allow."""
    for case in (case for case in cases if len(case.model.graph.node) == 1):
        inputs = case.data_sets[0][0]
        for axes in ways_to_batch(inputs):
            model = with_constants(case, axes)
            analysis = analysis_of(model, dict(enumerate(axes.values())), engine=target)
            if analysis.proves:
                (size,) = {inputs[i].shape[axis] for i, axis in axes.items()}
                rows = [[inputs[i].take([k], at) for i, at in axes.items()] for k in range(size)]
                yield (case.model.graph.node[0].op_type, case.name), model, analysis, rows[:4], size


def test_where_a_rule_keeps_rows_apart_the_engine_does(cases):
    wrong, checked = [], set()
    for name, model, analysis, rows, size in proved(cases):
        try:
            with contextlib.suppress(Rejected):  # ONNX Runtime lacks some types and operators.
                assert_rows_apart(stock(model), analysis, rows, size)
                checked.add(name[0])
        except AssertionError:
            wrong.append(name)
    assert not wrong and len(checked) > 120


@pytest.mark.timeout(120 + 2 * EACH)
@pytest.mark.parametrize(("target", "least"), [("openvino cpu", 100), ("onnxruntime gpu", 45)])
def test_the_other_engines_do_too(cases, target, least):
    by_kind = collections.defaultdict(list)
    for case in proved(cases, target):
        by_kind[case[0][0]].append(case)
    chosen = (case for own in by_kind.values() for case in own[:: -(-len(own) // EACH)])
    assert len({kind for kind, _ in count_apart(target, chosen)}) > least
