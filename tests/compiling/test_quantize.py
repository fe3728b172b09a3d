"""`quantize`, with the makers' real tools."""

import asyncio
import importlib.util
import threading

import numpy as np
import psutil
import pytest
from support import ml_models, onnx_models, tflite_models
from support.engines import require
from support.needs import corpus, corpus_cases, installed, package
from support.onert_models import edited
from support.onnx_models import build, node

import asyncnnfw
from asyncnnfw import InputError, ModelError, UnsupportedError
from asyncnnfw._runtime.jobs import watching

installed("litert_quantizer")
pytestmark = pytest.mark.asyncio

X = np.random.default_rng(0).normal(size=(32, 64)).astype(np.float32)
WEIGHTS = np.random.default_rng(1).normal(size=(64, 64)).astype(np.float32)


def distance(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


async def swapped(model, path, request, **options):
    """The request's outputs before and after a reload, and how the new model batches."""
    async with asyncnnfw.open_session(model, **options) as session:
        before = await session.run(request)
        await session.reload(path)
        return before, await session.run(request), session.batching


@pytest.mark.parametrize("models", [onnx_models, tflite_models], ids=["onnx", "tflite"])
@pytest.mark.parametrize("batch", [None, 5])
async def test_the_result_takes_the_models_place_and_the_report_is_true(tmp_path, models, batch):
    model, path = models.dense(64, batch=batch), tmp_path / "small"
    report = await asyncnnfw.quantize(model, path, examples=[X[:0], X[:20], {"x": X[20:]}])
    (before,), (after,), batching = await swapped(model, path, X)
    assert batching.evidence == "proved"
    assert (report.size, report.original_size) == (path.stat().st_size, len(model))
    assert report.size < 0.45 * len(model)
    assert report.errors == {"y": report.error}
    assert 0 < distance(after, before) == pytest.approx(report.error, rel=0.05)
    assert report.error < 0.05
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["mnist.onnx", "resnet8_float.tflite"])  # Opset 8; no signature.
async def test_public_models_keep_their_labels(tmp_path, name):
    model, cases = corpus("models", name), corpus_cases(name)
    await asyncnnfw.quantize(model, tmp_path / name, examples=[inputs for inputs, *_ in cases])
    rows = np.concatenate([inputs[0] for inputs, *_ in cases])
    _, (scores,), batching = await swapped(model, tmp_path / name, rows)
    assert scores.argmax(1).tolist() == [label for *_, label in cases]
    assert batching.evidence == "proved"


async def test_tflite_weights_in_float16_are_quantized_too(tmp_path):
    name = "blazeface_fp16.tflite"
    model, cases = corpus("models", name), corpus_cases(name)
    report = await asyncnnfw.quantize(model, tmp_path / name, examples=[c[0] for c in cases])
    assert report.size < report.original_size and report.error < 0.2
    async with asyncnnfw.open_session(tmp_path / name) as session:
        for inputs, _, has_face in cases:
            assert ((await session.run(inputs))[1].max() > 0) == has_face


async def test_onnx_weights_in_float16_are_quantized_too(tmp_path):
    port, x = (np.float16, ["n", 64]), X.astype(np.float16)
    constants = {"w": WEIGHTS.astype(np.float16)}
    model = build([node("MatMul", "x w", "y")], {"x": port}, {"y": port}, constants)
    report = await asyncnnfw.quantize(model, tmp_path / "q", examples=[x])
    assert report.size < 0.8 * report.original_size and report.error < 0.05


async def test_an_old_tflite_file_keeps_its_names_and_its_lack_of_a_signature(tmp_path):
    def age(tree):
        for code in tree.operatorCodes:
            code.builtinCode = 0  # Old files have only the deprecated field.
        for tensor in tree.subgraphs[0].tensors[3:]:
            tensor.name = "twin"

    model = edited(tflite_models.dense(64, signature=None), age)
    report = await asyncnnfw.quantize(model, tmp_path / "q", examples=[X])
    assert report.error < 0.05
    async with asyncnnfw.open_session(tmp_path / "q") as session:
        assert session.signatures == ()
        assert (await session.run({"x": X}))["y"].shape == X.shape


