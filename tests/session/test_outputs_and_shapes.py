"""`outputs=` and `input_shapes=`, on every engine and format."""

import asyncio
import functools

import flatbuffers
import numpy as np
import openvino
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers
from support import engines, onnx_models, tflite_models
from support.needs import corpus
from support.onnx_models import node

from asyncnnfw import InputError, ModelError, UnsupportedError, open_session

pytestmark = pytest.mark.asyncio
A, B = np.float32([[1, 2, 3, 4]]), np.float32([[10, 20, 30, 40]])
KERNEL = np.random.default_rng(0).normal(size=(2, 3, 3, 1)).astype(np.float32)


def as_ir(model, folder):
    openvino.save_model(openvino.Core().read_model(model), folder / "model.xml", False)
    return folder / "model.xml"


async def check_choice(opener):
    async with opener as session:
        assert [info.name for info in session.outputs] == ["product", "difference"]
        outputs = await session.run({"a": A, "b": B})
    assert outputs.keys() == ("product", "difference")
    np.testing.assert_array_equal(outputs.values(), [B * A, B - A])


@engines.each()
async def test_outputs_are_those_that_are_named_in_that_order(target):
    await check_choice(target.open(target.models.fan_out(), outputs=["product", "difference"]))


async def test_outputs_of_ir_and_in_a_worker_process(tmp_path):
    model = as_ir(onnx_models.fan_out(), tmp_path)
    await check_choice(open_session(model, outputs=("product", "difference"), isolation="process"))


@engines.each(engines.TFLITE, but=["armnn"])
async def test_outputs_belong_to_the_chosen_signature(target):
    async with target.open(
        tflite_models.two_signatures(), signature="add", outputs=["add_y:0"]
    ) as session:
        assert session.signatures == ("sub", "add")
        np.testing.assert_array_equal((await session.run([A, B]))["y"], A + B)


async def test_an_output_that_is_left_out_is_not_computed():
    """It would fail the run, and it would keep the rows from sharing a batch."""
    nodes = [node("Neg", "ids", "y"), node("Gather", "table ids", "rows")]
    nodes.append(node("ReduceSum", "rows", "total", keepdims=0))
    ids = (np.int64, ["n", 1])
    model = onnx_models.build(
        nodes, {"ids": ids}, {"total": [], "y": ids}, {"table": onnx_models.TABLE}
    )
    graph = tflite_models.Graph()
    x = graph.input("ids", (1, 1), np.int64)
    table = graph.constant(tflite_models.TABLE)
    graph.op("GATHER", [table, x], [graph.output("rows", (1, 1, 4))], "GatherOptions")
    graph.op("NEG", [x], [graph.output("y", (1, 1), np.int64)])
    for each in model, tflite_models.build(graph):
        async with open_session(each, outputs=["y"]) as session:
            assert session.batching.enabled
            assert (await session.run([[[999]]]))[0].tolist() == [[-999]]


async def test_a_rewritten_model_keeps_its_weight_files(tmp_path):
    data, weights = tflite_models.apart(tflite_models.dense())
    (tmp_path / "weights.bin").write_bytes(weights)
    (tmp_path / "model.tflite").write_bytes(data)
    x = np.ones((2, 16), np.float32)
    for path in (
        tmp_path / "model.tflite",
        onnx_models.save_apart(onnx_models.dense(), tmp_path / "a"),
    ):
        async with open_session(path, outputs=["y"], input_shapes={"x": (2, 16)}) as session:
            np.testing.assert_allclose(
                (await session.run(x))[0], onnx_models.dense_reference(x), atol=1e-5
            )


