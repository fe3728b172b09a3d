"""What the worker process guards against under default options."""

import logging
import os
import shutil
import signal
import tempfile

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import onnx_models
from support.adapter import rows
from support.crashes import DEADLY, fragile, megabytes, worker_processes
from support.dense_reference import dense_reference
from support.engines import require
from support.onnx_models import node
from support.pools import FOREVER, open_slow, outcomes, quick, until

from asyncnnfw import InferenceError, InputError, ModelError, UnsupportedError, open_session
from asyncnnfw._options import SERVER_RUN_SECONDS

pytestmark = pytest.mark.asyncio


async def test_a_file_gets_a_worker_process_and_a_function_does_not():
    async with open_session(onnx_models.identity()) as session:
        assert session.isolation == "process"
    async with open_session(onnx_models.identity(), isolation="thread") as session:
        assert session.isolation == "thread"
    async with open_session(np.negative, examples=[rows(1, 4)]) as session:
        assert session.isolation == "thread"


@pytest.mark.parametrize("batching", [True, False])
async def test_a_crash_on_an_example_fails_the_open(batching):
    others = worker_processes()
    with pytest.raises(ModelError, match=r"examples\[1\].*SIGFPE"):
        await open_session(fragile(), examples=[quick(1), DEADLY], batching=batching)
    assert worker_processes() == others


async def test_a_request_that_crashes_the_engine_does_so_only_the_first_time():
    async with open_session(fragile(onnx_models.identity(shape=("n", 1)))) as session:
        with pytest.raises(InferenceError, match="SIGFPE"):
            await session.run(DEADLY)
        crashes = session.stats().crashes
        results = await outcomes(session, [DEADLY, quick(1)] * 50)
        assert session.stats().crashes == crashes
    assert all("SIGFPE" in str(error) for error in results[::2])
    assert all(y == quick(1) for (y,) in results[1::2])


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
async def test_endless_runs_on_every_worker_are_ended_and_no_other_fails(engine):
    require(engine)
    endless = [np.full((1, 1), turns, np.float32) for turns in (2e9, 2.1e9)]
    one_turn = np.ones((1, 1), np.float32)
    async with open_slow(False, engine=engine, workers=2, max_run_seconds=1) as session:
        results = await outcomes(session, [*endless, one_turn, one_turn])
    for error in results[:2]:
        assert isinstance(error, InferenceError) and "max_run_seconds, 1 s" in str(error)
    assert [y for (y,) in results[2:]] == [1, 1]


async def test_the_others_in_an_endless_batch_get_their_answers():
    async with open_slow(max_run_seconds=1) as session:
        first, error, last = await outcomes(session, [quick(0), FOREVER, quick(2)])
    assert (first[0], type(error), last[0]) == (quick(0), InferenceError, quick(2))


async def test_a_stopped_worker_process_is_replaced_and_no_request_fails():
    others = worker_processes()
    async with open_slow(workers=2, max_run_seconds=1) as session:
        (child,) = worker_processes() - others
        os.kill(child, signal.SIGSTOP)
        results = await outcomes(session, [quick(i) for i in range(20)])
        assert [y for (y,) in results] == [quick(i) for i in range(20)]
        assert child not in worker_processes()


async def test_a_limit_that_could_not_be_kept_is_refused_unless_it_is_the_servers_default():
    model, function = onnx_models.identity(), {"model": np.negative, "examples": [rows(1, 4)]}
    for options in {"model": model, "isolation": "thread"}, function:
        with pytest.raises(UnsupportedError, match="max_run_seconds needs a worker process"):
            await open_session(**options, max_run_seconds=60)
        async with open_session(**options, max_run_seconds=SERVER_RUN_SECONDS) as session:
            assert session.isolation == "thread"
    for seconds in 0, -1, float("nan"), "1":
        with pytest.raises(InputError, match="max_run_seconds must be"):
            await open_session(model, max_run_seconds=seconds)


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
async def test_the_memory_that_one_large_request_needed_is_given_back(engine):
    require(engine)
    nodes = [node("MatMul", "x w", "a"), node("Softmax", "a", "b"), node("MatMul", "b v", "y")]
    weights = {"w": np.ones((1, 4096), np.float32), "v": np.ones((4096, 1), np.float32)}
    model = onnx_models.build(nodes, {"x": [1, "n", 1]}, {"y": [1, "n", 1]}, weights)
    async with open_session(model, engine=engine, workers=1) as session:
        before = megabytes()
        assert_allclose((await session.run(rows(20_000, 1)[None]))[0], 1, atol=1e-3)  # Over 300 MB.
        await until(lambda: megabytes() < before + 100)
        assert_allclose((await session.run(rows(5, 1)[None]))[0], 1, atol=1e-3)
        assert session.stats().crashes == 0


async def test_a_worker_restarts_after_the_temporary_folder_has_been_cleaned(tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    path, others = onnx_models.save_apart(onnx_models.dense(64), tmp_path / "a"), worker_processes()
    async with open_session(path) as session:
        shutil.rmtree(path.parent)
        for _ in range(2):
            shutil.rmtree(temporary)
            os.kill(*worker_processes() - others, signal.SIGKILL)
            x = rows(3, 64)
            assert_allclose((await session.run(x))[0], dense_reference(x), atol=1e-4)
    assert list(temporary.iterdir()) == []


async def test_only_a_model_with_weight_files_needs_a_temporary_folder(tmp_path, monkeypatch):
    path = onnx_models.save_apart(onnx_models.dense(64), tmp_path / "a")
    monkeypatch.setattr(tempfile, "tempdir", "/proc")  # Not even root can write there.
    async with open_session(onnx_models.dense()) as session:
        await session.run(rows(1, 16))
    with pytest.raises(ModelError, match="set TMPDIR"):
        await open_session(path)


async def test_each_step_of_opening_is_logged_as_it_begins(caplog):
    with caplog.at_level(logging.INFO, "asyncnnfw"):
        await (await open_session(onnx_models.dense())).aclose()
    steps = [message.split()[0] for message in caplog.messages]
    assert steps[:5] == ["Reading", "Loading", "Following", "Trying", "Starting"]
