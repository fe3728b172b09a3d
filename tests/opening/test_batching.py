"""What verification lets share a batch, and that every caller still gets its lone result."""

import numpy as np
import pytest
from support import onnx_models, tflite_models
from support.dense_reference import dense_reference
from support.onnx_models import build, node
from support.pools import outcomes

from asyncnnfw import BatchPolicy, InferenceError, InputError, open_session

pytestmark = pytest.mark.asyncio
random = np.random.default_rng(0)
CLOSE_LENGTHS = 19, 21  # The pool pads so little whatever it has timed.


def rows(*shape):
    return random.standard_normal(shape, np.float32)


def one_op(op, inputs, outputs, **attributes):
    return build([node(op, "x", "y", **attributes)], {"x": inputs}, {"y": outputs})


def gathering(size, examples=None, **policy):
    """Options under which the next `size` rows all wait for each other."""
    batching = BatchPolicy(max_size=size, max_delay=20, **policy)
    return {"workers": 1, "batching": batching, "examples": examples}


async def assert_lone_results(model, session, requests):
    results = await outcomes(session, requests)
    async with open_session(model, batching=False) as alone:
        for request, result in zip(requests, results, strict=True):
            for got, expected in zip(result, await alone.run(request), strict=True):
                np.testing.assert_allclose(got, expected, atol=1e-4, strict=True)


@pytest.mark.parametrize("engine", ["litert", "onert"])
async def test_a_model_declared_at_one_row_batches(engine):
    requests = rows(8, 1, 16)
    async with open_session(tflite_models.dense(), engine=engine, **gathering(8)) as session:
        assert session.batching.enabled and session.batching.reason is None
        results = await outcomes(session, requests)
        assert session.stats().batches == 1
    np.testing.assert_allclose([y for (y,) in results], dense_reference(requests), atol=1e-4)


DYNAMIC_QUANTIZATION = build(
    [
        node("DynamicQuantizeLinear", "x", "q scale zero"),
        node("DequantizeLinear", "q scale zero", "y"),
    ],
    {"x": ["n", 8]},
    {"y": ["n", 8]},
)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (DYNAMIC_QUANTIZATION, "quantizes dynamically"),
        (one_op("Softmax", ["n", 8], ["n", 8], axis=0), "Softmax ('y') normalizes across the rows"),
        (one_op("LpNormalization", ["n", 8], ["n", 8], axis=0), "LpNormalization"),
        (one_op("Flatten", ["n", 8], [1, "m"], axis=0), "does not carry the batch"),
        (one_op("ReduceMax", ["n", 8], [], keepdims=0), "ReduceMax"),
    ],
    ids=["quantization", "softmax", "norm", "folded", "scalar"],
)
async def test_rows_that_affect_each_other_are_neither_merged_nor_split(model, reason):
    async with open_session(model) as session:
        assert not session.batching.enabled and reason in session.batching.reason
        requests = [rows(n, 8) * n for n in [1, 1, 100, 2] * 8]
        await assert_lone_results(model, session, requests)
        assert session.stats().batches == len(requests)


async def test_the_limit_counts_rows():
    requests = [rows(n, 16) for n in (10, 2, 10, 100)]
    async with open_session(onnx_models.dense(), batching=BatchPolicy(max_size=8)) as session:
        for request, (y,) in zip(requests, await outcomes(session, requests), strict=True):
            np.testing.assert_allclose(y, dense_reference(request), atol=1e-4)
        sizes = session.stats().batch_size
    assert sizes.total == 122 and not any(sizes.counts[sizes.bounds.index(8) + 1 :])


async def test_a_fixed_batch_is_filled_and_the_filler_dropped():
    requests = [rows(n, 16) for n in (1, 1, 1, 8, 19)]
    async with open_session(onnx_models.dense(batch=8)) as session:
        assert session.batching.max_size == 8
        for request, (y,) in zip(requests, await outcomes(session, requests), strict=True):
            np.testing.assert_allclose(y, dense_reference(request), atol=1e-4)


async def test_a_fixed_batch_whose_rows_differ_by_place_takes_only_its_own_shape():
    bias = rows(8, 4)
    model = build([node("Add", "x bias", "y")], {"x": [8, 4]}, {"y": [8, 4]}, {"bias": bias})
    async with open_session(model) as session:
        assert not session.batching.enabled
        np.testing.assert_allclose((await session.run(bias))[0], 2 * bias)
        with pytest.raises(InputError, match="send exactly 8"):
            await session.run(rows(3, 4))


async def test_unbatched_a_model_fixed_at_one_row_runs_many_rows_one_by_one():
    x = rows(5, 16)
    async with open_session(onnx_models.dense(batch=1), batching=False) as session:
        assert not session.batching.enabled
        np.testing.assert_allclose((await session.run(x))[0], dense_reference(x), atol=1e-4)
        assert (session.stats().batches, session.stats().completed) == (5, 1)


