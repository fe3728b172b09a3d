"""`quantize` with no examples, which gives each row its own scale."""

import importlib.util

import numpy as np
import pytest
from support import onnx_models, tflite_models
from support.needs import installed
from support.onnx_models import build, node

import asyncnnfw
from asyncnnfw import InputError, ModelError

pytestmark = pytest.mark.asyncio

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(16, 64)).astype(np.float32)
W = RANDOM.normal(size=(64, 96)).astype(np.float32)
BIAS = RANDOM.normal(size=96).astype(np.float32) * 8
PORTS = {"x": ["n", 64]}, {"y": ["n", 96]}


async def answer(model, request):
    async with asyncnnfw.open_session(model) as session:
        assert session.batching.evidence == "proved"
        return (await session.run(request))[0]


def worst_row(got, expected):
    gaps, expected = np.float64(got) - expected, np.float64(expected)
    return max(np.linalg.norm(gaps, axis=-1) / np.linalg.norm(expected, axis=-1))


@pytest.mark.parametrize("models", [onnx_models, tflite_models], ids=["onnx", "tflite"])
async def test_no_row_is_clipped_or_changed_by_its_neighbours(tmp_path, models):
    if models is tflite_models:
        installed("litert_quantizer")
    model, path = models.dense(64, batch=None if models is tflite_models else "n"), tmp_path / "q"
    report = await asyncnnfw.quantize(model, path)
    assert report.form == "per-row" and 0 < report.error < 0.05
    assert report.size < 0.45 * len(model)
    x = X * np.float32([0, 1e-4, 1, 1e5] * 4)[:, None]
    together = await answer(path, x)
    assert worst_row(together, await answer(model, x)) < 0.05
    assert worst_row(together[2:3], await answer(path, x[2:3])) < 1e-5


@pytest.mark.parametrize("opset", [9, 13, 18])
@pytest.mark.parametrize(
    ("nodes", "constants", "expected"),
    [
        ([node("Gemm", "x w b", "y", transB=1)], {"w": W.T, "b": BIAS}, X @ W + BIAS),
        (
            [node("Gemm", "x w b", "y", alpha=0.5, beta=-2.0)],
            {"w": W, "b": BIAS[None]},
            X @ W / 2 - 2 * BIAS,
        ),
        ([node("Transpose", "t", "w"), node("MatMul", "x w", "y")], {"t": W.T}, X @ W),
        (
            [node("Cast", "h", "f", to=1), node("Reshape", "f s", "w"), node("MatMul", "x w", "y")],
            {"h": W.astype(np.float16).ravel(), "s": np.int64([-1, 96])},
            X @ W,
        ),
    ],
    ids=["gemm", "scaled gemm", "transposed", "cast and reshaped"],
)
async def test_weights_are_found_as_exporters_write_them(
    tmp_path, nodes, constants, expected, opset
):
    report = await asyncnnfw.quantize(build(nodes, *PORTS, constants, opset=opset), tmp_path / "q")
    assert report.size < W.nbytes * 0.4
    assert 0.001 < worst_row(await answer(tmp_path / "q", X), expected) < 0.03


async def test_a_float16_model_stays_one(tmp_path):
    ports = {"x": (np.float16, ["n", 64])}, {"y": (np.float16, ["n", 96])}
    model = build([node("MatMul", "x w", "y")], *ports, {"w": W.astype(np.float16)})
    await asyncnnfw.quantize(model, tmp_path / "q")
    y = await answer(tmp_path / "q", X.astype(np.float16))
    assert y.dtype == np.float16 and worst_row(y, X @ W) < 0.03


async def test_weights_that_are_listed_as_inputs_become_constant(tmp_path):
    model = build([node("MatMul", "x w", "y")], PORTS[0] | {"w": [64, 96]}, PORTS[1], {"w": W})
    await asyncnnfw.quantize(model, tmp_path / "q")
    async with asyncnnfw.open_session(model) as session:
        await session.reload(tmp_path / "q")
        assert not session.optional_inputs
        assert worst_row((await session.run(X))[0], X @ W) < 0.03


