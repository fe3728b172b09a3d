"""An index that is out of range fails its own request, also when the graph computes it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, load_from_string
from support import onert_models, onnx_models, tflite_models
from support.engines import ONNX, TFLITE, each
from support.gpus import need_gpu
from support.npus import HEXAGON, need_hexagon
from support.onnx_models import node
from support.pools import gathering, outcomes
from support.proofs import as_ir, stock

import asyncnnfw
from asyncnnfw import InferenceError, InputError

pytestmark = pytest.mark.asyncio
X, PLACE = ["n", 4], (np.int64, ["n", 1])
_PICK = node("GatherElements", "x place", "picked", axis=1)


def onnx_model(*steps, y=("n", 1)):
    """From x (n, 4) and pick (n, 1), with place = pick - 1."""
    constants = {"one": np.int64(1), "table": np.float32([5, 6, 7, 8]), "yes": True}
    nodes = [node("Sub", "pick one", "place"), *steps]
    return onnx_models.build(nodes, {"x": X, "pick": PLACE}, {"y": list(y)}, constants)


def _branch(name):
    return onnx_models.graph([_PICK, node("Neg", "picked", name)], {}, {name: ["n", 1]})


_TURN = onnx_models.graph(
    [node("Identity", "more", "again"), _PICK, node("Add", "sum picked", "next")],
    {"turn": (np.int64, []), "more": (bool, []), "sum": ["n", 1]},
    {"again": (bool, []), "next": ["n", 1]},
)
_FLOAT = node("Cast", "place", "update", to=1)
ONNX_MODELS = {
    "Gather": onnx_model(node("Gather", "table place", "y")),
    "GatherElements": onnx_model(node("GatherElements", "x place", "y", axis=-1)),
    "GatherND": onnx_model(node("GatherND", "x place", "y", batch_dims=1), y=["n"]),
    "ScatterElements": onnx_model(
        _FLOAT, node("ScatterElements", "x place update", "y", axis=1), y=X
    ),
    "If": onnx_model(node("If", "yes", "y", then_branch=_branch("a"), else_branch=_branch("b"))),
    "Loop": onnx_model(_FLOAT, node("Loop", "one yes update", "y", body=_TURN)),
}


async def check(opener, model, places, valid):
    """All the requests meet in one batch. Those whose place is not `valid` must fail."""
    x = np.arange(4, dtype="f")[None]
    dtype = np.int32 if model[4:8] == b"TFL3" else np.int64
    requests = [[x + 10 * i, np.array([[place + 1]], dtype)] for i, place in enumerate(places)]
    async with opener as session:
        assert session.batching.enabled, session.batching.reason
        results = await outcomes(session, requests)
    for place, request, result in zip(places, requests, results, strict=True):
        if place in valid:
            assert_allclose(result[0], stock(model)(request)[0], rtol=1e-6, strict=True)
        else:
            assert isinstance(result, InferenceError), place


def options(**more):
    example = [np.ones((1, 4), "f"), np.ones((1, 1), int)]
    return gathering(8) | {"examples": [example]} | more


PLACES = [0, 4, 3, -1, 5, -5, 1, 10**6]


@each(ONNX)
@pytest.mark.parametrize("name", ONNX_MODELS)
async def test_in_onnx(target, name):
    await check(
        target.open(ONNX_MODELS[name], **options()), ONNX_MODELS[name], PLACES, range(-4, 4)
    )


@pytest.mark.parametrize("name", ONNX_MODELS)
async def test_in_ir(name, tmp_path):
    model = ONNX_MODELS[name]
    await check(ONNX[1].open(as_ir(model, tmp_path), **options()), model, PLACES, range(-4, 4))


@pytest.mark.parametrize("name", ["Gather", "GatherElements", "ScatterElements"])
@pytest.mark.parametrize("device", ["gpu", "npu"])
async def test_on_an_accelerator(device, name):
    need_gpu("onnxruntime") if device == "gpu" else need_hexagon()
    own = HEXAGON if device == "npu" else {"software_gpu": True, "cpu_fallback": True}
    opener = ONNX[0].open(ONNX_MODELS[name], **options(device=device, engine_options=own))
    await check(opener, ONNX_MODELS[name], PLACES, range(-4, 4))


def tflite_graph(kind="GATHER", signature="serving_default"):
    graph = tflite_models.Graph(signature)
    x, pick = graph.input("x", (None, 4)), graph.input("pick", (None, 1), np.int32)
    place, table = graph.tensor((None, 1), np.int32), graph.constant(np.float32([5, 6, 7, 8]))
    graph.op("SUB", [pick, graph.constant(np.int32([1]))], [place], "SubOptions")
    chosen = graph.tensor((None, 1))
    if kind == "GATHER_ND":
        table = graph.constant(np.float32([[5], [6], [7], [8]]))
    graph.op(kind, [table, place], [chosen], "GatherOptions" if kind == "GATHER" else None)
    graph.op("ADD", [x, chosen], [graph.output("y", (None, 4))], "AddOptions")
    return graph


@each(TFLITE, but=["armnn"])  # It lacks the operators.
@pytest.mark.parametrize("kind", ["GATHER", "GATHER_ND"])
async def test_in_tflite(target, kind):
    model = tflite_models.build(tflite_graph(kind))
    if (target.engine, kind) != ("onert", "GATHER_ND"):  # It lacks that one.
        await check(target.open(model, **options()), model, PLACES, range(4))


@each(TFLITE, but=["armnn", "openvino"])  # They lack the operators.
@pytest.mark.parametrize("kind", ["IF", "WHILE"])
async def test_in_a_branch_or_a_loop_of_tflite(target, kind):
    def with_ports(graph):
        return [graph.input("x", (1, 4)), graph.input("pick", (1, 1), np.int32)]

    main, other, body = tflite_models.Graph(), tflite_models.Graph(""), tflite_graph(signature="")
    x, pick = with_ports(main)
    if kind == "IF":
        main.op("LESS", [pick, main.constant(np.int32([99]))], [less := main.tensor((1, 1), bool)])
        other.op("NEG", with_ports(other)[:1], [other.output("y", (1, 4))])
        bodies = {"thenSubgraphIndex": 1, "elseSubgraphIndex": 2}
        main.op("IF", [less, x, pick], [main.output("y", (1, 4))], "IfOptions", **bodies)
    else:  # One turn, after which pick is 100.
        operands = [with_ports(other)[1], other.constant(np.int32([99]))]
        other.op("LESS", operands, [less := other.tensor((1, 1), bool)])
        other.op("RESHAPE", [less, other.constant(np.int32([1]))], [other.output("go", (1,), bool)])
        operands = [body.inputs["pick"], body.constant(np.int32([200]))]
        body.op("ADD", operands, [body.output("pick", (1, 1), np.int32)], "AddOptions")
        results = [main.output("y", (1, 4)), main.tensor((1, 1), np.int32)]
        main.op(
            "WHILE", [x, pick], results, "WhileOptions", condSubgraphIndex=2, bodySubgraphIndex=1
        )
    async with target.open(tflite_models.build(main, body, other), batching=False) as session:
        good, bad = await outcomes(session, [[np.ones((1, 4), "f"), [[n]]] for n in (2, 9)])
    assert good[0].tolist() == [[7] * 4] and isinstance(bad, InferenceError)


async def test_the_ids_of_ir_are_checked_before_the_run(tmp_path):
    async with ONNX[1].open(as_ir(onnx_models.embedding(), tmp_path)) as session:
        assert_array_equal((await session.run([[[-1]]]))[0][0], onnx_models.TABLE[[-1]])
        with pytest.raises(InputError, match="'ids' needs indices from -10 to 9, got 10"):
            await session.run([[[10]]])


@each(ONNX)
async def test_a_fixed_place_beyond_a_short_request_fails(target):
    nodes = [node("Gather", "x place", "y", axis=1)]
    model = onnx_models.build(nodes, {"x": ["n", "t"]}, {"y": ["n"]}, {"place": np.int64(2)})
    async with target.open(model) as session:
        good, bad = await outcomes(session, [np.arange(t, dtype="f")[None] for t in (3, 2)])
    assert good[0].tolist() == [2] and isinstance(bad, InferenceError)


async def test_a_lookup_that_cannot_be_guarded_shares_no_batch():
    model = load_from_string(onnx_model(node("Pick", "x place", "y", domain="own")))
    model.opset_import.append(helper.make_opsetid("own", 1))
    model.functions.append(
        helper.make_function("own", "Pick", ["x", "place"], ["picked"], [_PICK], model.opset_import)
    )
    async with ONNX[0].open(model.SerializeToString(), **options()) as session:
        assert session.batching.evidence == "proved"
    need_gpu("onnxruntime")
    own = {"device": "gpu", "engine_options": {"software_gpu": True, "cpu_fallback": True}}
    async with ONNX[0].open(model.SerializeToString(), **options(**own)) as session:
        assert not session.batching.enabled
        assert "onnxruntime does not check the indices of GatherElements" in session.batching.reason


async def test_a_circle_model_with_a_computed_index_shares_no_batch():
    onert_models.library()
    model = tflite_models.build(tflite_graph()).replace(b"TFL3", b"CIR0", 1)
    async with asyncnnfw.open_session(model, **options()) as session:
        assert not session.batching.enabled and "GATHER" in session.batching.reason


async def test_a_compiled_model_keeps_its_guards(tmp_path):
    model, path = ONNX_MODELS["GatherElements"], tmp_path / "model.blob"
    batching = options()["batching"]
    await asyncnnfw.compile_model(model, path, device="cpu", engine="openvino", batching=batching)
    await check(asyncnnfw.open_session(path, **options()), model, PLACES, range(-4, 4))
