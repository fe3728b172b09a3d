"""What is particular to onert as an engine of the pool."""

import asyncio
import ctypes
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import onert_models
from support import tflite_models as models
from support.needs import corpus, corpus_cases

from asyncnnfw import InferenceError, InputError, ModelError, UnsupportedError, open_session
from asyncnnfw._engines.onert import LIBRARY_VARIABLE

pytestmark = [pytest.mark.asyncio, pytest.mark.usefixtures("library")]


@pytest.fixture
def library():
    return onert_models.library()


def on_onert(model, **options):
    return open_session(model, engine="onert", **options)


async def test_a_uint8_convolution_takes_batches_of_any_size_in_any_order():
    name = "mobilenet_v1_025_128_uint8.tflite"
    images = [inputs[0] for inputs, _, _ in corpus_cases(name)]
    async with on_onert(corpus("models", name), workers=1) as session:
        assert session.batching.enabled
        alone = [(await session.run(image))[0] for image in images]
        for rows in 2, 5, 1, 8, 3:
            picks = [row % len(images) for row in range(rows)]
            (scores,) = await session.run(np.concatenate([images[i] for i in picks]))
            np.testing.assert_array_equal(scores, np.concatenate([alone[i] for i in picks]))


async def test_more_shapes_than_a_worker_keeps_plans_for():
    async with on_onert(models.add((None,)), workers=1, batching=False) as session:
        for size in [*range(1, 30), 1, 29, 2]:
            x = np.arange(size, dtype=np.float32)
            np.testing.assert_array_equal((await session.run([x, x]))[0], 2 * x)


@pytest.mark.parametrize(
    "options", [{"dispatch": "run_async"}, {"backends": "ruy;cpu"}, {"backends": ["ruy"]}]
)
async def test_options_give_the_same_results(options):
    rows = np.random.default_rng(0).normal(size=(40, 1, 16)).astype(np.float32)
    async with on_onert(models.dense(), engine_options=options) as session:
        results = await asyncio.gather(*(session.run(row) for row in rows))
    for row, (y,) in zip(rows, results, strict=True):
        np.testing.assert_allclose(y, models.dense_reference(row), atol=1e-4)


async def test_a_missing_type_is_a_model_error_even_under_run_async():
    options = {"dispatch": "run_async"}
    with pytest.raises(ModelError, match="FullyConnected: unsupported data type"):
        await on_onert(corpus("models", "kws_int8.tflite"), engine_options=options)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"engine_options": {"dispatch": "later"}}, InputError, "'run' or 'run_async'"),
        ({"engine_options": {"backends": 3}}, InputError, "backends must be"),
        ({"engine_options": {"backends": "train"}}, InputError, "must be among"),
        ({"engine_options": {"backends": "xnnpack;cpu"}}, UnsupportedError, "not installed"),
        ({"device": "gpu"}, UnsupportedError, r"no GPU backend \(acl_cl\)"),
        ({"device": "npu"}, UnsupportedError, "trix"),
    ],
)
async def test_what_the_build_lacks_is_refused(options, error, words):
    with pytest.raises(error, match=words):
        await on_onert(models.dense(), **options)


async def test_a_gpu_backend_that_cannot_load_never_falls_back(library, tmp_path):
    build = shutil.copytree(library.parent, tmp_path / "native")
    (build / "nnfw/backend/libbackend_acl_cl.so").write_bytes(b"needs a driver")
    script = (
        "import asyncio, sys, asyncnnfw\n"
        "async def go(): await asyncnnfw.open_session(sys.argv[1], engine='onert', device='gpu')\n"
        "asyncio.run(go())"
    )
    (tmp_path / "m.tflite").write_bytes(models.dense())
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "m.tflite"],
        env=os.environ | {LIBRARY_VARIABLE: str(build / library.name)},
        capture_output=True,
        text=True,
    )
    assert "UnsupportedError: onert failed in nnfw_prepare" in result.stderr


async def test_a_build_that_keeps_its_last_error_is_asked_for_it(library, tmp_path):
    """No wheel has that call yet, so a library adds it to the wheel's."""
    (tmp_path / "newer.c").write_text(
        "#include <stdio.h>\n"
        "int nnfw_load_model_from_file(void* s, const char* path) { return 1; }\n"
        "int _Z28nnfw_load_circle_from_bufferP12nnfw_sessionPhm(void* s) { return 1; }\n"
        "int nnfw_get_last_error_message(void* s, char* text, size_t size) {\n"
        '  return snprintf(text, size, "the kept reason") < 0;\n'
        "}\n"
    )
    build = shutil.copytree(library.parent, tmp_path / "native")
    linking = ["-Wl,--no-as-needed", build / library.name, f"-Wl,-rpath,{build}"]
    newer = build / "libnewer.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", tmp_path / "newer.c", "-o", newer, *linking], check=True
    )
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ModelError, match="the kept reason"):
        patch.setenv(LIBRARY_VARIABLE, str(newer))
        await on_onert(models.add())


async def test_a_second_build_or_a_wrong_path_is_refused(library, tmp_path, monkeypatch):
    await (await on_onert(models.add(), isolation="thread")).aclose()
    monkeypatch.setenv(LIBRARY_VARIABLE, str(tmp_path / "native" / library.name))
    with pytest.raises(UnsupportedError, match="which is no file"):
        await on_onert(models.add())
    shutil.copytree(library.parent, tmp_path / "native")
    with pytest.raises(UnsupportedError, match="cannot share a process"):
        await on_onert(models.add(), isolation="thread")
    await (await on_onert(models.add())).aclose()