def encoder():
    """Attends over tokens with a mask, and gives the first token's result."""
    nodes = [
        node("Gather", "table ids", "h"),
        node("MatMul", "h wq", "q"),
        node("MatMul", "h wv", "v"),
        node("Transpose", "h", "k", perm=[0, 2, 1]),
        node("MatMul", "q k", "scores"),
        node("Cast", "attention_mask", "shown", to=9),
        node("Where", "shown zero lowest", "flat"),
        node("Unsqueeze", "flat second", "hidden"),
        node("Add", "scores hidden", "masked"),
        node("Softmax", "masked", "attention"),
        node("MatMul", "attention v", "mixed"),
        node("Gather", "mixed first", "y", axis=1),
    ]
    constants = {"table": W.T, "wq": W[:, :64] / 64, "wv": W[:, 32:], "zero": np.float32(0)}
    constants |= {"lowest": np.finfo("f").min, "second": np.int64([1]), "first": np.int64(0)}
    tokens = np.int64, ["n", "length"]
    return build(nodes, {"ids": tokens, "attention_mask": tokens}, {"y": ["n", 64]}, constants)


@pytest.mark.parametrize("form", ["per-row", "static"])
async def test_an_encoder_keeps_its_mask_and_its_proofs(tmp_path, form):
    ids = np.random.default_rng(1).integers(96, size=(40, 12))
    mask = np.ones_like(ids)
    examples = [[ids, mask]] if form == "static" else None  # None of them is padded.
    report = await asyncnnfw.quantize(encoder(), tmp_path / "q", examples=examples)
    assert report.form.startswith(form)
    mask[:, 5:] = 0
    async with asyncnnfw.open_session(tmp_path / "q") as session:
        assert (session.batching.evidence, session.batching.padding) == ("proved", "proved")
        (padded,) = await session.run([ids, mask])
        (short,) = await session.run([ids[:, :5], mask[:, :5]])
    assert worst_row(padded, short) < 1e-4
    assert worst_row(padded, await answer(encoder(), [ids, mask])) < 0.15


async def test_weight_files_are_merged_with_no_other_package(tmp_path, monkeypatch):
    model = onnx_models.save_apart(encoder(), tmp_path / "apart")
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "onnx" else find(n))
    await asyncnnfw.quantize(model, tmp_path / "q")
    request = [np.arange(96).reshape(8, 12), np.ones((8, 12), np.int64)]
    got = await answer((tmp_path / "q").read_bytes(), request)
    assert worst_row(got, await answer(model, request)) < 0.1


async def test_a_narrowing_product_stays_in_float_if_it_must(tmp_path):
    """One huge feature, which the second product ignores, leaves the others no steps."""
    second = W.T * (np.arange(96) > 0)[:, None].astype(np.float32)
    constants = {"w": W, "b": np.float32([1e4] + [0] * 95), "second": second}
    nodes = [node("Gemm", "x w b", "h"), node("MatMul", "h second", "y")]
    model = build(nodes, PORTS[0], {"y": ["n", 64]}, constants)
    report = await asyncnnfw.quantize(model, tmp_path / "q")
    assert report.form == "per-row-partial"
    assert worst_row(await answer(tmp_path / "q", X), X @ W @ second) < 0.03
    unlimited = await asyncnnfw.quantize(model, tmp_path / "q", max_error=None)
    assert unlimited.form == "per-row" and unlimited.error > 0.5


async def test_what_needs_examples_says_so(tmp_path):
    with pytest.raises(ModelError, match=r"no product with a constant.*give examples"):
        await asyncnnfw.quantize(onnx_models.add(), tmp_path / "q")
    nodes = [node("MatMul", "x w", "p"), node("Mul", "p gain", "y")]
    model = build(nodes, PORTS[0] | {"gain": []}, PORTS[1], {"w": W})
    with pytest.raises(InputError, match=r"'gain' is a scalar.*examples="):
        await asyncnnfw.quantize(model, tmp_path / "q")
    assert list(tmp_path.iterdir()) == []


async def test_a_model_is_quantized_only_once(tmp_path):
    await asyncnnfw.quantize(onnx_models.dense(64), tmp_path / "q")
    with pytest.raises(ModelError, match="quantized already"):
        await asyncnnfw.quantize(tmp_path / "q", tmp_path / "q")
