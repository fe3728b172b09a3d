"""nnfw.Session: the order of calls, bad files, cancellation, closing, exit and fork."""

import _thread
import asyncio
import contextlib
import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import weakref

import anyio
import numpy as np
import pytest
from support import onert_models
from support import tflite_models as models
from support.needs import ROOT, corpus
from support.nnfw_sessions import HeldKernel, X, loaded, prepared

from asyncnnfw import ClosedError, ModelError, StateError, nnfw
from asyncnnfw._runtime.threads import in_thread
from asyncnnfw.nnfw import State

pytestmark = pytest.mark.usefixtures("library")


@pytest.fixture
def library():
    return onert_models.library()


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    command = [sys.executable, "-P", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)


@pytest.mark.anyio
async def test_each_call_needs_its_state():
    async def refuses(*calls):
        for call in calls:
            with pytest.raises(StateError):
                await call()

    session = await nnfw.Session(preflight=False)
    assert session.state is State.INITIALIZED
    await refuses(session.prepare, session.input_size, lambda: session.input_tensorindex("x"))
    await session.load_circle_from_buffer(models.elementwise())
    assert session.state is State.MODEL_LOADED
    await refuses(session.run, session.wait, lambda: session.set_input(0, X))
    await session.prepare()
    assert session.state is State.PREPARED
    await refuses(session.prepare, session.train_run, lambda: session.get_output(0))
    session.set_input(0, X)
    await session.run_async()
    assert session.state is State.RUNNING
    info = session.input_tensorinfo(0)
    await refuses(session.run, session.run_async, lambda: session.set_input_tensorinfo(0, info))
    await session.wait()
    assert session.state is State.FINISHED
    await refuses(session.wait)
    await session.run_async()
    for _ in range(2):
        await session.aclose()
    assert session.state is State.CLOSED
    for call in session.run, session.input_size:
        with pytest.raises(ClosedError):
            await call()


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html><html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (models.dense()[:900], "truncated or corrupt"),
        (models.hidden_variable(), "state="),
        (models.add((1,) * 7), "rank 7"),
    ],
    ids=["empty", "html", "lfs", "truncated", "variable", "rank"],
)
async def test_a_bad_file_is_named_and_the_session_can_load_another(tmp_path, data, words):
    path = tmp_path / "mon modèle.TFLITE"
    path.write_bytes(data)
    async with nnfw.Session() as session:
        for wrong, cause in (path, words), (tmp_path, "MANIFEST"), (tmp_path / "x", "No such file"):
            with pytest.raises(ModelError, match=cause):
                await session.load_model_from_path(wrong)
        path.write_bytes(models.elementwise())
        await session.load_model_from_path(path)
        path.write_bytes(b"")
        np.testing.assert_array_equal(await session.infer(X), [-X])


@pytest.mark.asyncio
async def test_a_valid_model_that_crashes_onert_is_an_error():
    with pytest.raises(ModelError, match="crashed"):
        await nnfw.Session(corpus("models", "while_000.circle"))


@pytest.mark.anyio
@pytest.mark.parametrize("call", ["run", "wait"])
async def test_a_cancelled_call_finishes_alone_and_wait_collects_it(call):
    kernel = HeldKernel()
    async with prepared(onert_models.custom(), Twice=kernel) as session:
        session.set_input(0, X)
        if call == "wait":
            await session.run_async()
        async with anyio.create_task_group() as group:
            group.start_soon(getattr(session, call))
            await in_thread(kernel.entered.wait)
            await anyio.wait_all_tasks_blocked()
            with pytest.raises(StateError, match="under way"):
                await session.run()
            group.cancel_scope.cancel()
        with pytest.raises(StateError, match="cancelled"):
            session.set_input(0, X)
        kernel.release.set()
        await session.wait()
        np.testing.assert_array_equal(session.get_output(0), 2 * X)


@contextlib.contextmanager
def no_threads_left():
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        patch.setattr(_thread, "start_new_thread", refuse)
        yield


@pytest.mark.anyio
@pytest.mark.parametrize("call", ["run", "run_async", "wait", "aclose"])
async def test_a_call_whose_thread_cannot_start_changes_nothing(call):
    with anyio.fail_after(30):
        async with prepared(models.elementwise()) as session:
            with no_threads_left(), pytest.raises(RuntimeError, match="new thread"):
                await getattr(session, call)()
            assert session.state is State.PREPARED
            session.set_input(0, X)
            await session.run()
            np.testing.assert_array_equal(session.get_output(0), -X)


@pytest.mark.anyio
async def test_a_cancelled_call_is_still_collected_after_a_thread_could_not_start():
    held = HeldKernel()

    def kernel(*arguments):
        held(*arguments)
        raise KeyError("from the kernel")

    with anyio.fail_after(30):
        async with prepared(onert_models.custom(), Twice=kernel) as session:
            session.set_input(0, X)
            async with anyio.create_task_group() as group:
                group.start_soon(session.run)
                await in_thread(held.entered.wait)
                group.cancel_scope.cancel()
            with no_threads_left(), pytest.raises(RuntimeError, match="new thread"):
                await session.wait()
            with pytest.raises(StateError, match="while run is under way"):
                session.set_input(0, X)
            held.release.set()
            with pytest.raises(KeyError, match="from the kernel"):
                await session.wait()


