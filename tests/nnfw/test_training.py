"""nnfw.Session: training, checkpoints and export."""

import contextlib
import re
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import onert_models
from support import tflite_models as models
from support.needs import ROOT
from support.nnfw_sessions import loaded

from asyncnnfw import InferenceError, InputError, ModelError, StateError, nnfw, open_session

pytestmark = pytest.mark.asyncio

INPUTS = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
TARGETS = INPUTS[:, ::-1].copy()
INFO = {"learning_rate": 0.05, "batch_size": 8, "optimizer": "adam"}


@contextlib.asynccontextmanager
async def trainer(model=None, **changes):
    async with loaded(model or models.dense(4, 1)) as session:
        session.train_set_traininfo(nnfw.TrainInfo(**INFO | changes))
        await session.train_prepare()
        if session.train_input_tensorinfo(0).shape == INPUTS.shape:
            session.train_set_input(0, INPUTS)
            session.train_set_expected(0, TARGETS)
        yield session


async def losses(session, steps, update_weights=True):
    result = []
    for _ in range(steps):
        await session.train_run(update_weights)
        result.append(session.train_get_loss(0))
    return result


def with_no_bias():
    graph = models.Graph()
    inputs = [graph.input("x", (1, 4)), graph.constant(np.eye(4, dtype=np.float32)), -1]
    graph.op("FULLY_CONNECTED", inputs, [graph.output("y", (1, 4))], "FullyConnectedOptions")
    return models.build(graph)


@pytest.mark.parametrize(
    "model",
    [models.dense(4, 1), models.dense(4, 1, None), with_no_bias()],
    ids=["fixed", "dynamic", "no bias"],
)
async def test_the_export_computes_what_was_trained(tmp_path, model):
    predictions = np.zeros_like(TARGETS)
    async with trainer(model) as session:
        assert session.input_size() == 1 and session.train_expected_tensorinfo(0).shape == (8, 4)
        first, *_, last = await losses(session, 40)
        assert last < first / 5 and session.state is nnfw.State.TRAINED
        session.train_set_output(0, predictions)
        before, after = await losses(session, 2, update_weights=False)
        assert before == after == pytest.approx(np.mean((predictions - TARGETS) ** 2), rel=1e-3)
        await session.train_export_circle(tmp_path / "trained.circle")
    async with open_session(tmp_path / "trained.circle") as served:
        np.testing.assert_allclose((await served.run(INPUTS))[0], predictions, atol=1e-5)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
async def test_a_checkpoint_resumes_exactly(tmp_path, optimizer):
    async with trainer(optimizer=optimizer) as session:
        await losses(session, 5)
        await session.train_export_checkpoint(tmp_path / "état.ckpt")
        expected = await losses(session, 5)
    async with trainer(optimizer=optimizer) as session:
        await session.train_import_checkpoint(tmp_path / "état.ckpt")
        assert await losses(session, 5) == expected


async def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path):
    path = tmp_path / "checkpoint"
    async with trainer(models.dense(64, 1)) as session:
        await session.train_export_checkpoint(path)
    larger = path.read_bytes()
    async with trainer() as session:
        await session.train_export_checkpoint(path)
        good, expected = path.read_bytes(), await losses(session, 1, update_weights=False)
        for bad in larger, good[:-1], b"", good[:20] + b"\xff" * 4 + good[24:]:
            path.write_bytes(bad)
            with pytest.raises(ModelError, match="checkpoint"):
                await session.train_import_checkpoint(path)
        with pytest.raises(ModelError, match="No such file"):
            await session.train_import_checkpoint(tmp_path / "absent")
        assert await losses(session, 1) == expected


async def test_circleplus_keeps_the_traininfo(tmp_path):
    async with trainer(trainable_ops=1, reduction="sum") as session:
        info = session.train_get_traininfo()
        await session.train_export_circleplus(tmp_path / "plus.circle")
    assert (info.batch_size, info.optimizer) == (8, nnfw.Optimizer.ADAM)
    async with nnfw.Session(tmp_path / "plus.circle") as session:
        assert session.train_get_traininfo() == info
        await session.train_prepare()
        assert session.train_input_tensorinfo(0).shape == (8, 4)


@pytest.mark.parametrize("export", ["circle", "circleplus", "checkpoint"])
async def test_a_failed_export_leaves_the_old_file(tmp_path, export):
    path = tmp_path / "precious"
    path.write_bytes(b"old")
    path.chmod(0o600)
    async with trainer() as session:
        write = getattr(session, f"train_export_{export}")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        assert signal.getsignal(signal.SIGXFSZ) is signal.SIG_IGN
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))  # As on a full disk.
        try:
            with pytest.raises(InferenceError, match="only part"):
                await write(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        for wrong in tmp_path, tmp_path / "absent" / "file":
            with pytest.raises(InputError):
                await write(wrong)
        assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
        await write(path)
    assert path.stat().st_size > 100 and path.stat().st_mode & 0o777 == 0o600


async def test_training_mistakes():
    async with loaded(models.dense(4, 1)) as session:
        with pytest.raises(StateError, match="train_set_traininfo"):
            await session.train_prepare()
        for change in (
            {"batch_size": 0},
            {"learning_rate": np.nan},
            {"loss": "hinge"},
            {"trainable_ops": 9},
        ):
            with pytest.raises(InputError):
                session.train_set_traininfo(nnfw.TrainInfo(**change))
        session.train_set_traininfo(nnfw.TrainInfo(batch_size=8))
        await session.train_prepare()
        with pytest.raises(InputError, match=r"needs shape \(8, 4\)"):
            session.train_set_input(0, INPUTS[:7])
        session.train_set_input(0, INPUTS)
        with pytest.raises(StateError, match="train_set_expected"):
            await session.train_run()
        with pytest.raises(StateError):
            session.train_get_loss(0)


async def test_a_model_that_cannot_be_trained_can_still_run():
    async with loaded(models.elementwise()) as session:
        session.train_set_traininfo(nnfw.TrainInfo())
        with pytest.raises(ModelError, match="not trainable"):
            await session.train_prepare()
        np.testing.assert_array_equal(await session.infer(INPUTS), [-INPUTS])


async def test_the_example_fine_tunes_the_demo_model_while_it_serves():
    onert_models.library()
    script = ROOT / "examples" / "digits" / "fine_tune.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    figures = {k: float(v) for k, v in re.findall(r"^(.+): +([\d.]+)", done.stdout, re.MULTILINE)}
    assert figures["accuracy before"] < 60 and figures["accuracy after"] > 80
    assert figures["loss after resuming"] < figures["loss at the checkpoint"]
    assert figures["served while training"] > 1 and done.stdout.endswith("on onert\n")