@pytest.mark.parametrize(("signature", "expected"), [(None, -2), ("sub", -2), ("add", 4)])
async def test_any_signature_runs_on_either_version(signature, expected):
    a = np.ones((1, 4), np.float32)
    async with on_onert(models.two_signatures(), signature=signature) as session:
        assert ((await session.run({"a": a, "b": 3 * a}))["y"] == expected).all()


@pytest.mark.parametrize("options", [{}, {"dispatch": "run_async"}])
async def test_output_shapes_follow_the_data_and_errors_carry_onerts_words(capfd, options):
    async with on_onert(onert_models.count_up(), workers=1, engine_options=options) as session:
        for n in 3, 1000, 2:
            np.testing.assert_array_equal((await session.run([n]))[0], np.arange(n))
            with pytest.raises(InferenceError, match="Range: invalid input values"):
                await session.run([-1])
    assert capfd.readouterr().err == ""


async def test_others_still_reach_stderr_through_cerr(capfd):
    await (await on_onert(models.add())).aclose()
    standard = ctypes.CDLL("libstdc++.so.6")
    standard._ZNSo5writeEPKcl(standard._ZSt4cerr, b"not onert", ctypes.c_long(9))
    assert capfd.readouterr().err == "not onert"


def embedding(dtype):
    """A Gather whose indices pass through a Cast and a Reshape, as Keras writes it."""
    graph = models.Graph()
    ids, cast = graph.input("ids", (1, 1), dtype), graph.tensor((1, 1), np.int32)
    flat = graph.tensor((1,), np.int32)
    graph.op("CAST", [ids], [cast])
    graph.op("RESHAPE", [cast, graph.constant(np.array([-1], np.int32))], [flat])
    y = graph.output("y", (1, 4))
    graph.op("GATHER", [graph.constant(models.TABLE), flat], [y], "GatherOptions")
    return models.build(graph)


@pytest.mark.parametrize(
    ("model", "shape", "wrong"),
    [
        (models.gather(), (1,), [10, -1, 2**31 - 1]),
        (models.gather(dtype=np.int64), (1,), [10, 2**32]),
        (embedding(np.int64), (1, 1), [10, -1]),
        (embedding(np.float32), (1, 1), [10.0, -1.0, np.nan]),
    ],
    ids=["int32", "int64", "cast", "float"],
)
async def test_only_the_request_with_a_bad_index_fails(model, shape, wrong):
    async with on_onert(model) as session:
        requests = [session.run(np.full(shape, value)) for value in (9, *wrong, 0)]
        first, *errors, last = await asyncio.gather(*requests, return_exceptions=True)
    np.testing.assert_array_equal([first[0][0], last[0][0]], models.TABLE[[9, 0]])
    for error in errors:
        assert isinstance(error, InputError) and "indices from 0 to 9" in str(error)


async def test_indices_are_checked_against_a_table_that_is_an_input():
    graph = models.Graph()
    inputs = [graph.input("table", (None,)), graph.input("ids", (1,), np.int32)]
    graph.op("GATHER", inputs, [graph.output("y", (1,))], "GatherOptions")
    async with on_onert(models.build(graph), batching=False) as session:
        assert (await session.run([np.arange(7.0), [6]]))[0] == 6
        with pytest.raises(InputError, match="from 0 to 2, got 6"):
            await session.run([np.arange(3.0), [6]])


async def test_a_chained_package_runs_with_its_indices_checked(tmp_path):
    async with on_onert(onert_models.chained(tmp_path / "package")) as session:
        shutil.rmtree(tmp_path / "package")
        assert [info.name for info in (*session.inputs, *session.outputs)] == ["ids", "y"]
        results = await asyncio.gather(*(session.run([[i]]) for i in range(10)))
        np.testing.assert_array_equal(np.concatenate([y for (y,) in results]), -models.TABLE)
        with pytest.raises(InputError, match="indices from 0 to 9"):
            await session.run([[10]])


@pytest.mark.parametrize("outputs", [[], ["2:0:0"], ["1:0:5"], ["y"]])
async def test_a_package_with_wrong_ports_is_refused(tmp_path, outputs):
    with pytest.raises(ModelError, match="pkg-outputs"):
        await on_onert(onert_models.chained(tmp_path, pkg_outputs=outputs))


async def test_no_setting_outlives_its_session(tmp_path):
    before = dict(os.environ)
    folder = onert_models.chained(tmp_path, config="CPU_MEMORY_PLANNER=None\nNUM_THREADS=x\n")
    for model in folder, models.dense():
        await (await on_onert(model, threads=2)).aclose()
    getenv = ctypes.CDLL(None).getenv
    assert dict(os.environ) == before and not getenv(b"NUM_THREADS")


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (models.add((1,) * 7), "rank 7"),
        (onert_models.custom(), "custom operator 'Twice'"),
        (models.identity(np.float16), "type"),
        (models.where(), "WHERE"),
        (onert_models.rounded(np.int8), "cannot turn floats into int8"),
        (onert_models.without_old_codes(onert_models.rounded(np.uint8)), "deprecated_builtin_code"),
    ],
    ids=["rank", "custom", "type", "operator", "int8", "codes"],
)
async def test_models_that_onert_cannot_run_are_refused_with_no_trial_process(model, words):
    with pytest.raises(ModelError, match=words):
        await on_onert(model, isolation="thread")


async def test_a_valid_model_that_crashes_onert_is_an_error():
    with pytest.raises(ModelError, match="crashed"):
        await on_onert(corpus("models", "while_000.circle"))