def convolution(kind, size=8):
    if kind == "onnx":
        nodes = [node("Transpose", "x", "a", perm=[0, 3, 1, 2]), node("Conv", "a kernel", "b")]
        nodes.append(node("Transpose", "b", "y", perm=[0, 2, 3, 1]))
        shapes = {"x": [1, size, size, 1]}, {"y": [1, size - 2, size - 2, 2]}
        return onnx_models.build(nodes, *shapes, {"kernel": KERNEL.transpose(0, 3, 1, 2)})
    graph, result = tflite_models.Graph(), (1, size - 2, size - 2, 2)
    x, middle = graph.input("x", (1, size, size, 1)), graph.tensor(result)
    operands = [x, graph.constant(KERNEL), graph.constant(np.zeros(2, np.float32))]
    graph.op("CONV_2D", operands, [middle], "Conv2DOptions", padding=1, strideW=1, strideH=1)
    graph.op(
        "ADD",
        [middle, graph.constant(np.zeros(1, np.float32))],
        [graph.output("y", result)],
        "AddOptions",
    )
    return tflite_models.build(graph)


async def check_convolution(opener, shape, sizes):
    images = [
        np.random.default_rng(i).random((1, *size, 1), np.float32) for i, size in enumerate(sizes)
    ]
    async with opener as session:
        assert session.inputs[0].shape == shape
        results = await asyncio.gather(*map(session.run, images))
        with pytest.raises(InputError, match="needs shape"):
            await session.run(np.ones((1, 8, 8, 1), np.float32))
    for image, (y,) in zip(images, results, strict=True):
        windows = np.lib.stride_tricks.sliding_window_view(image[..., 0], (3, 3), (1, 2))
        np.testing.assert_allclose(
            y, np.einsum("nhwij,cij->nhwc", windows, KERNEL[..., 0]), atol=1e-5
        )
        assert all(a in (None, b) for a, b in zip(session.outputs[0].shape, y.shape, strict=True))


@engines.each(but=["armnn", "onert"])
@pytest.mark.parametrize(
    ("shape", "sizes"),
    [((1, 12, 20, 1), [(12, 20)] * 9), ((None, None, 5, 1), [(4, 5), (30, 5), (4, 5)])],
)
async def test_a_static_convolution_runs_at_another_size(target, shape, sizes):
    opener = target.open(convolution(target.format), input_shapes={"x": shape})
    await check_convolution(opener, shape, sizes)


async def test_ir_runs_at_another_size(tmp_path):
    shape, model = (1, 12, 20, 1), as_ir(convolution("onnx"), tmp_path)
    await check_convolution(open_session(model, input_shapes={"x": shape}), shape, [(12, 20)])


@engines.each(but=["armnn", "onert"])
async def test_a_size_that_the_weights_rule_out_fails_the_open(target):
    with pytest.raises(ModelError):
        await target.open(target.models.dense(batch=1), input_shapes={"x": (1, 7)})


@engines.each(but=["armnn"])
async def test_a_dynamic_size_can_be_fixed(target):
    x = np.ones((3, 16), np.float32)
    async with target.open(target.models.dense(batch=None), input_shapes={"x": (3, 16)}) as session:
        assert session.inputs[0].shape == (3, 16)
        (y,) = await session.run(x)
    np.testing.assert_allclose(y, target.models.dense_reference(x), atol=1e-5)


async def test_a_range_bounds_a_dynamic_size():
    shapes = {"ids": (None, range(2, 9))}
    async with open_session(onnx_models.embedding(), input_shapes=shapes) as session:
        assert session.inputs[0].shape == (None, None)
        assert session.batching.enabled
        for length in 2, 8:
            assert (await session.run(np.ones((3, length), int)))[0].shape == (3, length, 4)
        for length in 1, 9:
            with pytest.raises(InputError, match="'ids' needs a size from 2 to 8 on axis 1"):
                await session.run(np.ones((1, length), int))
        await session.reload(onnx_models.embedding())
        with pytest.raises(InputError, match="from 2 to 8"):
            await session.run(np.ones((1, 9), int))


