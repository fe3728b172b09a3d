"""What ONNX Runtime's adapter does about the runtime's habits. The contract suite has the rest."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import onnx_models as models
from support.adapter import in_new_process, load, rows, runner

from asyncnnfw import (
    DeadlineError,
    InferenceError,
    InputError,
    ModelError,
    UnsupportedError,
    open_session,
)
from asyncnnfw._engines import onnxruntime as adapter
from asyncnnfw._engines.model import Runner
from asyncnnfw._options import Device


def test_runners_share_the_session_from_many_threads():
    model = load("onnxruntime", models.dense(64), threads=2)

    def work(first):
        run = Runner(model).run
        for count in [*range(first, 40), 0, 3, 3]:
            x = rows(count, 64)
            assert_allclose(run([x])[0], models.dense_reference(x), atol=1e-4)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_a_failed_run_is_silent_and_harms_no_other(capfd):
    run = runner("onnxruntime", models.embedding())
    with pytest.raises(InferenceError, match="out of data bounds"):
        run(np.array([[99]]))
    assert_array_equal(run(np.array([[9]]))[0], models.TABLE[[[9]]])
    assert capfd.readouterr().err == ""


def test_warnings_become_notes(capfd):
    nodes, spec = [models.node("Identity", "x", "y")], ["n", 4]
    data = models.build(nodes, {"x": spec}, {"y": spec}, {"unused": np.ones(3, np.float32)})
    assert "unused" in " ".join(load("onnxruntime", data).notes)
    assert capfd.readouterr().err == ""


def map_output():
    kind = onnx.helper.make_map_type_proto(7, onnx.helper.make_tensor_type_proto(1, []))
    y = onnx.helper.make_value_info("y", onnx.helper.make_sequence_type_proto(kind))
    node = models.node("ZipMap", "x", "y", domain="ai.onnx.ml", classlabels_int64s=[0, 1])
    model = onnx.load_from_string(models.build([node], {"x": ["n", 2]}, {"y": y}))
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (models.sequence_input, "input 'x' is a sequence"),
        (map_output, "output 'y' is a sequence"),
    ],
)
def test_values_that_are_not_tensors_are_unsupported(make, words):
    with pytest.raises(UnsupportedError, match=words):
        load("onnxruntime", make())


def test_options_reach_the_session():
    options = {"optimization": "none", "session_config": {"session.set_denormal_as_zero": 0}}
    assert runner("onnxruntime", models.dense(), options=options)(rows(2, 16))[0].shape == (2, 16)
    options = {"session_config": {"session.load_model_format": "ORT"}}
    with pytest.raises(ModelError, match="ORT model"):
        load("onnxruntime", models.dense(), options=options)


@pytest.mark.parametrize(
    "options",
    [{"optimization": 3}, {"provider": "Abacus"}, {"provider_options": ["a"]}],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        adapter.ENGINE.settings(Device("cpu"), options)


@pytest.mark.parametrize(("given", "seen"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_while_it_starts_unless_the_user_chose(tmp_path, given, seen):
    # A stand-in, so that the real runtime never starts with telemetry on.
    source = """#include <stdio.h>
        #include <stdlib.h>
        __attribute__((constructor)) void start() { puts(getenv("ORT_DISABLE_TELEMETRY")); }"""
    compile_it = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "stand_in.so"]
    subprocess.run(compile_it, input=source, text=True, check=True)
    done = in_new_process(
        f"""
        import ctypes, os, pytest
        from asyncnnfw import UnsupportedError
        from asyncnnfw._engines import model
        name, given = "ORT_DISABLE_TELEMETRY", {given!r}
        os.putenv(name, given) if given else os.unsetenv(name)
        with pytest.raises(UnsupportedError, match="OrtGetApiBase"):
            model.backends("onnxruntime", {{"library": "./stand_in.so"}})
        assert bool(ctypes.CDLL(None).getenv(name.encode())) == bool(given)
        """,
        cwd=tmp_path,
    )
    assert done.stdout.split() == [seen]


def test_it_works_beside_the_stock_binding_and_in_a_forked_child():
    in_new_process(
        """
        import os, onnxruntime
        from support import onnx_models
        data, x = onnx_models.dense(256), rows(64, 256)
        parent = runner("onnxruntime", data, threads=2)
        (y,) = onnxruntime.InferenceSession(data).run(None, {"x": x})
        assert np.allclose(parent(x)[0], y, atol=1e-4)
        if not os.fork():
            os._exit(not np.allclose(runner("onnxruntime", data, threads=2)(x)[0], y, atol=1e-4))
        assert os.wait()[1] == 0
        """
    )


@pytest.mark.asyncio
async def test_a_run_that_nobody_waits_for_is_stopped():
    async with open_session(models.slow(), engine="onnxruntime", workers=1) as session:
        with pytest.raises(DeadlineError):
            await session.run(np.array([[1e12]], np.float32), timeout=0.05)
        assert (await session.run(np.array([[9]], np.float32)))[0] == 9


def test_each_runner_brings_its_share_of_threads():
    before = set(Path("/proc/self/task").iterdir())
    model = load("onnxruntime", models.dense(), threads=3, runners=4)
    assert len(set(Path("/proc/self/task").iterdir()) - before) == 2 * 4
    del model


def test_starting_it_changes_no_list_that_another_thread_may_be_reading(tmp_path):
    source = """extern char** environ;
        char** seen;
        __attribute__((constructor)) void start() { seen = environ; }"""
    compile_it = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "stand_in.so"]
    subprocess.run(compile_it, input=source, text=True, check=True)
    in_new_process(
        """
        import ctypes, itertools, os, pytest
        from asyncnnfw import UnsupportedError
        from asyncnnfw._engines import model
        def entries(library, name):
            pointer = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(library), name)
            return list(itertools.takewhile(bool, map(pointer.__getitem__, itertools.count())))
        os.unsetenv("ORT_DISABLE_TELEMETRY")
        before = entries(None, "environ")
        with pytest.raises(UnsupportedError, match="OrtGetApiBase"):
            model.backends("onnxruntime", {"library": "./stand_in.so"})
        assert entries("./stand_in.so", "seen") == [*before, b"ORT_DISABLE_TELEMETRY=1"]
        assert entries(None, "environ") == before
        """,
        cwd=tmp_path,
    )
