"""Inputs that a request may leave out, and inputs and outputs of unknown rank."""

import asyncio

import numpy as np
import pytest
from onnx import TensorProto, helper
from support import engines, onnx_models
from support.onnx_models import build, graph, node

from asyncnnfw import BatchPolicy, InputError, ModelError, TensorInfo, open_session

pytestmark = pytest.mark.asyncio
each_isolation = pytest.mark.parametrize("isolation", ["thread", "process"])
X = np.float32([[1, 2, 3, 4]])


def scaled_and_shifted(batch="n"):
    """y = x * gain + bias. `gain` is an initializer of 2, and `bias` has an optional type."""
    shape = [batch, 4]
    kind = helper.make_optional_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, [4]))
    adding = [node("OptionalGetElement", "bias", "b"), node("Add", "scaled b", "sum")]
    branches = {
        "then_branch": graph(adding, {}, {"sum": shape}),
        "else_branch": graph([node("Identity", "scaled", "same")], {}, {"same": shape}),
    }
    nodes = [node("Mul", "x gain", "scaled"), node("OptionalHasElement", "bias", "given")]
    inputs = {"bias": helper.make_value_info("bias", kind), "x": shape, "gain": [1]}
    nodes.append(node("If", "given", "y", **branches))
    return build(nodes, inputs, {"y": shape}, {"gain": np.float32([2])})


@each_isolation
async def test_each_request_gives_the_optional_inputs_that_it_likes(isolation):
    extras = [{}, {}, {"gain": [5]}, {"bias": X[0]}, {"gain": [0], "bias": -X[0]}, {"bias": None}]
    requests = [{"x": X * i} | extras[i % 6] for i in range(60)]
    async with open_session(scaled_and_shifted(), isolation=isolation) as session:
        assert [info.name for info in session.inputs] == ["x"]
        assert session.optional_inputs == (
            TensorInfo(name="bias", shape=(4,), dtype="float32"),
            TensorInfo(name="gain", shape=(1,), dtype="float32"),
        )
        assert session.batching.evidence == "proved"
        results = await asyncio.gather(*map(session.run, requests))
        async with session.stream(requests) as stream:
            results += [outputs async for outputs in stream]
        assert (await session.run(X))[0].tolist() == (2 * X).tolist()
    for request, (y,) in zip(requests * 2, results, strict=True):
        bias = 0 if request.get("bias") is None else request["bias"]
        np.testing.assert_array_equal(y, request["x"] * request.get("gain", 2) + bias)


async def test_a_request_that_overrides_a_constant_is_neither_merged_nor_split():
    """The graph is proved for its own axis. With the caller's, the rows affect each other."""
    inputs = {"x": ["n", 4], "axis": (np.int64, [])}
    model = build([node("CumSum", "x axis", "y")], inputs, {"y": ["n", 4]}, {"axis": 1})
    rows = np.ones((9, 4), np.float32)
    async with open_session(model, batching=BatchPolicy(max_size=4, max_delay=0.02)) as session:
        assert session.batching.enabled
        calls = [session.run({"x": rows[:n], "axis": 0}) for n in (1, 1, 9)]
        for (y,) in await asyncio.gather(*calls):
            np.testing.assert_array_equal(y, rows[: len(y)].cumsum(0))


async def test_an_override_holds_in_a_model_that_is_fixed_at_one_row():
    inputs = {"x": [1, 4], "shape": (np.int64, [3])}
    outputs = {"y": [1, None, None]}
    for default in [1, 2, 2], [1, -1, 2]:
        model = build([node("Reshape", "x shape", "y")], inputs, outputs, {"shape": default})
        async with open_session(model) as session:
            assert (await session.run({"x": X, "shape": [1, 4, 1]}))[0].shape == (1, 4, 1)
            with pytest.raises(InputError, match=r"with an optional input, .* shape \(1, 4\)"):
                await session.run({"x": X.repeat(2, 0), "shape": [1, 4, 1]})


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"x": X, "gian": [1]}, "did you mean 'gain'"),
        ({"x": X, "gain": [1, 2]}, r"'gain' needs shape \(1,\)"),
        ({"x": X, "gain": ["a"]}, "'gain' needs float32 numbers"),
        ({"gain": [1]}, "lacks 'x'"),
        ([X, np.float32([1])], "needs 1 input"),
    ],
)
async def test_optional_inputs_are_checked_like_any_other(request_, message):
    async with open_session(scaled_and_shifted()) as session:
        with pytest.raises(InputError, match=message):
            await session.run(request_)


