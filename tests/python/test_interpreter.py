"""The process exits and forks cleanly while a worker is inside Python code."""

import pytest
from support.needs import installed
from support.programs import run_program

# Each never returns. It is ended while it sleeps, wants the GIL, or is inside a native call.
STUCK = {
    "sleep": "time.sleep(1000)",
    "spin": "while True: pass",
    "numpy": "while True: np.ones((200, 200)) @ np.ones((200, 200))",
    "torch": "while True: torch.ones(200, 200) @ torch.ones(200, 200)",
}
PROGRAM = """
    import faulthandler, signal, time
    faulthandler.dump_traceback_later(50, exit=True)
    {imports}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    x, armed = np.ones((1, 4), np.float32), {at_open}

    def stuck(x):
        if armed:
            os.kill(os.getpid(), signal.SIGINT)
            {body}
        return x

    async def awaited():
        global armed
        # With no handler of its own, asyncio misses a signal that comes just before it sleeps.
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)
        async with asyncnnfw.open_session(stuck, examples=[x]) as session:
            armed = True
            calls = asyncio.gather(*(session.run(x) for _ in range(100)), return_exceptions=True)
            # asyncio misses a signal that comes as its loop goes to sleep, until it next wakes.
            while not calls.done():
                await asyncio.wait([calls], timeout=0.1)

    def blocking():
        global armed
        with asyncnnfw.sync.open_session(stuck, examples=[x]) as session:
            armed = True
            session.run(x)

    try:
        {main}
    except KeyboardInterrupt:
        print("interrupted")
"""


@pytest.mark.parametrize("how", STUCK)
@pytest.mark.parametrize(
    ("main", "at_open"),
    [("asyncio.run(awaited())", False), ("blocking()", False), ("blocking()", True)],
    ids=["awaited", "blocking", "opening"],
)
def test_ctrl_c_and_exit_do_not_wait_for_the_function(how, main, at_open):
    imports = f"import {installed('torch')}" if how == "torch" else ""
    program = PROGRAM.format(imports=imports, body=STUCK[how], main=main, at_open=at_open)
    assert run_program(program) == "interrupted\n"


@pytest.mark.parametrize("at_open", [False, True])
def test_ctrl_c_that_does_not_wake_the_blocked_thread_is_still_seen(at_open):
    # A signal sent to another thread is noted, but leaves the main one asleep.
    program = PROGRAM.format(imports="", body=STUCK["sleep"], main="blocking()", at_open=at_open)
    elsewhere = "time.sleep(0.2); signal.raise_signal(signal.SIGINT)"
    program = program.replace("os.kill(os.getpid(), signal.SIGINT)", elsewhere)
    assert run_program(program) == "interrupted\n"


def test_exit_under_load_lets_the_running_call_finish():
    printed = run_program("""
        import threading
        x = np.ones((1, 4), np.float32)

        def chatty(x):
            print("call", flush=True)
            return x

        def caller():
            while True:
                session.run(x)

        session = asyncnnfw.sync.open_session(chatty, examples=[x], batching=False, workers=2)
        for _ in range(8):
            threading.Thread(target=caller, daemon=True).start()
        while session.stats().completed < 100:
            session.run(x)
    """)
    assert printed.count("call") > 100


def test_a_child_forked_during_a_call_opens_its_own_session_and_exits():
    run_program("""
        import threading
        x, entered, gate = np.ones((1, 4), np.float32), threading.Event(), threading.Event()

        def held(x):
            if x[0, 0] == 7:
                entered.set()
                gate.wait()
            return x

        session = asyncnnfw.sync.open_session(held, examples=[x], batching=False)
        (caller := threading.Thread(target=session.run, args=[x * 7])).start()
        entered.wait()
        if not (child := os.fork()):
            try:
                session.run(x)
                sys.exit("the inherited session ran")
            except asyncnnfw.StateError:
                del session
            with asyncnnfw.sync.open_session(np.negative, examples=[x]) as own:
                sys.exit(int(own.run(x)[0].sum() + 4))
        assert os.waitpid(child, 0)[1] == 0
        gate.set()
        caller.join()
        assert session.run(x)[0].sum() == 4
        session.close()
    """)


def test_a_forked_child_runs_a_torch_module_on_several_threads():
    installed("torch")
    run_program("""
        import torch
        module, x = torch.nn.Linear(512, 512).eval(), np.ones((64, 512), np.float32)
        parent = asyncnnfw.sync.open_session(module, examples=[x], threads=2)
        expected = parent.run(x)[0]
        if not (child := os.fork()):
            with asyncnnfw.sync.open_session(module, examples=[x], threads=2) as own:
                np.testing.assert_allclose(own.run(x)[0], expected, atol=1e-4)
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        parent.close()
    """)