async def test_declared_shapes_that_cannot_merge_run_as_they_are():
    model = build([node("Add", "a b", "y")], {"a": ["n", 4], "b": ["m", 4]}, {"y": ["k", 4]})
    async with open_session(model) as session:
        assert session.batching.enabled
        shapes = [(200, 1), (1, 3), (0, 0), (1, 0), (2, 2)] * 4
        await assert_lone_results(model, session, [[rows(n, 4), rows(m, 4)] for n, m in shapes])


async def test_rows_may_differ_between_inputs_unless_the_file_declares_them_equal():
    def towers(a, b):
        nodes = [node("Neg", "a", "y"), node("Neg", "b", "z")]
        return build(nodes, {"a": [a, 4], "b": [b, 4]}, {"y": [a, 4], "z": [b, 4]})

    request = [rows(3, 4), rows(2, 4)]
    async with open_session(towers("n", "m")) as session:
        assert session.batching.enabled
        await assert_lone_results(towers("n", "m"), session, [request] * 8)
    async with open_session(towers("n", "n")) as session:
        with pytest.raises(InputError, match="'a' has 3, 'b' has 2"):
            await session.run(request)


@pytest.mark.parametrize("example", [None, [[5, 900, 30, 7]]])
@pytest.mark.parametrize("dtype", [np.int16, np.int64])
async def test_integer_rows_that_share_a_scale_are_caught(dtype, example):
    nodes = [
        node("Cast", "x", "real", to=1),
        node("Mul", "real minus", "flipped"),
        node("ReduceMax", "flipped", "peak"),
        node("Add", "real peak", "y"),
    ]
    model = build(nodes, {"x": (dtype, ["n", 4])}, {"y": ["n", 4]}, {"minus": np.float32(-1)})
    async with open_session(model, examples=example and [[example]]) as session:
        assert "ReduceMax" in session.batching.reason


@pytest.mark.parametrize(("stride", "pooled"), [(160, False), (160, True), (50_000, False)])
async def test_padding_never_adds_a_frame(stride, pooled):
    nodes = [
        node("Conv", "x w", "frames", strides=[stride], pads=[2, 2]),
        node("ReduceMean", "frames", "y", axes=[2]) if pooled else node("Neg", "frames", "y"),
    ]
    model = build(nodes, {"x": ["n", 1, "t"]}, {"y": ["n", 4, "f"]}, {"w": rows(4, 1, 5)})
    policy = BatchPolicy(pad=0, max_size=2, max_delay=0.01)
    async with open_session(model, workers=1, batching=policy) as session:
        await assert_lone_results(model, session, [rows(1, 1, stride + n) for n in (-1, 1) * 2])


async def test_padding_is_verified_beside_an_input_that_holds_lengths():
    nodes = [node("Sub", "lengths one", "at"), node("GatherElements", "x at", "y", axis=1)]
    inputs = {"x": ["n", "t"], "lengths": (np.int64, ["n", 1])}
    model = build(nodes, inputs, {"y": ["n", 1]}, {"one": np.array(1)})
    options = gathering(2, pad=0, examples=[[rows(1, 20), [[20]]]])
    async with open_session(model, **options) as session:
        assert session.batching.reason is None
        await assert_lone_results(model, session, [[rows(1, n), [[n]]] for n in CLOSE_LENGTHS])


async def test_an_output_of_fixed_size_is_not_taken_for_rows_even_on_trust():
    nodes = [node("Neg", "x", "y"), node("Identity", "anchors", "z")]
    model = build(nodes, {"x": ["n", 2]}, {"y": ["n", 2], "z": [4, 2]}, {"anchors": rows(4, 2)})
    async with open_session(model, **gathering(4, verify=False)) as session:
        await assert_lone_results(model, session, list(rows(4, 1, 2)))


async def test_without_pad_only_equal_shapes_share_a_batch():
    model = one_op("Softmax", ["n", "length"], ["n", "length"])
    async with open_session(model, **gathering(4)) as session:
        await assert_lone_results(model, session, [rows(1, n) for n in (3, 18) * 4])
        assert (session.stats().batches, session.stats().padding_share) == (2, 0)


async def test_padded_results_are_trimmed_to_their_own_lengths():
    model = build(
        [node("Exp", "x", "y"), node("ReduceSum", "x axes", "total")],
        {"x": ["n", "length", 2]},
        {"y": ["n", "length", 2], "total": ["n", 1, 2]},
        {"axes": np.array([1])},
    )
    async with open_session(model, **gathering(2, pad=0)) as session:
        await assert_lone_results(model, session, [rows(1, n, 2) for n in CLOSE_LENGTHS])
        assert session.stats().batches == 1
        assert session.stats().padding_share == 2 / 42


