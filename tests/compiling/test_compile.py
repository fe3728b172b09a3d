"""`compile_model`, and opening what it writes."""

import asyncio
import base64
import hashlib
import json
import shutil
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import onnx
import pytest
from support import npus, onnx_models, tflite_models
from support.adapter import rows
from support.dense_reference import dense_reference
from support.engines import require
from support.needs import corpus, corpus_cases, package
from support.npus import assert_encoded, assert_near, encoder, sentence
from support.onnx_models import build, node

from asyncnnfw import (
    BatchPolicy,
    InputError,
    ModelError,
    UnsupportedError,
    compile_model,
    open_session,
    quantize,
)
from asyncnnfw._cli import main
from asyncnnfw._opening import batching as batching_module
from asyncnnfw._proof.padding import operators as padding_operators
from asyncnnfw._proof.rules import onnx as onnx_rules
from asyncnnfw._runtime.jobs import watching
from asyncnnfw.serve._sources import read_session
from asyncnnfw.serve._specs import SessionSpec

pytestmark = pytest.mark.asyncio
FOURS = BatchPolicy(max_size=4)
hexagon_only = pytest.mark.parametrize("npu", ["onnxruntime"], indirect=True)


@pytest.fixture(params=["onnxruntime", "openvino"])
def npu(request, monkeypatch):
    return npus.on_npu(request.param, monkeypatch)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "compiled"


def on_cpu(**more):
    require("openvino")
    return {"engine": "openvino", "device": "cpu", **more}