async def test_a_step_of_a_sequence_may_give_one():
    inputs = {"x": [1, 4], "total": [1, 4], "gain": [1]}
    nodes = [node("Mul", "x gain", "more"), node("Add", "total more", "y")]
    model = build(nodes, inputs, {"y": [1, 4]}, {"gain": np.float32([1])})
    async with open_session(model, state={"y": "total"}) as session, session.sequence() as sequence:
        await sequence.run({"x": X, "gain": [10]})
        async with sequence.stream([X, {"x": X, "gain": [100]}]) as results:
            assert [outputs[0][0, 0] async for outputs in results] == [11, 111]


async def test_a_step_that_was_read_ahead_keeps_its_optional_inputs_across_a_reload():
    def model(*order):
        nodes = [node("Mul", "x gain", "a"), node("Add", "a bias", "b"), node("Add", "b past", "y")]
        inputs = {"x": [1, 4], "past": [1, 4]} | {name: [1] for name in order}
        return build(nodes, inputs, {"y": [1, 4]}, {name: np.float32([1]) for name in order})

    async with open_session(model("gain", "bias"), state={"y": "past"}) as session:
        async with (
            session.sequence() as steps,
            steps.stream([{"x": X, "gain": [10]}] * 3) as results,
        ):
            await anext(results)
            await session.reload(model("bias", "gain"))
            assert [y[0, 1] async for (y,) in results] == [42, 63]


async def test_reload_keeps_the_optional_inputs():
    async with open_session(scaled_and_shifted()) as session:
        with pytest.raises(ModelError, match="same optional inputs"):
            await session.reload(onnx_models.identity())


def softmax_of_any_rank():
    return build([node("Softmax", "x", "y")], {"x": (np.float32, None)}, {"y": (np.float32, None)})


@each_isolation
async def test_an_input_with_no_declared_rank_takes_any(isolation):
    shapes = [(2,), (1, 2), (3, 2, 4), (0, 2)] * 3
    async with open_session(softmax_of_any_rank(), isolation=isolation) as session:
        for info in *session.inputs, *session.outputs:
            assert (info.shape, info.rank, info.num_elements) == (None, None, None)
        assert "no declared rank" in session.batching.reason
        results = await asyncio.gather(*(session.run(np.ones(s, np.float32)) for s in shapes))
        with pytest.raises(InputError, match="up to 8 axes"):
            await session.run(np.ones([1] * 9, np.float32))
    for shape, (y,) in zip(shapes, results, strict=True):
        np.testing.assert_array_equal(y, np.full(shape, 1 / shape[-1], np.float32), strict=True)


async def test_rows_beside_an_input_of_any_rank_are_not_batched():
    inputs = {"x": ["n", 4], "other": (np.float32, None)}
    model = build([node("Add", "x other", "y")], inputs, {"y": ["n", 4]})
    async with open_session(model, batching=BatchPolicy(verify=False)) as session:
        assert not session.batching.enabled


@engines.each(engines.ONNX)
async def test_it_batches_once_it_is_given_a_shape(target):
    async with target.open(softmax_of_any_rank(), input_shapes={"x": (None, 4)}) as session:
        assert session.batching.evidence == "proved"
        assert session.outputs[0].shape == (None, 4)


async def test_an_output_of_unknown_rank_is_told_from_a_scalar():
    nodes = [node("Squeeze", "x", "any"), node("ReduceSum", "x", "sum", keepdims=0)]
    model = build(nodes, {"x": ["n", "m"]}, {"any": (np.float32, None), "sum": []})
    async with open_session(model) as session:
        assert [info.shape for info in session.outputs] == [None, ()]
