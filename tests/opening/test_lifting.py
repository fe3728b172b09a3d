"""ONNX files that are fixed at one row, and batch all the same."""

from dataclasses import replace

import numpy as np
import pytest
from support import engines, onnx_models
from support.needs import corpus
from support.onnx_models import build, graph, node
from support.pools import gathering
from support.proofs import assert_stock_results

from asyncnnfw import open_session
from asyncnnfw._models.source import private_copy

pytestmark = pytest.mark.asyncio
random = np.random.default_rng(0)


def rows(*shape):
    return random.standard_normal(shape, np.float32)


def fixed(nodes, result, **constants):
    return build(nodes, {"x": [1, 2, 6]}, {"y": result}, constants)


def reshaped(*target, result):
    return fixed([node("Reshape", "x target", "y")], result, target=target)


LIFTED = {
    "a spelled-out 1": reshaped(1, 12, result=[1, 12]),
    "a 1 beside -1": reshaped(1, -1, result=[1, 12]),
    "heads folded into the batch": fixed(
        [
            node("Reshape", "x heads", "h"),
            node("Softmax", "h", "s"),
            node("Reshape", "s back", "y"),
        ],
        [1, 2, 6],
        heads=[4, 3],
        back=[1, 2, 6],
    ),
    "a class token": fixed(
        [node("Concat", "token x token", "y", axis=1)], [1, 4, 6], token=rows(1, 1, 6)
    ),
    "a slice that ends at 1": fixed(
        [node("Slice", "x starts ends", "y")], [1, 1, 6], starts=[0, 0], ends=[1, 1]
    ),
}


@engines.each(engines.ONNX)
@pytest.mark.parametrize("model", LIFTED.values(), ids=LIFTED)
async def test_lifted_rows_share_a_batch_and_the_declared_shapes_stay(target, model):
    async with target.open(model, **gathering(4)) as session:
        await assert_stock_results(session, model, list(rows(4, 1, 2, 6)))
        assert (session.batching.evidence, session.stats().batches) == ("proved", 1)
        assert session.inputs[0].shape == (1, 2, 6) and session.outputs[0].shape[0] == 1


async def test_mnist_batches():
    path = corpus("models", "mnist.onnx")
    async with open_session(path, **gathering(4)) as session:
        await assert_stock_results(session, path.read_bytes(), list(rows(4, 1, 1, 28, 28)))
        assert (session.batching.evidence, session.stats().batches) == ("proved", 1)


@engines.each(engines.ONNX)
async def test_weights_in_another_file_come_along(target, tmp_path):
    model = onnx_models.dense(width=64, batch=1)
    async with target.open(
        onnx_models.save_apart(model, tmp_path / "m"), **gathering(4)
    ) as session:
        await assert_stock_results(session, model, list(rows(4, 1, 64)))
        assert (session.batching.evidence, session.stats().batches) == ("proved", 1)


async def assert_runs_row_by_row(model, reason):
    async with open_session(model) as session:
        assert not session.batching.enabled and reason in session.batching.reason
        await assert_stock_results(session, model, list(x := rows(3, 1, 2, 6)))
        each = [(await session.run(row))[0] for row in x]
        np.testing.assert_array_equal((await session.run(x[:, 0]))[0], np.concatenate(each))


async def test_a_step_over_the_whole_tensor_is_not_lifted():
    nodes = [node("ReduceMax", "x", "top"), node("Sub", "x top", "y")]
    await assert_runs_row_by_row(fixed(nodes, [1, 2, 6]), "ReduceMax ('top') reduces across")


async def test_a_1_that_is_spelled_out_in_a_branch_is_not_lifted():
    body = graph([node("Reshape", "x target", "flat")], {}, {"flat": [1, 12]})
    nodes = [node("If", "yes", "y", then_branch=body, else_branch=body)]
    await assert_runs_row_by_row(fixed(nodes, [1, 12], yes=True, target=[1, 12]), "Reshape")


@pytest.mark.parametrize(
    ("copy", "reason"),
    [
        (b"\x08\x08\x3a\x00", "makes the engine fail"),
        (LIFTED["a spelled-out 1"], "cannot run a batch"),
        (
            build(
                [node("Flatten", "x", "f"), node("Neg", "f", "y")],
                {"x": ["n", 2, 6]},
                {"y": ["n", 12]},
            ),
            "changes output 'y'",
        ),
    ],
    ids=["does not load", "is still fixed", "has other results"],
)
async def test_a_copy_that_is_not_as_good_as_the_original_is_abandoned(copy, reason, monkeypatch):
    def lift(source, *_):
        return replace(source, blob=private_copy([copy], "onnx"))

    monkeypatch.setattr("asyncnnfw._opening.open.lift", lift)
    await assert_runs_row_by_row(LIFTED["a spelled-out 1"], "the model is fixed at one row, and")
    async with open_session(LIFTED["a spelled-out 1"]) as session:
        assert reason in session.batching.reason