async def test_other_signatures_stay_as_they_were(tmp_path):
    a, b = X[:1, :4], X[1:2, :4]
    await asyncnnfw.quantize(tflite_models.two_signatures(), tmp_path / "q", examples=[[a, b]])
    async with asyncnnfw.open_session(tmp_path / "q", signature="add") as session:
        assert session.signatures == ("sub", "add")
        assert np.array_equal((await session.run({"a": a, "b": b}))["y"], a + b)


async def test_onert_refuses_the_result_and_goes_on_with_the_original(tmp_path):
    """onert crashes on the tool's own output, and would answer wrongly if it did not."""
    require("onert")
    model = tflite_models.dense(64)
    await asyncnnfw.quantize(model, tmp_path / "q", examples=[X])
    options = {"engine": "onert", "isolation": "thread"}
    async with asyncnnfw.open_session(model, **options) as session:
        with pytest.raises(ModelError, match=r"floats into int8.*nnfw\.Session\.quantize"):
            await session.reload(tmp_path / "q")
        assert distance((await session.run(X))[0], tflite_models.dense_reference(X)) < 1e-5


async def test_operators_that_spoil_the_result_stay_in_float(tmp_path):
    """Adding a mask of -10,000, as a transformer does, leaves no steps for the scores."""
    nodes = [node("MatMul", "x w", "s"), node("Add", "s mask", "m"), node("Softmax", "m", "y")]
    constants = {"w": WEIGHTS / 8, "mask": np.float32([0, -1e4] * 32)}
    model = build(nodes, {"x": ["n", 64]}, {"y": ["n", 64]}, constants)
    report = await asyncnnfw.quantize(model, tmp_path / "q", examples=[X])
    assert report.error < 0.05 and report.size < len(model) / 2


def onnx_detector():
    nodes = [node("MatMul", "x wide", "boxes"), node("MatMul", "x w", "s")]
    nodes += [node("Sigmoid", "s", "scores"), node("Concat", "boxes scores", "y", axis=1)]
    constants = {"wide": WEIGHTS.T * 40, "w": WEIGHTS.T / 8}
    return build(nodes, {"x": ["n", 64]}, {"y": ["n", 128]}, constants)


def tflite_detector():
    graph = tflite_models.Graph()
    x, (boxes, s, scores) = graph.input("x", (None, 64)), map(graph.tensor, [(None, 64)] * 3)
    for weights, y in (WEIGHTS * 40, boxes), (WEIGHTS / 8, s):
        graph.op("FULLY_CONNECTED", [x, graph.constant(weights), -1], [y], "FullyConnectedOptions")
    graph.op("LOGISTIC", [s], [scores])
    y = graph.output("y", (None, 128))
    graph.op("CONCATENATION", [boxes, scores], [y], "ConcatenationOptions", axis=1)
    return tflite_models.build(graph)


@pytest.mark.parametrize("detector", [onnx_detector, tflite_detector])
async def test_scores_are_joined_to_boxes_in_float(tmp_path, detector):
    report = await asyncnnfw.quantize(detector(), tmp_path / "q", examples=[X])
    (before,), (after,), _ = await swapped(detector(), tmp_path / "q", X)
    assert report.form == "static"
    assert distance(after[:, 64:], before[:, 64:]) <= report.error * 1.001 < 0.05


@pytest.mark.parametrize("row", [7, 9], ids=["calibrates", "held out"])
async def test_a_marker_value_leads_to_a_scale_for_each_row(tmp_path, row):
    model, x = onnx_models.dense(64), np.vstack([X, -X])
    x[row, 3] = -9999
    report = await asyncnnfw.quantize(model, tmp_path / "q", examples=[x])
    (before,), (after,), _ = await swapped(model, tmp_path / "q", x)
    assert report.form == "per-row"
    assert max(map(distance, after, before)) < 0.05


