"""Sessions whose engine runs in a worker process. tests/native has the races."""

import asyncio
import ctypes
import os
import select
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

import anyio
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import onnx_models, tflite_models
from support.adapter import in_new_process, rows
from support.crashes import DEADLY, fragile, worker_processes
from support.dense_reference import dense_reference
from support.engines import each, require
from support.needs import ROOT
from support.onnx_models import node
from support.pools import outcomes, quick, until, worker_held

from asyncnnfw import (
    DeadlineError,
    InferenceError,
    InputError,
    ModelError,
    UnsupportedError,
    open_session,
)
from asyncnnfw._opening import host


def isolated(model, **options):
    return open_session(model, isolation="process", **{"workers": 2, **options})


@pytest.mark.asyncio
@each()
async def test_every_engine_serves_from_one_process_that_goes_at_close(target):
    requests, others = [rows(1 + i % 3, 16) for i in range(40)], worker_processes()
    async with target.open(target.models.dense(), isolation="process", workers=3) as session:
        assert len(worker_processes() - others) == 1
        for x, (y,) in zip(requests, await outcomes(session, requests), strict=True):
            assert_allclose(y, dense_reference(x), atol=1e-4)
    assert worker_processes() == others and session.stats().crashes == 0


def test_the_engine_is_never_loaded_in_the_callers_process():
    in_new_process(
        """
        import asyncio, asyncnnfw
        from support import onnx_models
        async def main():
            async with asyncnnfw.open_session(onnx_models.dense(), isolation="process") as session:
                await session.run(rows(1, 16))
                assert "libonnxruntime" not in open("/proc/self/maps").read()
        asyncio.run(main())
        """
    )


@pytest.mark.anyio
async def test_only_the_requests_that_kill_the_engine_fail():
    requests = [DEADLY if i in (17, 60, 61) else quick(i) for i in range(100)]
    async with isolated(fragile(onnx_models.identity(shape=("n", 1)))) as session:
        assert session.batching.enabled
        results = await outcomes(session, requests)
    for request, result in zip(requests, results, strict=True):
        if request is DEADLY:
            assert isinstance(result, InferenceError) and "SIGFPE" in str(result)
        else:
            assert result[0] == request
    stats = session.stats()
    # A request that is known to crash the engine is refused without a run, so one crash may do.
    assert (stats.completed, stats.failed) == (97, 3) and stats.crashes >= 1


@pytest.mark.asyncio
async def test_a_run_on_another_worker_is_repeated_and_not_blamed():
    long = np.full((1, 1), 2e5, np.float32)
    async with isolated(fragile(), batching=False) as session:
        innocent = asyncio.create_task(session.run(long))
        await until(lambda: session.stats().queue_time.count == 1)
        with pytest.raises(InferenceError, match="SIGFPE"):
            await session.run(DEADLY)
        assert (await innocent)[0] == long


@pytest.mark.asyncio
async def test_a_stream_gets_the_error_in_its_place():
    async with isolated(fragile()) as session:
        source = [quick(0), DEADLY, quick(2)]
        async with session.stream(source, return_exceptions=True) as results:
            first, second, third = [result async for result in results]
    assert (first[0], type(second), third[0]) == (quick(0), InferenceError, quick(2))


@pytest.mark.asyncio
async def test_sequences_keep_their_state():
    shapes = {"x": ["n", 1], "total": ["n", 1]}
    adder = onnx_models.build([node("Add", "x total", "y")], shapes, {"y": ["n", 1]})
    async with isolated(fragile(adder), state={"y": "total"}) as session:
        async with session.sequence() as one, session.sequence() as other:
            for sequence in one, other:
                await sequence.run(np.full((1, 1), 3.0))
            with pytest.raises(InferenceError):
                await one.run(DEADLY)
            for sequence in one, other:
                assert (await sequence.run(np.ones((1, 1))))[0] == 4


@pytest.mark.asyncio
async def test_a_kill_from_outside_fails_no_request_and_is_counted_across_a_reload():
    others = worker_processes()
    async with isolated(onnx_models.slow()) as session:
        for count in (1, 2):
            (child,) = worker_processes() - others
            os.kill(child, signal.SIGKILL)
            assert (await session.run(quick(1)))[0] == quick(1)
            assert session.stats().crashes == count
            await session.reload(onnx_models.slow())
        assert len(worker_processes() - others) == 1


@pytest.mark.asyncio
async def test_an_engine_that_can_be_stopped_is_not_killed():
    async with isolated(onnx_models.slow(), workers=1) as session:
        async with worker_held(session):
            pass
        assert (await session.run(quick(1)))[0] == quick(1)
        assert session.stats().crashes == 0


@pytest.mark.asyncio
async def test_a_run_that_outlasts_its_caller_is_ended(monkeypatch):
    require("openvino")
    monkeypatch.setattr(host, "_GRACE_SECONDS", 0.1)
    one_turn = np.ones((1, 1), np.float32)  # OpenVINO reads a negative count as no limit.
    options = {"engine": "openvino", "workers": 1, "batching": False}
    async with isolated(onnx_models.slow(), **options) as session:
        with pytest.raises(DeadlineError):
            await session.run(np.full((1, 1), 2e9, np.float32), timeout=0.3)
        with anyio.fail_after(15):
            assert (await session.run(one_turn))[0] == 1
        assert session.stats().crashes == 1


@pytest.mark.asyncio
async def test_float_io_works_as_it_does_in_a_thread():
    x, results = rows(3, 4) / 8, []
    for isolation in "thread", "process":
        options = {"float_io": True, "isolation": isolation}
        async with open_session(tflite_models.quantized(), **options) as session:
            results.append((session.inputs, (await session.run(x))[0].tolist()))
    assert results[0] == results[1]