@pytest.mark.asyncio
async def test_a_call_interrupted_as_its_thread_starts_never_runs_later(monkeypatch):
    async with prepared(models.elementwise()) as session:
        session.set_input(0, X)
        threads = []

        def interrupt(thread):
            threads.append(thread)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(threading.Thread, "start", interrupt)
            await session.run()
        threads[0].start()
        await in_thread(threads[0].join)
        assert session.state is State.PREPARED


@pytest.mark.asyncio
async def test_a_dropped_session_is_freed_even_if_no_thread_can_start():
    session = await nnfw.Session(preflight=False)
    await session.load_circle_from_buffer(models.elementwise())
    await session.infer(x := X + 1)
    alive = weakref.ref(x)
    with no_threads_left(), pytest.warns(ResourceWarning, match="unclosed") as caught:
        del session, x
    caught.clear()  # The warning refers to the session.
    gc.collect()
    assert alive() is None


@pytest.mark.asyncio
@pytest.mark.parametrize("proven", [False, True], ids=["first run", "nnfw_run_async"])
@pytest.mark.parametrize("ending", ["cancelled close", "garbage"])
async def test_bound_arrays_outlive_the_session_until_the_run_ends(proven, ending):
    kernel, freed = HeldKernel(), asyncio.Event()
    session = await nnfw.Session(preflight=False)
    session.register_custom_operation("Twice", kernel)
    await session.load_circle_from_buffer(onert_models.custom())
    await session.prepare()
    x, y = X + 1, np.zeros_like(X)
    alive = weakref.finalize(x, asyncio.get_running_loop().call_soon_threadsafe, freed.set)
    session.set_input(0, x)
    if proven:
        kernel.release.set()
        await session.run()
        kernel.release.clear()
    session.set_output(0, y)
    await session.run_async()
    del x
    if ending == "garbage":
        with pytest.warns(ResourceWarning, match="unclosed"):
            del session
            gc.collect()
    else:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(session.aclose(), 0.01)
    assert alive.alive
    kernel.release.set()
    await freed.wait()
    np.testing.assert_array_equal(y, 2 * X + 2)


@pytest.mark.asyncio
async def test_closing_frees_kernel_slots_and_descriptors():
    async def cycle():
        async with loaded(onert_models.custom(), Twice=lambda *_: None) as session:
            await session.infer(X)

    await cycle()
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    for _ in range(260):
        await cycle()
    assert len(os.listdir("/proc/self/fd")) <= before  # noqa: PTH208


PROGRAM = """
    import asyncio, os, signal, sys, time
    import numpy as np
    from asyncnnfw import Error, nnfw
    from support import onert_models, tflite_models

    def kernel(*_):
        while busy:
            time.sleep(0.001)

    async def start(model):
        global busy, session
        busy, session = False, nnfw.Session(preflight=False)
        session.register_custom_operation("Twice", kernel)
        await session.load_circle_from_buffer(model)
        await session.infer(np.ones((256, 512)))
        busy = True
        await session.run_async()
"""


@pytest.mark.parametrize(
    ("model", "ending", "status"),
    [
        ("tflite_models.dense(512, 8)", "pass", 0),
        ("onert_models.custom(shape=(256, 512))", "sys.exit(3)", 3),
        ("onert_models.custom(shape=(256, 512))", "interrupt()", -signal.SIGINT),
    ],
    ids=["end", "sys.exit", "Ctrl-C"],
)
def test_the_program_ends_promptly_with_a_run_in_flight(model, ending, status):
    done = python(
        "-c",
        textwrap.dedent(f"""{PROGRAM}
    async def wait():
        asyncio.get_running_loop().call_soon(os.kill, os.getpid(), signal.SIGINT)
        await session.wait()

    def interrupt():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        asyncio.run(wait())

    asyncio.run(start({model}))
    {ending}
    """),
    )
    assert done.returncode == status, done.stderr


def test_a_forked_child_gets_errors_at_once_and_the_parent_goes_on():
    done = python(
        "-c",
        textwrap.dedent(f"""{PROGRAM}
    asyncio.run(start(onert_models.custom(shape=(256, 512))))
    if not os.fork():
        for call in session.wait(), nnfw.Session().load_circle_from_buffer(tflite_models.add()):
            try:
                asyncio.run(call)
            except Error as error:
                print(type(error).__name__, flush=True)
        asyncio.run(session.aclose())
        sys.exit()
    print(os.wait()[1])
    busy = False
    asyncio.run(session.wait())
    print(asyncio.run(session.infer(np.ones((256, 512))))[0].shape)
    """),
    )
    assert done.stdout == "StateError\nUnsupportedError\n0\n(256, 512)\n", done.stderr


def test_random_call_sequences_never_crash_or_give_a_wrong_result():
    done = python("-m", "support.nnfw_random_calls", "0", "100")
    assert done.returncode == 0, done.stderr[-3000:]
    assert {"wait", "infer", "train_run", "train_export_circle"} <= set(done.stdout.split())
