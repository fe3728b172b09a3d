"""What quantizing and compiling share: jobs off the loop, and files that are whole or absent."""

import threading

import anyio
import pytest

from asyncnnfw import InputError
from asyncnnfw._compiling.files import atomic_write
from asyncnnfw._runtime.jobs import run_job, watching


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_a_file_arrives_with_its_companions_and_keeps_the_old_ones_mode(tmp_path):
    target = tmp_path / "model.onnx"
    target.write_text("old")
    target.chmod(0o640)
    with atomic_write(target) as file:
        file.write_text("new")
        file.with_suffix(".bin").write_text("weights")
        assert target.read_text() == "old"
    assert contents(tmp_path) == {"model.onnx": "new", "model.bin": "weights"}
    assert target.stat().st_mode & 0o777 == 0o640


def test_a_strangers_file_that_is_named_like_the_parts_stays(tmp_path):
    (tmp_path / "model.parts").write_text("mine")
    with atomic_write(tmp_path / "model") as file:
        file.write_text("new")
    assert contents(tmp_path) == {"model": "new", "model.parts": "mine"}


def test_a_failure_changes_nothing(tmp_path):
    (tmp_path / "model").write_text("old")
    with pytest.raises(ZeroDivisionError), atomic_write(tmp_path / "model") as file:
        file.write_text("half")
        file.with_suffix(".bin").write_text(str(1 / 0))
    assert contents(tmp_path) == {"model": "old"}


@pytest.mark.parametrize("name", ["", "absent/model", "a\0b"])
def test_a_bad_path_is_refused_before_any_work(tmp_path, name):
    with pytest.raises(InputError), atomic_write(f"{tmp_path}/{name}"):
        pytest.fail("the work began")


@pytest.mark.anyio
async def test_a_job_reports_its_steps():
    steps = []
    with watching(lambda *step: steps.append(step)):
        assert await run_job(lambda job: job.step("Counting", 1, 2) or 7) == 7
    assert steps == [("Counting", 1, 2)]


@pytest.mark.anyio
async def test_a_cancelled_job_ends_at_its_next_step(tmp_path):
    ended = threading.Event()

    def work(job):
        try:
            with atomic_write(tmp_path / "model") as file:
                file.write_text("whole")
                job.abandoned.wait()
                job.step("Saving")
        finally:
            ended.set()

    with anyio.CancelScope() as scope:
        scope.cancel()
        await run_job(work)
    await anyio.to_thread.run_sync(ended.wait)
    assert contents(tmp_path) == {}
