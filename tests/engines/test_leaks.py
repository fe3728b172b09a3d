"""The part of every engine's contract which says that no caller gets another's data."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import marks, onnx_models, tflite_cases, tflite_models
from support.engines import ONNX, TFLITE, each
from support.gpus import need_gpu
from support.needs import package
from support.npus import HEXAGON, need_hexagon
from support.onnx_models import node
from support.pools import gathering, outcomes

import asyncnnfw
from asyncnnfw import BatchPolicy, InferenceError, InputError

pytestmark = pytest.mark.asyncio
ISOLATIONS = pytest.mark.parametrize("isolation", ["thread", "process"])
GPU = {"device": "gpu", "engine_options": {"software_gpu": True, "cpu_fallback": True}}


async def check_mix(opener, marked, **counts):
    async with opener as session:
        ends = await marks.mix(session, marked, **counts)
    assert ends["failed"] and ends["completed"] > ends.total() / 2


@each()
@ISOLATIONS
@pytest.mark.parametrize("batching", [True, False])
async def test_no_answer_holds_anothers_mark(target, isolation, batching):
    if target.engine == "armnn":
        marked, batching = marks.MarkedDense(), BatchPolicy(max_size=4 if batching else 1)
    else:
        marked = marks.Marked(target.format)
    options = {"isolation": isolation, "batching": batching, "workers": 3}
    await check_mix(target.open(marked.model, **options), marked)


@each([ONNX[0], TFLITE[0]])
@ISOLATIONS
async def test_no_answer_on_a_gpu_holds_anothers_mark(target, isolation):
    need_gpu(target.engine)
    marked = marks.Marked(target.format)
    opener = target.open(marked.model, isolation=isolation, batching=BatchPolicy(max_size=4), **GPU)
    await check_mix(opener, marked, callers=4, requests=12)


@ISOLATIONS
async def test_no_answer_on_an_npu_holds_anothers_mark(isolation):
    need_hexagon()
    marked = marks.Marked("onnx")
    options = {"device": "npu", "engine_options": HEXAGON, "batching": BatchPolicy(max_size=4)}
    options["examples"] = [[np.full((1, 3, marks.WIDTH), n, "f"), [[n]]] for n in (1, 2, 3)]
    opener = asyncnnfw.open_session(marked.model, isolation=isolation, **options)
    await check_mix(opener, marked, callers=4, requests=12)


@pytest.mark.parametrize("engine", ["python", "torch"])
async def test_no_answer_of_python_code_holds_anothers_mark(engine):
    def model(x, pick):
        if x.shape[1] > marks.LONGEST or pick.min() < 1 or pick.max() > marks.LONGEST:
            raise IndexError
        return x

    if engine == "torch":
        forward = {"forward": lambda _, x, pick: model(x, pick)}
        module = type("Module", (package("torch").nn.Module,), forward)().eval()
    examples = [[np.ones((1, t, marks.WIDTH), "f") * t, np.ones((1, 1), int)] for t in (2, 3)]
    opener = asyncnnfw.open_session(module if engine == "torch" else model, examples=examples)
    await check_mix(opener, marks.Marked("onnx"))


@pytest.mark.parametrize("batching", [BatchPolicy(verify="test"), BatchPolicy(verify=False)])
async def test_a_lone_result_with_other_rows_is_withheld(batching):
    def stale(x):
        return np.vstack([x, np.full((3, 2), 77, "f")]) if x[0, 0] == 12345 else x

    examples = [np.float32([[1, 2]]), np.float32([[3, 4]])]
    async with asyncnnfw.open_session(stale, examples=examples, batching=batching) as session:
        with pytest.raises(InferenceError, match="should have the request's size, 1, on axis 0"):
            await session.run(np.float32([[12345, 0]]))
        assert_array_equal((await session.run(examples[0]))[0], examples[0])


@each(ONNX)
@pytest.mark.parametrize("batching", [True, False, BatchPolicy(verify=False)])
async def test_a_result_whose_rows_follow_the_data_is_given(target, batching):
    nodes = [node("Greater", "x zero", "kept"), node("Compress", "x kept", "y", axis=0)]
    model = onnx_models.build(nodes, {"x": ["n"]}, {"y": ["n"]}, {"zero": np.float32(0)})
    async with target.open(model, batching=batching, examples=[[np.float32([1])]]) as session:
        assert (await session.run([np.float32([-1])]))[0].tolist() == []
        assert (await session.run([np.float32([1, 2])]))[0].tolist() == [1, 2]


@each(ONNX)
async def test_a_length_of_one_may_be_broadcast(target):
    shapes = {"a": ["n", "t"], "b": ["n", "u"]}
    model = onnx_models.build([node("Add", "a b", "y")], shapes, {"y": ["n", None]})
    async with target.open(model) as session:
        for a, b in ((1, 1), (1, 5)), ((1, 5), (1, 1)):
            (y,) = await session.run([np.ones(a, "f"), np.ones(b, "f")])
            assert_array_equal(y, np.full((1, 5), 2))


@each(ONNX)
async def test_a_row_of_nan_gets_the_result_that_it_gets_alone(target):
    nodes = [node("ReduceMax", "x", "y", axes=[1], keepdims=0)]
    model = onnx_models.build(nodes, {"x": ["n", 37]}, {"y": ["n"]})
    requests = [np.arange(37, dtype="f")[None] for _ in range(8)]
    for place, x in enumerate(requests[::2]):
        x[0, 12 * place] = np.nan
    async with target.open(model, batching=False) as session:
        alone = [(await session.run(x))[0] for x in requests]
    async with target.open(model, **gathering(8)) as session:
        assert_array_equal([y for (y,) in await outcomes(session, requests)], alone)


async def test_a_proved_model_is_also_tried_among_nan(monkeypatch):
    monkeypatch.setattr("asyncnnfw._proof.follow.DEVIATIONS", {})
    resize = onnx_models.helper.make_node("Resize", ["x", "", "scales"], ["y"], mode="cubic")
    scales = {"scales": np.float32([1, 1, 1, 2, 2])}
    model = onnx_models.build([resize], {"x": ["n", 2, 2, 4, 4]}, {"y": [None] * 5}, scales)
    async with ONNX[1].open(model) as session:
        assert not session.batching.enabled and "rows of NaN" in session.batching.reason


async def test_litert_has_room_for_an_output_that_is_sized_while_it_runs():
    graph = tflite_models.Graph()
    x, top = graph.input("x", (None, 4)), [graph.tensor((None, 1), t) for t in ("f", "i")]
    graph.op("ADD", [x, x], [twice := graph.tensor((None, 4))], "AddOptions")
    graph.op("ADD", [twice, x], [thrice := graph.tensor((None, 4))], "AddOptions")
    graph.op("TOPK_V2", [thrice, graph.constant(np.array(1, np.int32))], top)
    graph.op("NEG", top[:1], [graph.output("y", (None, 1))])
    async with TFLITE[0].open(tflite_models.build(graph), batching=False, workers=1) as session:
        for rows in 1, 3000, 2, 9000:
            x = tflite_cases.normal(rows, 4)
            assert_array_equal((await session.run(x))[0], -(x + x + x).max(1, keepdims=True))


@pytest.mark.parametrize(
    "step",
    [
        node("Conv", "x w", "y", pads=[2, 2]),
        node("MaxPool", "x", "y", pads=[1, 1], kernel_shape=[2]),
        node("Pad", "x pads", "y", mode="edge"),
    ],
    ids=lambda step: step.op_type,
)
async def test_an_empty_request_does_not_get_the_last_one_s_values(step):
    constants = {"w": np.ones((4, 4, 3), "f"), "pads": [0, 0, 1, 0, 0, 1]}
    model = onnx_models.build([step], {"x": ["n", 4, "t"]}, {"y": ["n", 4, None]}, constants)
    async with ONNX[1].open(model, workers=1) as session:
        await session.run(np.full((1, 4, 3), 777, "f"))
        with pytest.raises((InputError, InferenceError), match=r"'x' is empty|While validating"):
            await session.run(np.zeros((1, 4, 0), "f"))


@each(ONNX)
async def test_a_cache_may_be_empty(target):
    inputs = {"past": ["n", "p"], "x": ["n", "t"]}
    model = onnx_models.build([node("Concat", "past x", "y", axis=1)], inputs, {"y": ["n", None]})
    async with target.open(model) as session:
        assert (await session.run([np.ones((1, 0), "f"), np.ones((1, 2), "f")]))[0].shape == (1, 2)
