"""The host process survives us: exit, fork, garbage collection, and loops that come and go."""

import asyncio
import contextlib
import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import numpy as np
import psutil
import pytest
import trio
from support import exits, onnx_models, tflite_models
from support.engines import require
from support.pools import FOREVER, open_slow, outcomes, quick, until
from support.programs import run_program

from asyncnnfw import ClosedError, open_session

ENGINES = ("litert", "onert", "onnxruntime", "openvino")
EXITS = int(os.environ.get("ASYNCNNFW_TEST_EXITS", len(ENGINES) * len(exits.WAYS)))
EARLIER = set()


@pytest.fixture(scope="module", autouse=True)
def earlier_threads():
    """Engines keep some threads for good, and one that a worker started has that worker's name."""
    EARLIER.update(Path("/proc/self/task").iterdir())


def workers():
    count = 0
    for task in set(Path("/proc/self/task").iterdir()) - EARLIER:
        with contextlib.suppress(OSError):  # The thread has just ended.
            count += (task / "comm").read_text() == "asyncnnfw\n"
    return count


def at_rest():
    loaders = [thread for thread in threading.enumerate() if thread.name == "asyncnnfw"]
    return not loaders and not workers() and not psutil.Process().children()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "a.tflite").write_bytes(tflite_models.dense(512, 4))
    (folder / "a.onnx").write_bytes(onnx_models.dense(512, 4))
    return {e: folder / ("a.onnx" if e == "onnxruntime" else "a.tflite") for e in ENGINES}


