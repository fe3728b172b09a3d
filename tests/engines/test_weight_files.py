"""Models whose weights are in other files. A session has its own copy of every one."""

import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx import helper, numpy_helper
from support import onnx_models, tflite_models
from support.adapter import rows
from support.crashes import worker_processes
from support.dense_reference import dense_reference
from support.engines import ONNX, TFLITE, EngineAndFormat, each, require
from support.onnx_models import node
from support.pools import outcomes

from asyncnnfw import ModelError
from asyncnnfw._engines.model import Model, Runner
from asyncnnfw._engines.registry import engine_named
from asyncnnfw._models.blob import Blob
from asyncnnfw._models.folders import PrivateFolder
from asyncnnfw._models.source import read_model
from asyncnnfw._options import Device

LITERT = EngineAndFormat("litert", "tflite")
READERS = [*ONNX, LITERT, EngineAndFormat("openvino", "ir")]


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """Stands in for the system's temporary folder."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def save(format, folder, seed=0):
    """Writes a dense model in two files, and returns the path of the first."""
    if format == "onnx":
        return onnx_models.save_apart(onnx_models.dense(64, seed=seed), folder)
    folder.mkdir()
    if format == "ir":
        require("openvino")
        import openvino

        model = openvino.Core().read_model(onnx_models.dense(64, seed=seed))
        openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)
        return folder / "model.xml"
    graph, weights = tflite_models.apart(tflite_models.dense(64, seed=seed))
    (folder / "weights.bin").write_bytes(weights)
    (folder / "model.tflite").write_bytes(graph)
    return folder / "model.tflite"


async def assert_is_dense(session):
    requests = [rows(count, 64) for count in (1, 5, 2, 9) * 4]
    for x, (y,) in zip(requests, await outcomes(session, requests), strict=True):
        assert_allclose(y, dense_reference(x), atol=1e-4)


@pytest.mark.asyncio
@each(READERS)
@pytest.mark.parametrize("isolation", ["thread", "process"])
async def test_no_change_to_the_files_reaches_a_session(target, isolation, tmp_path, temporary):
    path, newer = save(target.format, tmp_path / "a"), save(target.format, tmp_path / "b", seed=1)
    others = worker_processes()
    async with target.open(path, workers=2, isolation=isolation) as session:
        for contents in (lambda name: newer.with_name(name).read_bytes(), lambda name: b""):
            for file in path.parent.iterdir():
                file.write_bytes(contents(file.name))
            for child in worker_processes() - others:  # The next one loads the model again.
                os.kill(child, signal.SIGKILL)
            await assert_is_dense(session)
    assert list(temporary.iterdir()) == []


@pytest.mark.asyncio
@each(READERS)
async def test_weights_never_come_from_the_working_folder(target, tmp_path, monkeypatch):
    path = save(target.format, tmp_path / "a")
    monkeypatch.chdir(save(target.format, tmp_path / "b", seed=1).parent)
    async with target.open(path) as session:
        await assert_is_dense(session)
    with pytest.raises(ModelError, match="open it by its path"):
        await target.open(path.read_bytes())


@pytest.mark.asyncio
@each(TFLITE, but=["litert"])
async def test_an_engine_that_would_ignore_tflite_weight_files_refuses_them(
    target, tmp_path, temporary
):
    with pytest.raises(ModelError, match=r"other files.*litert"):
        await target.open(save("tflite", tmp_path / "a"))
    assert list(temporary.iterdir()) == []


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("name", "cause"),
    [("../weights.bin", "outside"), ("{}/weights.bin", "outside"), ("absent", "No such file")],
)
async def test_a_tflite_weight_file_must_be_beside_the_model(tmp_path, name, cause):
    graph, weights = tflite_models.apart(tflite_models.dense(), name.format(tmp_path))
    (tmp_path / "weights.bin").write_bytes(weights)
    (tmp_path / "a").mkdir()
    (tmp_path / "a/model.tflite").write_bytes(graph)
    with pytest.raises(ModelError, match=cause):
        await LITERT.open(tmp_path / "a/model.tflite")


@pytest.mark.asyncio
async def test_a_short_tflite_weight_file_is_refused(tmp_path):
    path = save("tflite", tmp_path / "a")
    os.truncate(path.with_name("weights.bin"), 5000)
    with pytest.raises(ModelError):
        await LITERT.open(path)


@pytest.mark.asyncio
async def test_weights_are_found_in_subgraphs_functions_and_subfolders(tmp_path):
    def constant(name, value):
        tensor = numpy_helper.from_array(np.full((1, 4), value, np.float32), name)
        (tmp_path / name).mkdir()
        (tmp_path / name / "data").write_bytes(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, f"{name}/data")
        tensor.ClearField("raw_data")
        return node("Constant", "", name, value=tensor)

    branch = onnx_models.graph([constant("inner", 1)], {}, {"inner": [1, 4]})
    nodes = [
        node("If", "true", "first", then_branch=branch, else_branch=branch),
        node("Ten", "", "second", domain="own"),
        node("Sum", "x first second", "y"),
    ]
    data = onnx_models.build(nodes, {"x": [1, 4]}, {"y": [1, 4]}, {"true": True})
    model = onnx.load_from_string(data)
    body = [constant("ten", 10)]
    model.functions.append(
        helper.make_function("own", "Ten", [], ["ten"], body, model.opset_import)
    )
    model.opset_import.append(helper.make_opsetid("own", 1))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    async with ONNX[0].open(tmp_path / "m.onnx") as session:
        assert (await session.run(np.zeros((1, 4))))[0].tolist() == [[11] * 4]


@each(ONNX)
def test_a_rewritten_graph_shares_the_weight_files(target, tmp_path):
    require(target.engine)
    path = save("onnx", tmp_path / "a")
    graph = onnx.load(path, load_external_data=False)
    graph.graph.node.append(node("Neg", "y", "z"))
    graph.graph.output[0].name = "z"
    source = replace(read_model(path), blob=Blob(graph.SerializeToString()))
    for file in path.parent.iterdir():
        file.unlink()
    settings = engine_named(target.engine).settings(Device("cpu"), {})
    (z,) = Runner(Model(target.engine, source, settings)).run([x := rows(3, 64)])
    assert_allclose(z, -dense_reference(x), atol=1e-4)


@pytest.mark.parametrize("format", ["onnx", "tflite", "ir"])
def test_the_time_allowed_for_loading_counts_weight_files(format, tmp_path):
    path = save(format, tmp_path / "a")
    before = read_model(path).size
    (weights,) = set(path.parent.iterdir()) - {path}
    os.truncate(weights, weights.stat().st_size + 5_000_000)
    assert read_model(path).size == before + 5_000_000


def test_the_folder_of_a_killed_process_is_removed_and_that_of_a_living_one_is_not(temporary):
    program = """if True:
        import os
        from asyncnnfw._models.folders import PrivateFolder
        folder = PrivateFolder()
        os.kill(os.getpid(), 9)
    """
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(temporary)})
    living = PrivateFolder()
    folders = list(temporary.iterdir())
    assert len(folders) == 2
    for folder in folders:
        os.utime(folder, (0, 0))
    newest = PrivateFolder()
    assert set(temporary.iterdir()) == {living.path, newest.path}
