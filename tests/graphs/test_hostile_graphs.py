"""A hostile or damaged graph ends in a ModelError or in a session, and never in a hang."""

import contextlib
import random

import numpy as np
import onnx
import pytest
from onnx import helper
from support.onnx_models import build, graph, node
from support.proofs import analysis_of
from support.random_onnx import RandomOnnx
from support.random_tflite import RandomTflite

import asyncnnfw
from asyncnnfw._models.source import read_model
from asyncnnfw._proof.survey import survey

X, Y = {"x": ["n", 4]}, {"y": ["n", 4]}


def with_functions(bodies):
    """The main graph calls f0. Each body goes from "a" to "b"."""
    model = onnx.load_from_string(build([call(0, "x", "y")], X, Y))
    model.opset_import.append(helper.make_opsetid("own", 1))
    for i, body in enumerate(bodies):
        model.functions.append(
            helper.make_function("own", f"f{i}", ["a"], ["b"], body, model.opset_import)
        )
    return model.SerializeToString()


def call(number, source, result):
    return node(f"f{number}", source, result, domain="own")


def doubling_calls(depth):
    bodies = [[call(i + 1, "a", "t"), call(i + 1, "t", "b")] for i in range(depth)]
    return with_functions([*bodies, [node("Neg", "a", "b")]])


def nested_loops(depth):
    inner = [node("Neg", f"v{depth}", f"w{depth}")]
    for i in range(depth, 0, -1):
        inputs = {f"turn{i}": (np.int64, []), f"more{i}": (bool, []), f"v{i}": ["n", None]}
        nodes = [
            *inner,
            node("Concat", f"w{i} w{i}", f"grown{i}", axis=1),
            node("Not", f"more{i}", f"again{i}"),
        ]
        body = graph(nodes, inputs, {f"again{i}": (bool, []), f"grown{i}": ["n", None]})
        inner = [node("Loop", f"none yes v{i - 1}", f"w{i - 1}", body=body)]
    return build(inner, {"v0": ["n", 4]}, {"w0": ["n", None]}, {"none": 0, "yes": True})


def parting_branches(count):
    """Each pair of branches leaves the rows on different axes, so the paths double."""

    def choice(i):
        a, b = (
            graph([node(kind, "x", f"{kind}{i}")], {}, {f"{kind}{i}": [None, None]})
            for kind in ("Neg", "Transpose")
        )
        return node("If", "flag", f"z{i}", then_branch=a, else_branch=b)

    return build([*map(choice, range(count)), node("Neg", "x", "y")], X | {"flag": (bool, [])}, Y)


def squared(start, count):
    nodes = [node("Mul", f"s{i} s{i}", f"s{i + 1}") for i in range(count)]
    return with_unused(start, *nodes, node("Expand", f"x s{count}", "r"), three=[3])


def with_unused(*nodes, **constants):
    return build([*nodes, node("Softmax", "x", "y", axis=0)], X, Y, constants)


TOO_COMPLEX = {
    "a recursive function": with_functions([[call(0, "a", "b")]]),
    "two recursive functions": with_functions([[call(1, "a", "b")], [call(0, "a", "b")]]),
    "doubling calls": doubling_calls(30),
    "a long chain of calls": with_functions(
        [*([call(i + 1, "a", "b")] for i in range(2000)), [node("Neg", "a", "b")]]
    ),
    "nested loops": nested_loops(25),
    "parting branches": parting_branches(40),
}
HUGE = 2**62
EXTREME = {
    "a size squared": squared(node("Shape", "x", "s0"), 300),
    "a number squared": squared(node("Neg", "three", "s0"), 300),
    "a huge range": with_unused(node("Range", "zero huge one", "r"), zero=-HUGE, huge=HUGE, one=1),
    "a huge fill": with_unused(
        node("ConstantOfShape", "huge", "r", value=onnx.numpy_helper.from_array(np.ones(1))),
        huge=[HUGE, 0, HUGE],
    ),
    "a negative fill": with_unused(
        node("ConstantOfShape", "huge", "r", value=onnx.numpy_helper.from_array(np.ones(1))),
        huge=[-HUGE, -HUGE],
    ),
    "a huge tile": with_unused(
        node("Tile", "none huge", "r"), none=np.zeros((0, 1), int), huge=[HUGE, 2]
    ),
    "a huge slice": with_unused(
        node("Expand", "one huge", "e"), node("Slice", "e one huge", "r"), one=[1], huge=[HUGE]
    ),
    "huge axes": with_unused(node("Unsqueeze", "x huge", "r"), huge=[HUGE]),
    "many axes": with_unused(node("Unsqueeze", "x", "r", axes=list(range(50_000)))),
    "many operands": with_unused(node("Concat", "x " * 50_000, "r", axis=1)),
    "many sizes": with_unused(node("Shape", "x", "s"), node("Max", "s " * 5000, "r")),
    "many results": with_unused(node("Split", "x", " ".join(map(str, range(20_000))), axis=1)),
    "a long equation": with_unused(node("Einsum", "x", "r", equation="a" * 100_000)),
    "a huge window": with_unused(
        node("Unsqueeze", "x one", "e"),
        node("MaxPool", "e", "r", kernel_shape=[HUGE], strides=[0]),
        one=[1],
    ),
}
CYCLE = build([node("Add", "x b", "a"), node("Neg", "a", "b"), node("Neg", "b", "y")], X, Y)


@pytest.mark.parametrize("model", TOO_COMPLEX.values(), ids=TOO_COMPLEX)
def test_the_analysis_gives_up_on_endless_work(model):
    assert "too much" in analysis_of(model).fault.text


@pytest.mark.parametrize("model", EXTREME.values(), ids=EXTREME)
def test_the_analysis_does_no_work_in_step_with_a_number_in_the_file(model):
    assert not analysis_of(model).proves


@pytest.mark.asyncio
@pytest.mark.parametrize(
    "name", ["a cycle", *(name for name in TOO_COMPLEX if name != "doubling calls")]
)
async def test_such_a_model_is_refused_or_unbatched(name):
    with contextlib.suppress(asyncnnfw.ModelError):
        async with asyncnnfw.open_session(TOO_COMPLEX.get(name, CYCLE)) as session:
            assert not session.batching.enabled


@pytest.mark.parametrize("kind", [RandomOnnx, RandomTflite], ids=["onnx", "tflite"])
def test_a_damaged_file_is_surveyed_without_an_error(kind):
    """The survey comes after an engine has loaded the file. Here none stands in its way."""
    unread = 0
    for seed in range(200):
        made, chance = kind(seed, None), random.Random(seed)
        data = bytearray(made.make())
        for _ in range(chance.choice([1, 2, 8])):
            data[chance.randrange(8, len(data))] = chance.choice(
                [0, 1, 127, 255, chance.randrange(256)]
            )
        inputs = [
            asyncnnfw.TensorInfo(
                shape=[None if isinstance(n, str) else n for n in shape], dtype=dtype
            )
            for shape, dtype in made.declared
        ]
        found = survey(read_model(data), "", inputs, inputs[:1], {})
        unread += "cannot be read" in (found.analysis.doubt or "")
    assert 0 < unread < 200