@pytest.mark.parametrize(
    "model",
    [
        one_op("ReduceMean", ["n", "length"], ["n", 1], axes=[1]),
        one_op("ReduceMax", ["n", "length"], ["n", 1], axes=[1]),
        one_op("ReduceMin", ["n", "length"], ["n", 1], axes=[1]),
        build([node("Concat", "x x", "y", axis=1)], {"x": ["n", "length"]}, {"y": ["n", "m"]}),
        build(
            [node("Slice", "x start end one", "y")],
            {"x": ["n", "length"]},
            {"y": ["n", "m"]},
            {"start": np.array([-2]), "end": np.array([2**31]), "one": np.array([1])},
        ),
    ],
    ids=["mean", "max", "min", "doubled", "last two"],
)
async def test_if_only_padding_is_unsafe_equal_shapes_still_batch(model):
    async with open_session(model, **gathering(4, pad=0)) as session:
        assert session.batching.enabled and "padding is off" in session.batching.reason
        await assert_lone_results(model, session, [rows(1, n) - 3 for n in (3, 18) * 4])
        assert (session.stats().batches, session.stats().padding_share) == (2, 0)


async def test_a_pad_value_that_suits_the_model_is_safe():
    model = one_op("ReduceMax", ["n", "length"], ["n", 1], axes=[1])
    async with open_session(model, **gathering(2, pad={"x": -np.inf})) as session:
        await assert_lone_results(model, session, [rows(1, n) - 9 for n in CLOSE_LENGTHS])


async def test_lengths_never_seen_apart_are_not_padded_apart():
    model = build(
        [node("Neg", "a", "y"), node("Neg", "b", "z")],
        {"a": ["n", "p"], "b": ["n", "q"]},
        {"y": ["n", "p"], "z": ["n", "q"]},
    )
    async with open_session(model, workers=1, batching=BatchPolicy(pad=0)) as session:
        lengths = random.integers(0, 5, (100, 2))
        await assert_lone_results(model, session, [[rows(1, p), rows(1, q)] for p, q in lengths])


STATEFUL = build(
    [node("Add", "state x", "next"), node("Mul", "x gain", "y")],
    {"x": ["n", 4], "state": [2, "n", 4], "gain": []},
    {"y": ["n", 4], "next": [2, "n", 4]},
)


async def test_axes_by_name_and_shared_inputs_that_batch_only_when_equal():
    axis = {"state": 1, "next": -2, "gain": None}
    async with open_session(STATEFUL, batching=BatchPolicy(axis=axis)) as session:
        assert not session.batching.enabled and "examples" in session.batching.reason
    example = [rows(1, 4), np.zeros((2, 1, 4)), 2.0]
    async with open_session(STATEFUL, **gathering(4, axis=axis, examples=[example])) as session:
        requests = [[rows(1, 4), rows(2, 1, 4), gain] for gain in (2.0, 3.0) * 4]
        await assert_lone_results(STATEFUL, session, requests)
        assert session.stats().batches == 2


async def test_a_model_that_rejects_made_up_inputs_opens_and_batches_with_examples():
    model = build(
        [node("Sub", "ids offset", "at"), node("Gather", "table at", "y")],
        {"ids": (np.int64, ["n", 3])},
        {"y": ["n", 3]},
        {"offset": np.array(1000), "table": rows(10)},
    )
    async with open_session(model) as session:
        assert not session.batching.enabled and "examples" in session.batching.reason
    good = np.array([[1000, 1004, 1009]])
    async with open_session(model, examples=[good]) as session:
        assert session.batching.enabled


async def test_verify_false_takes_the_model_on_trust():
    async with open_session(DYNAMIC_QUANTIZATION, batching=BatchPolicy(verify=False)) as session:
        assert session.batching.enabled


async def test_an_output_without_the_batch_is_never_split_even_on_trust():
    model = one_op("Flatten", ["n", 8], [1, "m"], axis=0)
    async with open_session(model, **gathering(4, verify=False)) as session:
        await assert_lone_results(model, session, list(rows(4, 1, 8)))


async def test_only_the_request_at_fault_fails_and_no_worker_is_lost():
    async with open_session(onnx_models.embedding(), **gathering(8)) as session:
        for bad in [*range(8)] * 40:
            requests = [np.array([[10**6 if i == bad else i, 1]]) for i in range(8)]
            results = await outcomes(session, requests)
            assert isinstance(results.pop(bad), InferenceError)
            del requests[bad]
            np.testing.assert_array_equal([y for (y,) in results], onnx_models.TABLE[requests])
        stats = session.stats()
    assert (stats.failed, stats.completed, stats.batches) == (320, 320 * 7, 320 * 7)


async def test_max_delay_ends():
    policy = BatchPolicy(max_size=8, max_delay=0.01)
    async with open_session(onnx_models.dense(), batching=policy) as session:
        await session.run(rows(1, 16))
        assert session.stats().queue_time.total >= 0.01
