"""Sequences and functions, as every protocol sees them."""

import asyncio

import anyio
import numpy as np
import pytest
from support import onnx_models, tflite_models

from asyncnnfw import (
    DeadlineError,
    InferenceError,
    InputError,
    QueueFullError,
    TensorInfo,
    open_session,
)
from asyncnnfw.serve import _sequences
from asyncnnfw.serve._errors import NotFoundError, NotReadyError
from asyncnnfw.serve._functions import Function
from asyncnnfw.serve._repository import Repository
from asyncnnfw.serve._sequences import SequenceStep, step_of

pytestmark = pytest.mark.anyio


@pytest.fixture
async def adder():
    async with open_session(onnx_models.add(("n", 1)), state={"y": "a"}) as session:
        yield session


async def add(model, sequence_id, value, start=False, end=False, **more):
    inputs = {"b": np.float32([[value]]), **more}
    return (await model.run(inputs, None, 0, SequenceStep(sequence_id, start, end)))["y"].item()


async def test_each_sequence_has_its_own_state_from_its_start_to_its_end(adder):
    model = Repository({"sum": adder}).model("sum")
    assert await add(model, 1, 1, start=True) == 1
    assert await add(model, "1", 10, start=True, a=np.float32([[100]])) == 110
    assert [await add(model, 1, 2), await add(model, "1", 20, end=True)] == [3, 130]
    with pytest.raises(InputError, match="sequence '1' is not open"):
        await add(model, "1", 1)
    assert await add(model, 1, 5, start=True, end=True) == 5
    assert model.sequences.count() == 0


async def test_a_step_that_fails_changes_nothing(adder):
    model = Repository({"sum": adder}).model("sum")
    with pytest.raises(InputError, match="no input 'c'"):
        await add(model, 1, 1, start=True, c=0)
    assert model.sequences.count() == 0
    await add(model, 1, 1, start=True)
    for flags in {"end": True}, {"start": True}:
        with pytest.raises(InputError, match="no input 'c'"):
            await add(model, 1, 7, c=0, **flags)
    assert await add(model, 1, 2, end=True) == 3


async def test_steps_that_overlap_run_in_the_order_of_their_arrival(adder):
    model, totals = Repository({"sum": adder}).model("sum"), {}

    async def step(number, *, task_status):
        task_status.started()
        totals[number] = await add(model, 1, number, start=number == 1, end=number == 20)

    async with anyio.create_task_group() as tasks:
        for number in range(1, 21):
            await tasks.start(step, number)
    assert totals == {n: n * (n + 1) / 2 for n in range(1, 21)}


async def test_sequences_are_bounded_and_idle_ones_make_room(adder, monkeypatch):
    now = 0
    monkeypatch.setattr(_sequences, "monotonic", lambda: now)
    repository = Repository({"sum": adder}, max_sequences=2, sequence_idle_seconds=10)
    model = repository.model("sum")
    await add(model, 1, 1, start=True)
    await add(model, 2, 1, start=True)
    with pytest.raises(QueueFullError, match="limit of 2 open sequences"):
        await add(model, 3, 1, start=True)
    now = 9
    await add(model, 1, 1)
    now = 11
    assert repository.registry.get_sample_value("asyncnnfw_open_sequences", {"model": "sum"}) == 1
    assert [await add(model, 3, 1, start=True), await add(model, 1, 1)] == [1, 3]
    with pytest.raises(InputError, match="idle for 10 s"):
        await add(model, 2, 1)


async def test_hidden_state_is_carried_and_a_model_without_state_refuses_sequences():
    async with (
        open_session(tflite_models.hidden_variable()) as hidden,
        open_session(onnx_models.identity()) as plain,
        hidden.sequence() as reference,
    ):
        repository = Repository({"hidden": hidden, "plain": plain})
        x = {hidden.inputs[0].name: np.ones(hidden.inputs[0].shape, np.float32)}
        for start in True, False, False:
            outputs = await repository.model("hidden").run(
                x, None, 0, SequenceStep(1, start, False)
            )
            np.testing.assert_array_equal(outputs[0], (await reference.run(x))[0])
        assert (outputs[0] != (await repository.model("hidden").run(x, None, 0))[0]).any()
        with pytest.raises(InputError, match="carries no state"):
            await repository.model("plain").run(x, None, 0, SequenceStep(1, True, False))