def members_of(path):
    with zipfile.ZipFile(f"{path}.parts") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def with_members(path, changed):
    members = members_of(path) | changed
    with zipfile.ZipFile(f"{path}.parts", "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def with_other_source(path, model):
    """Whatever is compiled from now on gives this model's answers, and so shows.

    The CPU gives them too, so a session must accept that its compiled forms differ.
    """
    with_members(path, {"model": model})


async def check_rows(session):
    for count in 1, 3, 21:
        assert_near((await session.run(x := rows(count, 16)))[0], dense_reference(x))


@pytest.mark.parametrize("batch", ["n", 1], ids=["dynamic", "fixed"])
async def test_it_opens_with_no_trial_and_compiles_nothing(npu, path, batch, monkeypatch):
    written = await compile_model(onnx_models.dense(batch=batch), path, **npu())
    assert (written.path, written.batch_sizes, written.lengths) == (path, (1, 4, 16), ())
    assert written.size == sum(file.stat().st_size for file in path.parent.iterdir())
    with_other_source(path, onnx_models.dense(batch=batch, seed=1))
    monkeypatch.delattr("asyncnnfw._opening.open.try_batching")
    async with open_session(path, **npu(accept_mismatch=True)) as session:
        assert session.inputs[0].shape == (1 if batch == 1 else None, 16)
        assert (session.batching.max_size, session.batching.evidence) == (16, "proved")
        await check_rows(session)


@hexagon_only
def as_an_earlier_release_wrote_it(path):
    """By default, that release batched and padded whatever passed its trials."""
    record = json.loads(members_of(path)["record.json"])
    del record["release"]
    record["batching"] |= {"verify": True, "pad": None}
    with_members(path, {"record.json": json.dumps(record)})


async def test_an_earlier_releases_plan_is_proved_again(npu, path, monkeypatch):
    policy = BatchPolicy(max_size=4, pad=0, verify="test")
    await compile_model(encoder(), path, batching=policy, **npu())
    as_an_earlier_release_wrote_it(path)
    for rules, grounds in (
        ({}, ("proved", "proved")),
        (padding_operators.ONNX, ("proved", None)),
        (onnx_rules.RULES, (None, None)),
    ):
        monkeypatch.delitem(rules, "ReduceSum", raising=False)
        async with open_session(path, **npu()) as session:
            assert (session.batching.evidence, session.batching.padding) == grounds
            assert grounds[1] or "ReduceSum" in session.batching.reason
            assert_encoded(sentence(5), await session.run(sentence(5)))


async def test_an_earlier_releases_trials_are_run_again_on_a_cpu(path, monkeypatch):
    await compile_model(onnx_models.dense(), path, **on_cpu())
    as_an_earlier_release_wrote_it(path)
    tried = []
    monkeypatch.setattr(batching_module, "verify_extremes", lambda *_: tried.append(True) or 2)
    async with open_session(path, **on_cpu()) as session:
        assert tried and session.batching.evidence == "proved"


async def test_closing_one_session_leaves_another_its_device(npu, path):
    await compile_model(onnx_models.dense(), path, **npu())
    first, second = [await open_session(path, **npu()) for _ in range(2)]
    async with second:
        await check_rows(first)
        await first.aclose()
        await check_rows(second)


@hexagon_only
@pytest.mark.parametrize("doubt", ["never compared", "answers otherwise"])
async def test_it_is_compared_with_the_cpu_again_where_there_is_doubt(npu, path, doubt):
    example = rows(1, 16)
    options = npu(accept_mismatch=doubt == "never compared")
    await compile_model(onnx_models.dense(), path, batching=False, examples=[example], **options)
    record = json.loads(members_of(path)["record.json"])
    assert base64.b64decode(record["probe"]["inputs"][0][2]) != example.tobytes()
    if doubt == "answers otherwise":
        record["probe"]["outputs"] = record["probe"]["inputs"]
    with_members(path, {"model": onnx_models.dense(seed=1), "record.json": json.dumps(record)})
    with pytest.raises(UnsupportedError, match="differs from the CPU"):
        await open_session(path, **npu())


async def test_a_form_that_the_engine_cannot_load_is_refused_and_can_be_compiled_again(npu, path):
    await compile_model(onnx_models.dense(), path, batching=False, **npu())
    path.write_bytes(b"for another chip")
    record = json.loads(members_of(path)["record.json"])
    record |= {"checksum": zlib.crc32(path.read_bytes()), "platform": "another chip"}
    with_members(path, {"record.json": json.dumps(record)})
    with pytest.raises(UnsupportedError, match=r"does not load.*compile it again"):
        await open_session(path, **npu(accept_mismatch=True))
    await compile_model(path, path, batching=False, **npu())
    async with open_session(path, **npu()) as session:
        assert_near((await session.run(x := rows(1, 16)))[0], dense_reference(x))


@pytest.mark.parametrize("batching", [False, FOURS], ids=["alone", "batched"])
async def test_each_shape_of_the_examples_is_compiled(npu, path, batching):
    def scaling(factor):
        spec, weights = ["n", "width"], {"k": np.float32(factor)}
        return build([node("Mul", "x k", "y")], {"x": spec}, {"y": spec}, weights)

    examples = [rows(1, width) for width in (3, 5)]
    await compile_model(scaling(2), path, examples=examples, batching=batching, **npu())
    with_other_source(path, scaling(3))
    async with open_session(path, **npu(accept_mismatch=True)) as session:
        for width, factor in (3, 2), (5, 2), (7, 3):
            assert_near((await session.run(x := rows(1, width)))[0], factor * x)


@pytest.mark.parametrize("models", [onnx_models, tflite_models], ids=["onnx", "tflite"])
async def test_openvino_exports_for_its_cpu_too(tmp_path, models):
    path = tmp_path / "dense.blob"
    await compile_model(models.dense(batch=1), path, **on_cpu())
    stock = package("openvino").Core().import_model(path.read_bytes(), "CPU")
    assert_near(stock(x := rows(1, 16))[0], dense_reference(x))
    with_other_source(path, models.dense(batch=1, seed=1))
    async with open_session(path) as session:
        assert session.engine == "openvino"
        for count in 1, 21:
            (y,) = await session.run(x := rows(count, 16))
            np.testing.assert_allclose(y, dense_reference(x), atol=1e-4)
    path.with_name("dense.blob.parts").unlink()
    with pytest.raises(ModelError, match=r"needs the \.parts file"):
        await open_session(path)


@hexagon_only
async def test_the_first_file_is_an_ep_context_model_that_stands_alone(npu, tmp_path):
    written = await compile_model(onnx_models.dense(), tmp_path / "m.onnx", batching=FOURS, **npu())
    assert [each.op_type for each in onnx.load(written.path).graph.node] == ["EPContext"]
    written.parts.unlink()
    async with open_session(written.path, **npu()) as session:
        assert session.inputs[0].shape == (1, 16)
        await check_rows(session)


async def test_the_lengths_span_the_examples_and_others_are_compiled_on_demand(npu, path):
    examples = [sentence(9), sentence(50)]
    written = await compile_model(encoder(), path, examples=examples, batching=FOURS, **npu())
    assert (written.batch_sizes, written.lengths) == ((1, 4), (32, 64))
    async with open_session(path, **npu()) as session:
        requests = [sentence(length) for length in (1, 7, 32, 33, 64, 70)]
        results = await asyncio.gather(*map(session.run, requests))
        for request, outputs in zip(requests, results, strict=True):
            assert_encoded(request, outputs)
        assert session.stats().padding_share > 0


async def test_a_mixed_pool_reloads_to_it_under_load(npu, path):
    await compile_model(onnx_models.dense(), path, batching=FOURS, **npu())
    options = npu() | {"device": ["npu", "cpu"], "batching": FOURS, "isolation": "process"}
    async with open_session(onnx_models.dense(), **options) as session:
        reload = asyncio.ensure_future(session.reload(path))
        while not reload.done():
            await check_rows(session)
        await reload
        await check_rows(session)
        assert session.stats().failed == 0


@hexagon_only
async def test_its_options_come_with_it_and_cannot_be_contradicted(npu, path):
    chosen = {"outputs": ["total"], "input_shapes": {"ids": [None, range(1, 21)]}}
    written = await compile_model(encoder(), path, batching=FOURS, **chosen, **npu())
    assert written.lengths == (20,)
    for options in {}, chosen, {"batching": False}, {"batching": BatchPolicy(max_size=2)}:
        async with open_session(path, **options, **npu()) as session:
            (total,) = await session.run(request := sentence(5))
            assert_near(total, npus.TABLE[request["ids"]].sum(1))
            most = getattr(options.get("batching", FOURS), "max_size", 1)
            assert session.batching.max_size == most
            with pytest.raises(InputError):
                await session.run(sentence(21))
    with pytest.raises(InputError, match=r"compiled with outputs=\['total'\]"):
        await open_session(path, outputs=["kept"], **npu())
    with pytest.raises(ModelError, match="compiled for device='npu'"):
        await open_session(path)


async def test_weight_files_are_taken_along(tmp_path, path):
    source = onnx_models.save_apart(onnx_models.dense(32), tmp_path / "source")
    await compile_model(source, path, **on_cpu())
    shutil.rmtree(source.parent)
    async with open_session(path) as session:
        assert_near((await session.run(x := rows(2, 32)))[0], dense_reference(x))


async def test_files_that_are_damaged_or_do_not_belong_together_are_refused(path):
    written = await compile_model(onnx_models.dense(), path, **on_cpu())
    good = written.parts.read_bytes()
    for bad in b"", good[: len(good) // 2], good[:100] + b"\xff\xff" + good[102:]:
        written.parts.write_bytes(bad)
        with pytest.raises(ModelError, match="is damaged"):
            await open_session(path)
    written.parts.write_bytes(good)
    path.write_bytes(onnx_models.dense(seed=1))
    with pytest.raises(ModelError, match="is not the file that"):
        await open_session(path)


@hexagon_only
async def test_a_failure_or_a_cancellation_leaves_the_old_files(npu, path):
    await compile_model(onnx_models.dense(), path, batching=False, **npu())
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    lacking = build([node("Det", "x", "y")], {"x": ["n", 2, 2]}, {"y": ["n"]})
    with pytest.raises(UnsupportedError, match="to the CPU: Det"):
        await compile_model(lacking, path, **npu())

    loop = asyncio.get_running_loop()

    async def cancel():
        job.cancel()
        await asyncio.wait([job])

    def cancel_while_compiling(step, *_):
        if step == "Compiling":
            asyncio.run_coroutine_threadsafe(cancel(), loop).result()

    with watching(cancel_while_compiling):
        job = asyncio.ensure_future(compile_model(onnx_models.dense(seed=1), path, **npu()))
    await asyncio.wait([job])
    assert job.cancelled()
    while set(path.parent.iterdir()) != set(before):  # Its thread removes its own folders.
        await asyncio.sleep(0.01)
    assert {file: file.read_bytes() for file in before} == before


async def test_what_has_no_compiled_form_is_refused(path):
    with pytest.raises(UnsupportedError, match="no compiled form to save for CPU provider"):
        await compile_model(onnx_models.dense(), path, device="cpu", engine="onnxruntime")
    with pytest.raises(InputError, match="device must be"):
        await compile_model(onnx_models.dense(), path, device=["npu", "cpu"])
    with pytest.raises(InputError, match="path or the file's bytes"):
        await compile_model(abs, path, device="cpu")
    with pytest.raises(TypeError, match="colour"):
        await compile_model(onnx_models.dense(), path, device="cpu", colour=1)
    assert not any(path.parent.iterdir())


@hexagon_only
async def test_a_float_model_on_the_npu_reloads_to_its_quantized_and_compiled_form(npu, path):
    model, cases = corpus("models", "mnist.onnx"), corpus_cases("mnist.onnx")
    await quantize(model, path, examples=[inputs for inputs, _, _ in cases])
    await compile_model(path, path, batching=FOURS, **npu())
    async with open_session(model, batching=FOURS, **npu()) as session:
        await session.reload(path)
        results = await asyncio.gather(*(session.run(inputs) for inputs, _, _ in cases))
        assert session.stats().mean_batch_size > 1
    assert [y.argmax() for (y,) in results] == [label for _, _, label in cases]


async def test_the_server_reads_it_and_names_it_by_the_hashes_of_its_files(path):
    written = await compile_model(onnx_models.dense(), path, **on_cpu())
    source, hashes, is_unchanged = read_session(SessionSpec("", {}, path, {}))
    assert is_unchanged()
    files = {"sha256": path, "weights_sha256": written.parts}
    assert hashes == {key: hashlib.sha256(f.read_bytes()).hexdigest() for key, f in files.items()}
    async with open_session(source, isolation="process") as session:
        assert session.engine == "openvino"
        await check_rows(session)


@hexagon_only
async def test_the_command_writes_it_and_reports(npu, tmp_path, capsys):
    (source := tmp_path / "dense.onnx").write_bytes(onnx_models.dense())
    command = ["compile", str(source), "-o", str(path := tmp_path / "npu.onnx")]
    assert await asyncio.to_thread(main, command) == 1
    assert "--device npu" in capsys.readouterr().err
    command += ["--device", "npu", "--engine-option", "software_npu=true", "--max-batch-size", "2"]
    assert await asyncio.to_thread(main, [*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["parts"], report["batch_sizes"]) == (f"{path}.parts", [1, 2])


@hexagon_only
async def test_what_the_simulator_prints_stays_out_of_a_commands_json(npu, tmp_path):
    (source := tmp_path / "dense.onnx").write_bytes(onnx_models.dense())
    np.save(request := tmp_path / "x.npy", x := rows(1, 16))
    command = [sys.executable, "-m", "asyncnnfw", "run", source, request, "--json", "--device=npu"]
    command += ["--engine-option=software_npu=true"]
    printed = await asyncio.to_thread(subprocess.check_output, command)
    assert_near(json.loads(printed)["y"], dense_reference(x))


async def test_compiling_it_again_keeps_its_signature_unless_another_is_given(path):
    model, options = corpus("models", "multi_signatures.tflite"), on_cpu()
    await compile_model(model, path, signature="sub", batching=False, **options)
    for more, expected in ({}, 2), ({"signature": "add"}, 7):
        await compile_model(path, path, **more, **options)
        async with open_session(path) as session:
            assert (await session.run(np.float32([5])))[0] == expected


async def test_a_file_that_the_model_needs_is_no_target(tmp_path):
    onnx_file = onnx_models.save_apart(onnx_models.dense(32), folder := tmp_path / "source")
    openvino = package("openvino")
    openvino.save_model(openvino.Core().read_model(onnx_file), folder / "model.xml")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    for model, target in ("model.onnx", "model.onnx_data"), ("model.xml", "model.bin"):
        with pytest.raises(InputError, match=f"needs '.*{target}'"):
            await compile_model(folder / model, folder / target, **on_cpu())
    with pytest.raises(InputError, match="write to another path"):
        await quantize(onnx_file, folder / "model.onnx_data", examples=[rows(4, 32)])
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


async def test_a_quantized_model_replaces_a_compiled_one_and_its_parts(path):
    await compile_model(onnx_models.dense(seed=1), path, batching=False, **on_cpu())
    await quantize(onnx_models.dense(), path, examples=[x := rows(50, 16)])
    assert list(path.parent.iterdir()) == [path]
    async with open_session(path) as session:
        error = (await session.run(x))[0] - dense_reference(x)
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(dense_reference(x))