async def test_rows_that_did_not_calibrate_are_judged_apart(tmp_path):
    model, x = onnx_models.dense(64), np.vstack([X, -X])
    x[4::5] *= 2.5  # Every fifth row is held out, so these are clipped.
    report = await asyncnnfw.quantize(model, tmp_path / "q", examples=[x], max_error=None)
    (before,), (after,), _ = await swapped(model, tmp_path / "q", x[4::5])
    assert 0.1 < report.error == pytest.approx(distance(after, before), rel=0.01)


async def test_nothing_is_written_beyond_max_error(tmp_path):
    (tmp_path / "q").write_text("old")
    with pytest.raises(ModelError, match=r"off by \d\.\d% in output 'y'.* 0\.1%.*max_error"):
        await asyncnnfw.quantize(
            onnx_models.dense(64), tmp_path / "q", examples=[X], max_error=1e-3
        )
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
async def test_a_module_is_exported_first(tmp_path):
    torch = package("torch")
    installed("onnxscript")
    torch.manual_seed(0)
    module = torch.nn.Linear(64, 64).eval()
    await asyncnnfw.quantize(module, tmp_path / "q", examples=[X])
    async with asyncnnfw.open_session(tmp_path / "q") as session:
        (y,) = await session.run(X)
    assert 0.001 < distance(y, module(torch.from_numpy(X)).detach().numpy()) < 0.05
    with pytest.raises(InputError, match="examples"):
        await asyncnnfw.quantize(module, tmp_path / "q")


async def test_weight_files_are_read(tmp_path):
    model = onnx_models.save_apart(onnx_models.dense(64), tmp_path / "apart")
    report = await asyncnnfw.quantize(model, tmp_path / "q", examples=[X])
    assert report.original_size == sum(file.stat().st_size for file in model.parent.iterdir())
    (before,), (after,), _ = await swapped(model, tmp_path / "q", X)
    assert distance(after, before) < 0.05


@pytest.mark.parametrize("listed", ["shift", "shift w"])
async def test_optional_inputs_stay_but_listed_weights_become_constant(tmp_path, listed):
    constants = {"w": WEIGHTS, "shift": np.zeros(64, np.float32)}
    inputs = {"x": ["n", 64]} | {name: list(constants[name].shape) for name in listed.split()}
    nodes = [node("MatMul", "x w", "p"), node("Add", "p shift", "y")]
    model, shifted = build(nodes, inputs, {"y": ["n", 64]}, constants), {"x": X, "shift": X[0] * 9}
    report = await asyncnnfw.quantize(model, tmp_path / "q", examples=[X, shifted])
    assert report.size < len(model) / 2
    async with asyncnnfw.open_session(model) as session:
        await session.reload(tmp_path / "q")
        assert [info.name for info in session.optional_inputs] == ["shift"]
        assert distance((await session.run(X))[0], X @ WEIGHTS) < 0.05
        assert distance((await session.run(shifted))[0], X @ WEIGHTS + X[0] * 9) < 0.05


async def test_a_classifiers_labels_are_counted_and_its_maps_are_measured(tmp_path):
    nodes = [
        node("MatMul", "x w", "s"),
        node("ArgMax", "s", "label", axis=1, keepdims=0),
        ml_models.ml_node("ZipMap", "s", "scores", classlabels_int64s=range(64)),
    ]
    outputs = {"label": (np.int64, ["n"]), "scores": ml_models.maps("scores", int)}
    model = build(nodes, {"x": ["n", 64]}, outputs, {"w": WEIGHTS})
    x = np.random.default_rng(2).normal(size=(1000, 64)).astype(np.float32)
    report = await asyncnnfw.quantize(model, tmp_path / "q", examples=[x])
    (before, _), (after, maps), _ = await swapped(model, tmp_path / "q", x)
    assert 0 < report.errors["label"] == np.mean(before != after)
    scores = np.array([list(row.values()) for row in maps])
    assert report.errors["scores"] == pytest.approx(distance(scores, x @ WEIGHTS), rel=0.01)


