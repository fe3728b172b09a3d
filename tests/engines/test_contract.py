"""What every engine promises. One that cannot do a thing must refuse it, never get it wrong."""

import platform

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import onnx_models, tflite_models
from support.adapter import rows
from support.engines import ONNX, TFLITE, each
from support.pools import outcomes

import asyncnnfw
from asyncnnfw import InferenceError, InputError, ModelError, UnsupportedError
from asyncnnfw._tensors.dtypes import DTYPES

pytestmark = pytest.mark.asyncio

REFUSALS = (ModelError, UnsupportedError)
MISSING_TYPES = {
    "onert": "int16 uint16 uint32 uint64 float16 float64",
    "openvino": "float64",
    "armnn": "bool int8 uint8 int64 uint16 uint32 uint64 float16 float64",
}
if platform.machine() == "aarch64":
    MISSING_TYPES["armnn"] += " int16"  # Only CpuRef has it.


async def run_once(target, model, *inputs, **options):
    async with target.open(model, **options) as session:
        return await session.run(inputs)


def assert_same(got, expected):
    assert_array_equal(got, expected, strict=True)


@each()
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
async def test_the_extremes_of_every_dtype_pass_through(target, dtype):
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo("u1" if dtype == "?" else dtype)
    x = np.array([[limits.min, limits.max, 0, 1]], dtype)
    if target.engine == "openvino" and dtype.kind in "iu":
        x = x.clip(max(limits.min, -(2**31)), min(limits.max, 2**31 - 1))
    try:
        (y,) = await run_once(target, target.models.identity(dtype, (1, 4)), x, batching=False)
    except REFUSALS:
        if dtype.name not in MISSING_TYPES.get(target.engine, "").split():
            raise
    else:
        assert_same(y, x)


@each(but=["armnn"])
async def test_scalars_keep_their_rank(target):
    (y,) = await run_once(target, target.models.add(()), np.float32(1.5), np.float32(2))
    assert_same(y, np.array(3.5, np.float32))


@each(but=["armnn"])
async def test_dynamic_dimensions_take_any_size_in_any_order(target):
    requests = [[rows(m, n), rows(m, n) * 3] for m in (3, 1, 17, 3) for n in (5, 1, 40, 5)]
    async with target.open(target.models.add((None, None))) as session:
        assert session.inputs[0].shape == session.outputs[0].shape == (None, None)
        for (a, b), (y,) in zip(requests, await outcomes(session, requests), strict=True):
            assert_same(y, a + b)


@each(but=["armnn"])
@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
async def test_empty_tensors_give_empty_results(target, shape):
    empty, full = np.ones(shape, np.float32), rows(2, 4)
    async with target.open(target.models.add((None, None))) as session:
        if target.engine == "onert":
            with pytest.raises(InputError, match="empty"):
                await session.run([empty, empty])
        else:
            assert_same((await session.run([empty, empty]))[0], empty)
        assert_same((await session.run([full, full]))[0], 2 * full)


@each(but=["onert", "armnn"])  # They lack the operator.
async def test_output_shapes_follow_the_data(target):
    is_onnx = target.format == "onnx"
    model = onnx_models.nonzero((6,), bool) if is_onnx else tflite_models.where()
    masks = [np.arange(6) < count for count in (2, 6, 0, 1, 6, 3)]
    async with target.open(model) as session:
        for mask, (y,) in zip(masks, await outcomes(session, masks), strict=True):
            assert_same(y.T if is_onnx else y, np.argwhere(mask))


@each()
@pytest.mark.parametrize("batch", [1, 4, None])
async def test_concurrent_callers_get_their_own_rows(target, batch):
    requests = [rows(100, 16)[i : i + 1] for i in range(100)]
    async with target.open(target.models.dense(batch=batch), workers=3) as session:
        for x, (y,) in zip(requests, await outcomes(session, requests), strict=True):
            assert_allclose(y, tflite_models.dense_reference(x), atol=1e-4, strict=True)
        # These two keep to the number of rows that the file declares.
        if batch != 1 or target.engine not in ("onnxruntime", "armnn"):
            assert session.batching.enabled or (target.engine, batch) == ("armnn", None)


@each()
async def test_names_and_order_are_the_files(target):
    a, b = rows(1, 4), rows(2, 4)[1:]
    async with target.open(target.models.fan_out()) as session:
        assert session.engine == target.engine
        assert [info.name for info in session.inputs] == ["b", "a"]
        assert [info.name for info in session.outputs] == ["sum", "difference", "product"]
        for request in ([b, a], {"a": a, "b": b}):
            assert_allclose(list(await session.run(request)), [b + a, b - a, b * a], atol=1e-6)


@each(TFLITE)
async def test_a_tensor_answers_to_its_own_name_too(target):
    a, b = rows(1, 4), rows(2, 4)[1:]
    async with target.open(tflite_models.fan_out()) as session:
        outputs = await session.run({"serving_default_a:0": a, "b": b})
    assert_same(outputs["serving_default_difference:0"], b - a)
    async with target.open(tflite_models.fan_out(signature=None)) as session:
        assert session.signatures == ()
        assert_same((await session.run({"a": a, "b": b}))["difference"], b - a)