@pytest.mark.asyncio
async def test_a_slow_load_is_not_called_corrupt(monkeypatch):
    monkeypatch.setattr("asyncnnfw._opening.host._LEAST_SECONDS", 0)
    model = onnx_models.identity()
    with pytest.raises(ModelError, match=r"still loading.*isolation='thread'") as caught:
        await open_session(model, engine="onnxruntime")
    assert "corrupt" not in str(caught.value)
    async with open_session(model, isolation="thread") as session:
        await session.run(rows(1, 4))


@pytest.mark.asyncio
async def test_a_process_that_cannot_start_is_unsupported(monkeypatch, tmp_path):
    monkeypatch.setattr("importlib.resources.files", lambda package: tmp_path)
    with pytest.raises(
        UnsupportedError, match=r"cannot start a worker process.*isolation='thread'"
    ):
        await open_session(onnx_models.identity())


@pytest.mark.asyncio
async def test_isolation_is_checked():
    with pytest.raises(InputError, match="'auto', 'process' or 'thread'"):
        await open_session(onnx_models.identity(), isolation=True)


def pidfd_open(pid):
    """A Python that was built on an old system, as conda's are, lacks `os.pidfd_open`."""
    if (pidfd := ctypes.CDLL(None, use_errno=True).syscall(434, pid, 0)) < 0:
        raise OSError(ctypes.get_errno(), "pidfd_open failed")
    return pidfd


def ends(pidfd):
    with os.fdopen(pidfd, "rb") as process:
        return select.select([process], [], [], 30)[0]


PARENT = """
    import asyncio, os, sys, asyncnnfw
    from support.pools import FOREVER, open_slow, until
    async def main():
        session = await open_slow(isolation="process")
        running = asyncio.create_task(session.run(FOREVER))
        await until(lambda: session.stats().queue_time.count)
        if not os.fork():  # It holds every descriptor, and outlives the parent.
            sys.stdin.read()
            os._exit(0)
        print(flush=True)
        await running
    asyncio.run(main())
"""


def test_the_child_goes_with_a_killed_parent_that_has_forked():
    command = [sys.executable, "-P", "-c", textwrap.dedent(PARENT)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    with subprocess.Popen(command, env=environment, **pipes) as parent:
        try:
            parent.stdout.readline()
            (child,) = worker_processes(parent.pid)
            end = pidfd_open(child)
        finally:
            parent.kill()
        assert ends(end)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize("ending", ["await session.aclose()", "os._exit(0)"])
def test_the_child_goes_with_a_parent_that_has_given_up_root(ending):
    done = in_new_process(
        f"""
        import asyncio, os, asyncnnfw
        from support import onnx_models
        from support.crashes import worker_processes
        async def main():
            session = await asyncnnfw.open_session(onnx_models.identity(), isolation="process")
            print(*worker_processes(), flush=True)
            os.setuid(65534)
            {ending}
        asyncio.run(main())
        """,
        timeout=60,
    )
    with suppress(ProcessLookupError):
        assert ends(pidfd_open(int(done.stdout)))


@pytest.mark.parametrize("engine", ["onert", "openvino"])
@pytest.mark.parametrize("modes", [("thread", "process"), ("process", "thread")])
def test_a_fork_is_no_obstacle_unless_both_sides_run_the_engine_themselves(engine, modes):
    require(engine)
    in_new_process(
        f"""
        import asyncio, os, asyncnnfw
        from support import tflite_models
        async def use(isolation):
            model, x = tflite_models.dense(), rows(1, 16)
            async with asyncnnfw.open_session(model, engine={engine!r}, isolation=isolation) as s:
                assert np.allclose((await s.run(x))[0], tflite_models.dense_reference(x), atol=1e-4)
        asyncio.run(use({modes[0]!r}))
        if os.fork():
            assert os.wait()[1] == 0
        else:
            asyncio.run(use({modes[1]!r}))
        """
    )


@pytest.mark.asyncio
async def test_the_child_outlives_the_thread_that_opened_it():
    session = await asyncio.to_thread(asyncio.run, isolated(onnx_models.slow()))
    await asyncio.get_running_loop().shutdown_default_executor()
    async with session:
        assert (await session.run(quick(1)))[0] == quick(1)
        assert session.stats().crashes == 0


@pytest.mark.asyncio
async def test_the_child_holds_none_of_the_parents_descriptors():
    reader, writer = os.pipe2(os.O_NONBLOCK)  # These are inherited.
    async with isolated(onnx_models.identity()):
        os.close(writer)
        assert os.read(reader, 1) == b""
    os.close(reader)


@pytest.mark.parametrize("isolation", ["thread", "process"])
@pytest.mark.parametrize(
    "habit", ["os.closerange(0, 3)", "signal.signal(signal.SIGCHLD, signal.SIG_IGN)"]
)
def test_it_works_in_a_daemon(isolation, habit):
    in_new_process(
        f"""
        import asyncio, os, signal, asyncnnfw
        from support import tflite_models
        from support.crashes import DEADLY, fragile
        from support.pools import outcomes, quick
        async def main():
            {habit}
            async with asyncnnfw.open_session(tflite_models.dense(), isolation={isolation!r}) as s:
                assert s.batching.enabled
            async with asyncnnfw.open_session(fragile(), isolation="process") as s:
                bad, good = await outcomes(s, [DEADLY, quick(1)])
                assert isinstance(bad, asyncnnfw.InferenceError) and good[0] == quick(1)
        asyncio.run(main())
        """
    )