@pytest.mark.parametrize("models", [onnx_models, tflite_models])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["produce"]}, "no output 'produce', only .*; did you mean 'product'"),
        ({"outputs": ["sum", "sum"]}, "each output once"),
        ({"outputs": "sum"}, "a list of one or more names"),
        ({"outputs": []}, "a list of one or more names"),
        ({"input_shapes": {"c": (1, 4)}}, "no input 'c'"),
        ({"input_shapes": {"a": (4,)}}, "needs 2 sizes for 'a'"),
        ({"input_shapes": {"a": (-1, 4)}}, "input_shapes must be"),
        ({"input_shapes": {"a": (1, range(4, 2))}}, "input_shapes must be"),
        ({"input_shapes": {"a": 4}}, "input_shapes must be"),
        ({"input_shapes": [(1, 4)]}, "input_shapes must be"),
    ],
)
async def test_a_wrong_option_says_what_is_wrong(models, options, message):
    with pytest.raises(InputError, match=message):
        await open_session(models.fan_out(), **options)


async def test_what_cannot_be_changed_says_so():
    with pytest.raises(UnsupportedError, match="need an ONNX, TFLite or IR file"):
        await open_session(corpus("models", "while_000.circle"), outputs=["y"])
    with pytest.raises(ModelError, match="no engine can run"):
        await open_session(tflite_models.dense(), input_shapes={"x": (1, 7)})
    engines.require("armnn")
    with pytest.raises(UnsupportedError, match="armnn runs only the shapes"):
        await open_session(convolution("tflite"), engine="armnn", input_shapes={"x": (1, 9, 9, 1)})


async def test_a_small_file_that_unpacks_to_a_huge_one_is_refused():
    class Repeated:
        """Every use of it leads to the same place in the file."""

        def __init__(self, table):
            self.Pack = functools.cache(table.Pack)

    model = schema.ModelT.InitFromPackedBuf(tflite_models.hidden_variable())
    graph = model.subgraphs[0]
    graph.tensors += [Repeated(graph.tensors[0])] * 10_000
    model.subgraphs = [Repeated(graph)] * 10_000
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    for options in {}, {"outputs": ["y"]}:
        with pytest.raises(ModelError, match="its tables overlap"):
            await open_session(bytes(builder.Output()), **options)


def detector():
    graph = tflite_models.Graph(None)
    operands = [graph.input("boxes", (1, 6, 4)), graph.input("scores", (1, 6, 3))]
    operands.append(graph.constant(np.random.default_rng(0).random((6, 4), np.float32)))
    results = [graph.output(name, ()) for name in ("found", "classes", "sure", "count")]
    graph.op("CUSTOM", operands, results)
    options = {f"{name}_scale": 5.0 for name in "xyhw"} | {"num_classes": 2}
    options |= {"max_detections": 5, "max_classes_per_detection": 1}
    options |= {"nms_score_threshold": 0.1, "nms_iou_threshold": 0.5}
    graph.operators[0][1].customOptions = list(flexbuffers.Dumps(options))
    return tflite_models.build(graph, custom="TFLite_Detection_PostProcess")


async def test_the_outputs_of_detection_post_processing_have_their_true_shapes():
    request = [np.zeros((1, 6, 4), np.float32), np.full((1, 6, 3), 0.5, np.float32)]
    stock = Interpreter(model_content=detector())
    stock.allocate_tensors()
    shapes = [tuple(details["shape"]) for details in stock.get_output_details()]
    async with open_session(detector()) as session:
        assert [info.shape for info in session.outputs] == shapes
        assert [array.shape for array in await session.run(request)] == shapes
    async with open_session(detector(), outputs=["count", "found"]) as session:
        assert [info.shape for info in session.outputs] == [(1,), (1, 5, 4)]


async def test_a_tflite_tensor_of_unknown_rank_is_told_from_a_scalar():
    graph = tflite_models.Graph()
    x, y = graph.input("x", ()), graph.output("y", ())
    graph.op("ADD", [x, graph.input("scalar", ())], [y], "AddOptions")
    graph.tensors[x].hasRank = graph.tensors[y].hasRank = False
    async with open_session(tflite_models.build(graph)) as session:
        assert [info.shape for info in session.inputs + session.outputs] == [None, (), None]
        for value in A, A[0], A[0, 0], A[None]:
            np.testing.assert_array_equal(
                (await session.run([value, 1]))[0], value + 1, strict=True
            )