def with_spare_parts(format):
    """Inputs (unused, x) to outputs (y, x, twin), where y and twin are both x + x."""
    if format == "onnx":
        nodes = [onnx_models.node("Add", "x x", "y"), onnx_models.node("Identity", "y", "twin")]
        outputs = {name: [1, 4] for name in ("y", "x", "twin")}
        return onnx_models.build(nodes, {"unused": [1, 2], "x": [1, 4]}, outputs)
    graph = tflite_models.Graph()
    graph.input("unused", (1, 2))
    x, y = graph.input("x", (1, 4)), graph.output("y", (1, 4))
    graph.op("ADD", [x, x], [y], "AddOptions")
    graph.outputs |= {"x": x, "twin": y}
    return tflite_models.build(graph)


@each()
async def test_an_input_may_be_unused_and_an_output_may_repeat_another_tensor(target):
    x = rows(1, 4)
    try:
        outputs = await run_once(target, with_spare_parts(target.format), rows(1, 2), x)
    except ModelError:
        if target.engine not in ("onert", "armnn"):
            raise
    else:
        assert_same(list(outputs), [2 * x, x, 2 * x])


@each(ONNX, but=["openvino"])  # It refuses the model.
async def test_an_output_may_have_a_rank_that_only_the_run_tells(target):
    inputs, outputs = {"x": [6], "shape": (np.int64, [None])}, {"y": (np.float32, None)}
    model = onnx_models.build([onnx_models.node("Reshape", "x shape", "y")], inputs, outputs)
    x = np.arange(6, dtype=np.float32)
    assert_same((await run_once(target, model, x, np.array([2, 3])))[0], x.reshape(2, 3))


@each(TFLITE)
async def test_tensors_that_share_a_name_are_never_mixed_up(target):
    graph, x = tflite_models.Graph(), rows(1, 4)
    source, y = graph.input("x", (1, 4)), graph.output("y", (1, 4))
    double, square = (graph.tensor((1, 4), name="same") for _ in range(2))
    graph.op("ADD", [source, source], [double], "AddOptions")
    graph.op("MUL", [source, source], [square], "MulOptions")
    graph.op("SUB", [double, square], [y], "SubOptions")
    try:
        assert_allclose(
            (await run_once(target, tflite_models.build(graph), x))[0], 2 * x - x * x, atol=1e-5
        )
    except ModelError:
        if target.engine != "openvino":
            raise


@each(TFLITE, but=["armnn"])  # It reads only files of one subgraph.
@pytest.mark.parametrize(("signature", "sign"), [(None, -1), ("sub", -1), ("add", 1)])
async def test_a_signature_picks_its_graph(target, signature, sign):
    a, b = rows(1, 4), rows(2, 4)[1:]
    async with target.open(tflite_models.two_signatures(), signature=signature) as session:
        assert session.signatures == ("sub", "add")
        assert_same((await session.run({"a": a, "b": b}))["y"], a + sign * b)


@each()
async def test_an_unknown_signature_is_refused(target):
    with pytest.raises(ModelError, match="no signature"):
        await target.open(target.models.add(), signature="other")


@each(TFLITE)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
async def test_a_quantized_model_takes_integers_or_with_float_io_floats(target, dtype):
    model, x = tflite_models.quantized(dtype=dtype), np.array([[-5, -0.25, 0, 4]], np.float32)
    offset = 128 if dtype == np.uint8 else 0
    async with target.open(model) as session:
        (source,), (result,) = session.inputs, session.outputs
        assert (source.scale, source.zero_point) == (pytest.approx(0.05), 3 + offset)
        assert (result.scale, result.zero_point) == (0.125, 5 + offset)
        (y,) = await session.run(np.round(x / 0.05 + 3 + offset).astype(dtype))
        assert_same(y, (16 * x + 5 + offset).astype(dtype))
        with pytest.raises(InputError):
            await session.run(x)
    assert_same((await run_once(target, model, x, float_io=True))[0], 2 * x)


@each(but=["armnn"])  # It lacks the operator.
async def test_only_the_request_with_an_id_past_the_table_fails(target):
    model = onnx_models.embedding([None]) if target.format == "onnx" else tflite_models.gather(None)
    ids = [0, 9, 3, 10, 4, -11, 5, 2**31 - 1, 7]
    async with target.open(model, workers=1) as session:
        results = await outcomes(session, [np.array([i]) for i in ids])
    for i, result in zip(ids, results, strict=True):
        if 0 <= i < 10:
            assert_same(result[0], target.models.TABLE[[i]])
        else:
            assert isinstance(result, InputError | InferenceError)


@each(but=["onnxruntime"])
async def test_strings_are_unsupported(target):
    with pytest.raises(UnsupportedError, match=r"input '.*x.*string"):
        await target.open(target.models.string_input())


@each(ONNX)
async def test_sequences_are_unsupported(target):
    with pytest.raises(UnsupportedError, match=r"input 'x'.*sequence"):
        await target.open(onnx_models.sequence_input())


@each(TFLITE, but=["litert"])
async def test_variable_tensors_are_refused_with_the_way_out(target):
    with pytest.raises(ModelError, match="state="):
        await target.open(tflite_models.hidden_variable())


@each()
async def test_a_device_that_is_not_there_is_never_replaced_by_the_cpu(target):
    found = {d.device for d in asyncnnfw.devices() if d.engine == target.engine and d.usable}
    for device in sorted({"gpu", "npu", "gpu:63", "cpu:1"} - found):
        for request in (device, ["cpu", device]):
            with pytest.raises(UnsupportedError):
                await target.open(target.models.add(), device=request)


@each()
async def test_an_unknown_option_is_an_error(target):
    with pytest.raises(InputError, match="turbo"):
        await target.open(target.models.add(), engine_options={"turbo": True})