@pytest.mark.parametrize(
    "parameters",
    [(-1, None, None), (2**64, 0, 0), (1.5, None, None), ("x" * 129, True, None), (0, True, None)],
)
def test_bad_sequence_parameters_are_refused(parameters):
    with pytest.raises(InputError, match="sequence_"):
        step_of(*parameters)


async def test_names_versions_and_readiness(adder):
    served = {}
    repository = Repository(served)
    repository.loading.append("sum")
    assert not repository.ready and not repository.is_ready("sum")
    assert repository.index() == [("sum", False, "loading")]
    with pytest.raises(NotReadyError):
        repository.model("sum")
    served["sum"] = adder
    assert repository.ready and repository.model("sum", "1") is repository.model("sum")
    for wrong in ("sum", "2"), ("x" * 10**6,):
        with pytest.raises(NotFoundError, match=r"^.{1,300}$"):
            repository.model(*wrong)
    await adder.aclose()
    assert not repository.ready and repository.index() == [("sum", False, "closed")]


def function(handler, **options):
    inputs = [TensorInfo(name="data", shape=[None], dtype="BYTES")]
    outputs = [TensorInfo(name="size", shape=[None], dtype="INT32")]
    return Repository({"f": Function("f", handler, inputs, outputs, {}, **options)}).model("f")


DATA = {"data": np.array(["é", b"\xff\xd8\0"], object)}


async def test_a_function_gets_bytes_and_its_result_gets_the_declared_type():
    async def sizes(inputs, models):
        assert inputs["data"].tolist() == ["é".encode(), b"\xff\xd8\0"]
        return {"size": list(map(len, inputs["data"])), "undeclared": None}

    outputs = await function(sizes).run(DATA, None, 0)
    np.testing.assert_array_equal(outputs["size"], np.int32([2, 3]), strict=True)
    for wrong in {}, {"data": np.zeros(1)}, {"data": DATA["data"][None]}, DATA | {"more": 1}:
        with pytest.raises(InputError):
            await function(sizes).run(wrong, None, 0)


@pytest.mark.parametrize(
    ("outcome", "kind", "message"),
    [
        (InputError("not a JPEG"), InputError, "^not a JPEG$"),
        (ExceptionGroup("", [QueueFullError("full")]), QueueFullError, "^full$"),
        (KeyError("a secret"), InferenceError, "raised KeyError; see the server's log$"),
        (SystemExit(), InferenceError, "raised SystemExit"),
        ([1], InferenceError, "must be a mapping"),
        ({}, InferenceError, r"lacks \['size'\]"),
        ({"size": [0.5]}, InferenceError, "output 'size' needs int32"),
        ({"size": [[1]]}, InferenceError, "output 'size' needs shape"),
    ],
)
async def test_what_a_function_does_wrong_fails_its_request(outcome, kind, message):
    async def handler(inputs, models):
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    with pytest.raises(kind, match=message):
        await function(handler).run(DATA, None, 0)


async def test_calls_of_a_function_are_bounded_and_have_deadlines():
    async def reenter(inputs, models):
        with pytest.raises(QueueFullError):
            await model.run(DATA, None, 0)
        await anyio.sleep_forever()

    model = function(reenter, max_calls=1)
    for _ in range(2):
        with pytest.raises(DeadlineError):
            await model.run(DATA, 0.001, 0)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_function_fails_if_what_it_awaits_is_cancelled_by_another():
    shared = asyncio.get_running_loop().create_future()

    async def wait(inputs, models):
        await shared

    first, second = (asyncio.create_task(function(wait).run(DATA, None, 0)) for _ in range(2))
    await anyio.wait_all_tasks_blocked()
    first.cancel()  # Its client has left.
    await asyncio.wait([first, second])
    assert first.cancelled()
    with pytest.raises(InferenceError, match="raised CancelledError"):
        second.result()