@pytest.mark.parametrize("number", range(EXITS))
def test_the_program_ends_under_load(models, number):
    engine, how = ENGINES[number % len(ENGINES)], exits.WAYS[number // len(ENGINES) % 6]
    require(engine)
    delay = np.random.default_rng(number).uniform(0.005, 0.05)
    command = [sys.executable, exits.__file__, models[engine], engine, how, str(delay)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, (engine, how, done.stderr)


def test_an_endless_run_does_not_hold_up_exit_or_change_its_status():
    program = """
        import subprocess
        inner = '''if True:
            import asyncio, sys; sys.path[:] = %r
            from support.pools import *
            async def main():
                session = await open_slow()
                task = asyncio.create_task(session.run(FOREVER))
                await until(lambda: session.stats().queue_time.count)
                return task
            task = asyncio.new_event_loop().run_until_complete(main())
            print("flushed", end="")
            sys.exit(3)
        ''' % sys.path
        print(subprocess.run([sys.executable, "-c", inner]).returncode)
    """
    assert run_program(program) == "flushed3\n"


@pytest.mark.parametrize("engine", ENGINES)
def test_a_forked_child_gets_a_clear_error_or_a_working_session(models, engine):
    require(engine)
    program = """
        x = np.ones((1, 512), np.float32)
        opening = lambda: asyncnnfw.open_session(sys.argv[1], engine=sys.argv[2])
        session = asyncio.run(opening())
        expected = asyncio.run(session.run(x))[0]

        async def child():
            try:
                await session.run(x)
            except asyncnnfw.StateError as error:
                print("inherited:", "fork" in str(error))
            await session.aclose()
            try:
                async with opening() as own:
                    print("own:", np.allclose((await own.run(x))[0], expected))
            except asyncnnfw.UnsupportedError as error:
                print("own:", "fork" in str(error))

        if os.fork() == 0:
            asyncio.run(child())
            sys.exit(0)
        print("status:", os.wait()[1])
        print("parent:", np.allclose(asyncio.run(session.run(x))[0], expected))
        asyncio.run(session.aclose())
    """
    output = run_program(program, str(models[engine]), engine)
    assert output == "inherited: True\nown: True\nstatus: 0\nparent: True\n"


def test_a_forked_child_cannot_use_its_parents_loop():
    program = """
        loop = asyncio.new_event_loop()
        async def use():
            async with asyncnnfw.open_session(tflite_models.dense()) as session:
                await session.run(np.ones((1, 16)))
        loop.run_until_complete(use())
        if os.fork() == 0:
            try:
                loop.run_until_complete(use())
            except asyncnnfw.StateError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert "use a new one" in run_program(program)


def test_loops_may_nest_as_they_do_in_notebooks():
    program = """
        import nest_asyncio, trio
        nest_asyncio.apply()
        async def main():
            async with open_slow() as session:
                await session.run(quick(0))
                print(asyncio.run(session.run(quick(1)))[0], trio.run(session.run, quick(2))[0])
        asyncio.run(main())
    """
    assert run_program(program) == "[[-2.]] [[-3.]]\n"


def test_a_task_is_still_resumed_when_ctrl_c_lands_in_the_delivery_of_its_result():
    def interrupt(_):
        raise KeyboardInterrupt

    async def caller():
        call = session._served.pool.submit(quick(1), None, 0, False)
        call.on_done = interrupt
        await call
        return call.outputs()

    with asyncio.Runner() as runner:
        session = runner.run(open_slow())
        task = runner.get_loop().create_task(caller())
        with pytest.raises(KeyboardInterrupt):
            runner.get_loop().run_until_complete(task)
        assert runner.run(asyncio.wait_for(task, 30))[0] == quick(1)
        runner.run(session.aclose())


def test_a_failed_allocation_fails_one_request():
    program = """
        import resource, psutil
        async def main():
            async with asyncnnfw.open_session(onnx_models.identity(), batching=False) as session:
                small, large = np.ones((1, 4), np.float32), np.zeros((2**25, 4), np.float32)
                await outcomes(session, [small] * 100)
                limit = psutil.Process().memory_info().vms + 2**28
                resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
                print(*map(repr, await outcomes(session, [small, large, small])), sep="\\n")
        asyncio.run(main())
    """
    first, second, third = run_program(program).splitlines()
    assert second == "InferenceError('out of memory')" and first == third and "Outputs" in first


def test_importing_loads_nothing_heavy():
    program = "import sys, asyncnnfw; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", program], text=True).split()
    heavy = {"anyio", "asyncio", "openvino", "onnxruntime", "ai_edge_litert", "starlette", "rich"}
    assert "asyncnnfw._session" in loaded and not heavy & set(loaded)


def test_nnfw_needs_no_import_of_its_own():
    assert run_program("print(asyncnnfw.nnfw.Session.__name__)") == "Session\n"


def test_one_session_serves_loops_in_turn_and_in_threads():
    session = asyncio.run(open_slow(workers=2, max_queue=16))

    async def use(base):
        requests = [quick(base + i).astype(float if i % 2 else "f4") for i in range(200)]
        np.testing.assert_array_equal([y for (y,) in await outcomes(session, requests)], requests)

    asyncio.run(use(0))
    descriptors = psutil.Process().num_fds()
    with ThreadPoolExecutor(4) as threads:
        jobs = [threads.submit(asyncio.run, use(1000 * i)) for i in range(6)]
        jobs += [threads.submit(trio.run, use, 1000 * i) for i in range(6, 9)]
    for job in jobs:
        job.result()
    gc.collect()
    assert psutil.Process().num_fds() <= descriptors
    trio.run(session.aclose)
    assert session.stats().completed == 2000


@pytest.mark.parametrize("ending", ["closed", "dropped"])
@pytest.mark.filterwarnings("ignore:unclosed")
def test_a_loop_that_ends_with_requests_pending_leaves_the_session_sound(ending):
    session = asyncio.run(open_slow(max_queue=2))
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    for request in [FOREVER] + [quick(i).astype(float) for i in range(9)]:
        loop.create_task(session.run(request, timeout=100))  # noqa: RUF006
    loop.run_until_complete(asyncio.sleep(0))
    if ending == "closed":
        loop.close()
    else:
        del loop
        gc.collect()
    assert session.stats().queued == 0
    assert asyncio.run(session.run(quick(1)))[0] == quick(1)
    asyncio.run(session.aclose())
    gc.collect()


@pytest.mark.asyncio
async def test_a_session_that_is_collected_warns_and_finishes_its_work():
    session = await open_slow()
    calls = [session._served.pool.submit(quick(i), None, 0, False) for i in range(100)]
    with pytest.warns(ResourceWarning, match="unclosed <Session"):
        del session
    for i, call in enumerate(calls):
        await call
        assert call.outputs()[0] == quick(i)
    await until(at_rest)


@pytest.mark.anyio
@pytest.mark.parametrize("delay", [0, 0.005, 0.05])
async def test_cancelling_open_leaves_nothing_behind(models, delay):
    with anyio.move_on_after(delay):
        async with open_session(models["litert"]):
            await anyio.sleep_forever()
    await until(at_rest)


@pytest.mark.asyncio
async def test_closing_goes_on_when_aclose_is_cancelled():
    session = await open_slow()
    run = asyncio.create_task(session.run(FOREVER))
    await until(lambda: session.stats().queue_time.count)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(session.aclose(), 0.01)
    with pytest.raises(ClosedError):
        await session.run(quick(0))
    run.cancel()
    await until(at_rest)