@pytest.mark.parametrize("models", [onnx_models, tflite_models], ids=["onnx", "tflite"])
async def test_a_model_may_replace_its_own_file_but_only_once(tmp_path, models):
    path = tmp_path / "model"
    path.write_bytes(models.dense(64))
    await asyncnnfw.quantize(path, path, examples=[X])
    quantized = path.read_bytes()
    with pytest.raises(ModelError, match="quantized already"):
        await asyncnnfw.quantize(path, path, examples=[X])
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [quantized]


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"examples": []}, InputError, "one or more requests"),
        ({"examples": X}, InputError, "one or more requests"),
        ({"examples": [X, X[:, :3]]}, InputError, "example 1 .* needs shape"),
        ({"examples": [X * np.nan]}, InputError, "example 0 .* NaN"),
        ({"examples": [X, X * np.inf]}, InputError, "example 1 .* infinity"),
        ({"examples": [X[:0]]}, InputError, "every example is empty"),
        ({"precision": "int4"}, InputError, "precision must be 'int8'"),
        ({"max_error": -1}, InputError, "max_error must be a share"),
        ({"max_error": np.nan}, InputError, "max_error must be a share"),
        ({"max_error": "5%"}, InputError, "max_error must be a share"),
        ({"model": np.negative}, InputError, "ONNX or TFLite"),
        ({"model": b"no model"}, ModelError, "is not a TFLite"),
        ({"model": b"<net >"}, UnsupportedError, "is ir"),
        ({"model": onnx_models.identity(shape=("n", 64))}, ModelError, "no float operator"),
        ({"model": tflite_models.elementwise(shape=(None, 64))}, ModelError, "no float operator"),
    ],
)
async def test_what_cannot_be_quantized_is_refused_and_writes_nothing(
    tmp_path, change, kind, message
):
    arguments = {"model": onnx_models.dense(64), "path": tmp_path / "q", "examples": [X]}
    with pytest.raises(kind, match=message):
        await asyncnnfw.quantize(**arguments | change)
    assert list(tmp_path.iterdir()) == []


async def test_without_the_tool_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UnsupportedError, match=r"litert_quantizer.*\[quantize\]"):
        await asyncnnfw.quantize(tflite_models.dense(64), tmp_path / "q", examples=[X])


def tools():
    return [each for each in psutil.Process().children() if "quantizing" in str(each.cmdline())]


async def test_cancelling_stops_the_tool_and_leaves_the_old_file(tmp_path):
    (tmp_path / "q").write_text("old")
    loop, seen = asyncio.get_running_loop(), []

    def cancel_in_the_middle(description, *_):
        if description == "Preparing the graph":
            seen.append((threading.current_thread(), *tools()))
            seen[0][1].suspend()  # So only being killed can end it.
            loop.call_soon_threadsafe(task.cancel)

    with watching(cancel_in_the_middle):
        job = asyncnnfw.quantize(onnx_models.dense(64), tmp_path / "q", examples=[X])
        task = asyncio.create_task(job)
    with pytest.raises(asyncio.CancelledError):
        await task
    ((thread, tool),) = seen
    await asyncio.to_thread(thread.join)
    assert not tool.is_running()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


async def test_a_tool_that_crashes_is_an_error(tmp_path):
    with watching(lambda step, *_: step == "Preparing the graph" and tools()[0].kill()):
        with pytest.raises(ModelError, match="quantizer crashed"):
            await asyncnnfw.quantize(tflite_models.dense(64), tmp_path / "q", examples=[X])
    assert list(tmp_path.iterdir()) == []
