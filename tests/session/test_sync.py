"""Sessions with no event loop."""

import asyncio
import gc
import inspect
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import onnx_models
from support.pools import FOREVER, quick
from support.programs import run_program

import asyncnnfw
from asyncnnfw import BatchPolicy, ClosedError, DeadlineError, InputError, ModelError, sync


def open_slow(**options):
    return sync.open_session(onnx_models.slow(), workers=1, **options)


def until(condition):
    end = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.001)


def test_a_request_runs_and_the_block_closes_the_session():
    with sync.open_session(onnx_models.add()) as session:
        ones = np.ones((2, 4), np.float32)
        assert session.run([ones, ones])[0].tolist() == [[2] * 4] * 2
        assert session.run([ones.astype(np.float64).T.T, ones])[0].sum() == 16
        with pytest.raises(InputError, match="needs 2 inputs"):
            session.run(ones)
        assert session.stats().completed == 2
    assert session.closed and repr(session).startswith("<sync.Session on onnxruntime")
    with pytest.raises(ClosedError):
        session.run([ones, ones])


def test_it_has_the_options_and_properties_of_the_awaited_session():
    options = (inspect.signature(m.open_session).parameters for m in (sync, asyncnnfw))
    assert next(options) == next(options)
    names = [name for name, x in vars(asyncnnfw.Session).items() if isinstance(x, property)]
    with open_slow() as session:
        assert all(getattr(session, name) == getattr(session._session, name) for name in names)
    with pytest.raises(ModelError, match="cannot read"):
        sync.open_session("missing.onnx")


def test_threads_share_batches_and_get_their_own_answers():
    policy = BatchPolicy(max_size=8, max_delay=30)
    with sync.open_session(onnx_models.identity(), batching=policy, workers=1) as session:
        with ThreadPoolExecutor(8) as threads:
            requests = [np.full((1, 4), i, np.float32) for i in range(8)]
            results = list(threads.map(session.run, requests))
        assert [outputs[0][0, 0] for outputs in results] == list(range(8))
        assert session.stats().batches == 1


def test_requests_that_wait_for_room_are_converted_in_their_turn():
    with sync.open_session(onnx_models.identity(), max_queue=1) as session:
        descriptors = psutil.Process().num_fds()
        with ThreadPoolExecutor(16) as threads:
            results = threads.map(session.run, (np.full((1, 4), i) for i in range(2000)))
            assert [outputs[0][0, 0] for outputs in results] == list(range(2000))
            assert psutil.Process().num_fds() <= descriptors


def test_a_deadline_is_heard_while_the_worker_is_busy():
    with open_slow() as session:
        for timeout in (0, 0.01, 0.25):
            with pytest.raises(DeadlineError):
                session.run(FOREVER, timeout=timeout)
        assert session.run(quick(1), timeout=60)[0] == quick(1)
        assert session.stats().expired == 3
        with pytest.raises(InputError, match="timeout must be"):
            session.run(quick(1), timeout="soon")


def test_ctrl_c_withdraws_the_request():
    def interrupt():
        until(lambda: session.stats().queue_time.count)
        signal.raise_signal(signal.SIGINT)  # This thread gets it, and the main one must notice.

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with open_slow() as session:
            thread = threading.Thread(target=interrupt)
            with pytest.raises(KeyboardInterrupt):
                thread.start()
                session.run(FOREVER)
            thread.join()
            assert session.stats().cancelled == 1
            assert session.run(quick(2))[0] == quick(2)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_reload_loses_no_request():
    stop = threading.Event()

    def call():
        while not stop.is_set():
            assert session.run(quick(3))[0] == quick(3)

    with open_slow() as session, ThreadPoolExecutor(4) as threads:
        callers = [threads.submit(call) for _ in range(4)]
        try:
            for _ in range(3):
                session.reload(onnx_models.slow())
            with pytest.raises(ModelError, match="same inputs and outputs"):
                session.reload(onnx_models.add())
        finally:
            stop.set()
        for caller in callers:
            caller.result()
        assert session.stats().completed and not session.stats().failed


def test_it_works_inside_a_running_loop_as_in_a_notebook():
    async def cell():
        with open_slow() as session:
            assert session.run(quick(1))[0] == quick(1)
        async with asyncnnfw.open_session(onnx_models.slow()) as session:
            assert (await session.run(quick(1)))[0] == quick(1)

    asyncio.run(cell())


def test_a_plain_with_on_the_awaited_session_shows_both_forms():
    forms = r"async with asyncnnfw\.open_session.*\n.*with asyncnnfw\.sync\.open_session"
    with open_slow() as session:
        for wrong in (asyncnnfw.open_session(onnx_models.slow()), session._session):
            with pytest.raises(TypeError, match=forms), wrong:
                pass


def test_an_unclosed_session_warns_once():
    session = open_slow()
    with pytest.warns(ResourceWarning, match=r"use `with` or close\(\)") as caught:
        del session
        gc.collect()
    assert len(caught) == 1


def test_it_survives_fork_and_exit():
    printed = run_program("""
        import atexit, threading
        session = asyncnnfw.sync.open_session(onnx_models.slow(), workers=1)
        if not (child := os.fork()):
            try:
                session.run(quick(1))
            except asyncnnfw.StateError as error:
                print(error, flush=True)
            session.close()
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0 and session.run(quick(1))[0] == quick(1)
        atexit.register(asyncnnfw.sync.open_session(onnx_models.slow()).close)
        for _ in range(4):
            threading.Thread(target=session.run, args=[FOREVER], daemon=True).start()
    """)
    assert "opened before a fork" in printed
