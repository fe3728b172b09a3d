"""A runner in a worker process, driven with no pool in between."""

from contextlib import ExitStack

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import onnx_models, tflite_models
from support.adapter import rows
from support.crashes import DEADLY, fragile, worker_processes
from support.engines import each, require
from support.pools import FOREVER, quick

from asyncnnfw import InferenceError, ModelError
from asyncnnfw._engines.registry import engine_named
from asyncnnfw._errors import Crash
from asyncnnfw._models.source import read_model
from asyncnnfw._opening.host import host
from asyncnnfw._options import Device


def hosted(data, name="onnxruntime", **options):
    require(name)
    engine, cpu = engine_named(name), Device("cpu")
    return host(engine, read_model(data), cpu, engine.settings(cpu, {}), ExitStack(), **options)


def isolated(data, engine="onnxruntime"):
    return hosted(data, engine).runner()


@each()
def test_it_gives_the_same_bits_each_time(target):
    runner, x = isolated(target.models.dense(64), target.engine), rows(1, 64)
    (first,) = runner.run([x])
    runner.run([-x])
    assert_array_equal(runner.run([x])[0], first)
    assert_allclose(first, tflite_models.dense_reference(x), atol=1e-4)
    assert runner.seconds > 0


@pytest.mark.parametrize("float_io", [False, True])
def test_it_describes_the_model_as_this_process_would(float_io):
    here, there = (
        hosted(tflite_models.quantized(), "litert", isolation=isolation, float_io=float_io)
        for isolation in ("thread", "process")
    )
    tensors = "inputs", "outputs", "stored_inputs", "stored_outputs"
    for name in (*tensors, "signatures", "notes", "reshaping"):
        assert getattr(there, name) == getattr(here, name)


def test_tensors_of_any_size_cross():
    runner = isolated(onnx_models.identity())
    for count in (1, 0, 5000, 3, 5 << 20, 2, 5 << 20):  # The largest is not kept between runs.
        x = np.arange(count * 4, dtype=np.float32).reshape(count, 4)
        assert np.array_equal(runner.run([x])[0], x)


def test_the_engines_errors_are_ours():
    with pytest.raises(ModelError, match="truncated or corrupt"):
        isolated(onnx_models.dense()[:200])
    runner = isolated(onnx_models.embedding())
    with pytest.raises(InferenceError, match="out of data bounds"):
        runner.run([np.array([[10]])])
    assert_array_equal(runner.run([np.array([[3]])])[0], [[onnx_models.TABLE[3]]])


def test_a_crash_is_named_and_the_next_run_has_a_new_process():
    runner = isolated(fragile())
    for value in range(2):
        with pytest.raises(Crash, match="SIGFPE") as caught:
            runner.run([DEADLY])
        assert not caught.value.timed_out
        assert runner.run([quick(value)])[0] == quick(value)


def test_a_run_that_overruns_is_ended_and_not_called_corrupt(monkeypatch):
    monkeypatch.setattr("asyncnnfw._opening.host._LEAST_SECONDS", 2)
    runner = isolated(onnx_models.slow())
    with pytest.raises(Crash, match="still running") as caught:
        runner.run([FOREVER])
    assert caught.value.timed_out and "corrupt" not in str(caught.value)
    assert runner.run([quick(1)])[0] == quick(1)


def test_closing_ends_the_process():
    before = worker_processes()
    runner = isolated(onnx_models.identity())
    (child,) = worker_processes() - before
    runner.close()
    assert child not in worker_processes()
