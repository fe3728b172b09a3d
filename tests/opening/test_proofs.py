"""What the graph proves or refuses, as a session reports it, and that callers get lone results."""

import numpy as np
import onnx
import pytest
from onnx import helper
from support import engines, onnx_models, tflite_models
from support.needs import corpus, minilm, package
from support.onnx_models import build, graph, node
from support.pools import gathering, outcomes
from support.proofs import as_ir, as_ort, assert_stock_results

from asyncnnfw import BatchPolicy, InferenceError, ModelError, open_session
from asyncnnfw._proof.rules import combining
from asyncnnfw._proof.rules.onnx import RULES

pytestmark = pytest.mark.asyncio
random = np.random.default_rng(0)
X, Y = {"x": ["n", 4]}, {"y": ["n", 4]}
NUMBERS = {"zero": [0], "one": [1], "end": [2**40], "back": [-1], "nought": np.int64(0)}
NUMBERS |= {"limit": np.float32(50), "unit": np.int64(1)}


def hidden(*nodes, **constants):
    """y is x, except that the nodes' result "z" takes the place of values that no trial holds."""
    gate = [node("Equal", "x rare", "found"), node("Where", "found z x", "y")]
    used = {name for each in nodes for name in each.input}
    constants |= {name: value for name, value in NUMBERS.items() if name in used}
    return build([*nodes, *gate], X, Y, {"rare": np.float32(0.375), **constants})


def rare_requests():
    """Each has the value that `hidden` looks for. The last is large enough to be split."""
    requests = [random.standard_normal((n, 4), np.float32) * 30 for n in [1, 2] * 12 + [300]]
    for request in requests:
        request[:, 1] = 0.375
    return requests


def branch(operator):
    return graph([node(operator, "x", operator)], {}, {operator: ["n", 4]})


ROW_COUNT = node("Shape", "x", "count", end=1)
MIXING = {
    "ReduceMean ('z') reduces across the rows": hidden(node("ReduceMean", "x", "z", axes=[0])),
    "Softmax ('z') normalizes across the rows": hidden(node("Softmax", "x", "z", axis=0)),
    "CumSum ('z') accumulates across the rows": hidden(node("CumSum", "x nought", "z")),
    "TopK ('z') sorts the rows": hidden(node("TopK", "x one", "z places", axis=0)),
    "Gather ('z') picks among the rows": hidden(node("Gather", "x zero", "z")),
    "Slice ('z') picks among the rows": hidden(
        node("Slice", "x back start zero back", "z"), start=[-(2**40)]
    ),
    "Pad ('padded') pads the rows": hidden(
        node("Pad", "x pads", "padded"),
        node("Slice", "padded zero back zero", "z"),
        pads=[1, 0, 0, 0],
    ),
    "MatMul ('gram') works across the rows": hidden(
        node("Transpose", "x", "t"), node("MatMul", "t x", "gram"), node("MatMul", "x gram", "z")
    ),
    "MatMul ('scores') pairs one row with another": hidden(
        node("Transpose", "x", "t"),
        node("MatMul", "x t", "scores"),
        node("ReduceMax", "scores", "z", axes=[1]),
    ),
    "Reshape ('z') scrambles the rows": hidden(
        node("Transpose", "x", "t"), node("Shape", "x", "shape"), node("Reshape", "t shape", "z")
    ),
    "MaxPool ('pooled') works across the rows": hidden(
        node("Transpose", "x", "t"),
        node("Unsqueeze", "t zero", "line"),
        node("MaxPool", "line", "pooled", kernel_shape=[3], pads=[1, 1]),
        node("Squeeze", "pooled zero", "flat"),
        node("Transpose", "flat", "z"),
    ),
    "Mul ('z') depends on the number of rows": hidden(
        ROW_COUNT, node("Cast", "count", "real", to=1), node("Mul", "x real", "z")
    ),
    "Cast ('real') depends on each row's place": hidden(
        ROW_COUNT,
        node("Squeeze", "count", "n"),
        node("Range", "nought n unit", "places"),
        node("Cast", "places", "real", to=1),
        node("Unsqueeze", "real one", "z"),
    ),
    "If ('z') decides for all the rows at once": hidden(
        ROW_COUNT,
        node("Greater", "count one", "many"),
        node("If", "many", "z", then_branch=branch("Neg"), else_branch=branch("Abs")),
    ),
    "NonZero ('places') gives a shape that depends on": hidden(
        node("NonZero", "x", "places"),
        node("Shape", "places", "found_count", start=1),
        node("Cast", "found_count", "z", to=1),
    ),
    "DFT ('spectrum') reduces across the rows": hidden(
        node("Unsqueeze", "x back", "real"),
        node("DFT", "real", "spectrum", axis=0),
        node("Shape", "spectrum", "count", end=1),
        node("Cast", "count", "z", to=1),
    ),
    "DynamicQuantizeLinear ('q') quantizes dynamically": hidden(
        node("DynamicQuantizeLinear", "x", "q scale middle"), node("Mul", "x scale", "z")
    ),
}
each_mixing_model = pytest.mark.parametrize(
    ("reason", "model"), MIXING.items(), ids=[reason.split()[0] for reason in MIXING]
)


@engines.each(engines.ONNX)
@each_mixing_model
async def test_mixing_that_no_trial_shows_is_refused_by_name(target, reason, model):
    async with target.open(model) as session:
        batching = session.batching
        assert (batching.enabled, batching.evidence) == (False, None)
        assert batching.reason.startswith(reason) and "to batch, " in batching.reason
        await assert_stock_results(session, model, rare_requests())


@pytest.mark.parametrize("convert", [as_ort, as_ir])
@each_mixing_model
async def test_converted_files_are_refused_too(convert, reason, model, tmp_path):
    async with open_session(convert(model, tmp_path)) as session:
        assert not session.batching.enabled and "to batch, " in session.batching.reason
        await assert_stock_results(session, model, rare_requests())


@pytest.mark.parametrize("convert", [as_ort, as_ir])
async def test_converted_files_are_proved_too(convert, tmp_path):
    async with open_session(convert(onnx_models.dense(), tmp_path)) as session:
        assert session.batching.evidence == "proved"


@pytest.mark.parametrize(("operator", "evidence"), [("Softmax", None), ("Neg", "proved")])
async def test_an_untyped_output_hides_nothing(operator, evidence):
    nodes = [node(operator, "x", "y", **({} if evidence else {"axis": 0}))]
    model = build(nodes, X, {"y": helper.make_empty_tensor_value_info("y")})
    async with open_session(model) as session:
        assert session.batching.evidence == evidence
        await assert_stock_results(session, model, rare_requests())


@engines.each(engines.TFLITE)
async def test_a_tflite_model_that_centres_on_the_batch_is_refused(target):
    body = tflite_models.Graph()
    x, mean = body.input("x", (1, 2, 2, 1)), body.tensor((1, 1, 1, 1), name="mean")
    body.op(
        "MEAN", [x, body.constant(np.int32([0, 1, 2]))], [mean], "ReducerOptions", keepDims=True
    )
    body.op("SUB", [x, mean], [body.output("y", (1, 2, 2, 1))], "SubOptions")
    model = tflite_models.build(body)
    async with target.open(model) as session:
        assert session.batching.reason.startswith("MEAN ('mean') reduces across the rows")
        await assert_stock_results(
            session, model, [x.reshape(-1, 2, 2, 1)[:1] for x in rare_requests()]
        )


@pytest.mark.parametrize("shape", [["n", 1], ["n", 1, 2, 2], ["batch_size", "length"]])
async def test_an_axis_that_is_plainly_no_batch_does_not_stand_in(shape):
    model = build([node("Softmax", "x", "y", axis=0)], {"x": shape}, {"y": shape})
    async with open_session(model) as session:
        assert session.batching.reason.startswith("Softmax ('y') normalizes across the rows")


@pytest.mark.parametrize("convert", [as_ort, as_ir])
@pytest.mark.parametrize(("axis", "evidence"), [(0, None), (1, "proved")])
async def test_the_branches_of_converted_files_are_followed(convert, axis, evidence, tmp_path):
    nodes = [
        node("Softmax", "x", "z", axis=axis),
        node("Equal", "x rare", "found"),
        node("Where", "found z x", "chosen"),
    ]
    body = graph(nodes, {}, {"chosen": ["n", 4]}, {"rare": np.float32(0.375)})
    choice = node("If", "flag", "y", then_branch=body, else_branch=branch("Abs"))
    model = build([choice], X | {"flag": (bool, [1])}, Y)
    async with open_session(convert(model, tmp_path)) as session:
        assert session.batching.evidence == evidence


async def test_an_output_without_rows_is_named():
    model = build(
        [node("Neg", "x", "y"), node("Neg", "w", "z")], X, Y | {"z": [4]}, {"w": np.ones(4, "f")}
    )
    async with open_session(model) as session:
        assert session.batching.reason.startswith("output 'z' has no batch axis")


# Found axes, and inputs that rows share


def rows(*shape):
    return random.standard_normal(shape, np.float32)


async def test_a_transposed_output_is_split_on_its_own_axis():
    model = build([node("Transpose", "x", "y")], X, {"y": [4, "n"]})
    async with open_session(model, **gathering(4)) as session:
        await assert_stock_results(session, model, list(rows(4, 1, 4)))
        assert (session.batching.evidence, session.stats().batches) == ("proved", 1)


async def test_a_time_major_input_is_merged_on_its_second_axis():
    shape = ["t", "n", 4]
    model = build([node("CumSum", "x axis", "y")], {"x": shape}, {"y": shape}, {"axis": 0})
    async with open_session(model, **gathering(4)) as session:
        await assert_stock_results(session, model, list(rows(4, 5, 1, 4)))
        assert (session.batching.evidence, session.stats().batches) == ("proved", 1)


async def test_silero_batches_with_one_example_and_no_axis():
    path = corpus("models", "silero_vad.onnx")
    requests = [[rows(1, 576) / 9, rows(2, 1, 128) / 9, np.array(16000)] for _ in range(4)]
    async with open_session(path, examples=requests[:1], **gathering(4)) as session:
        await assert_stock_results(session, path.read_bytes(), requests)
        assert (session.batching.evidence, session.stats().batches) == ("proved", 1)


@pytest.mark.parametrize("shape", [["n"], ["n", 1], ["n", "length"]])
async def test_a_model_of_ids_alone_needs_no_examples(shape):
    async with open_session(onnx_models.embedding(shape)) as session:
        assert session.batching.evidence == "proved"


async def test_a_mask_that_is_indexed_flat_is_proved_and_one_too_short_fails_alone():
    """Transformers' exports read the mask at row * its length + each place of the tokens."""
    nodes = [
        *(node("Shape", name, f"{name}_shape") for name in ("x", "mask")),
        node("Gather", "mask_shape nought", "count"),
        node("Gather", "mask_shape unit", "stride"),
        node("Gather", "x_shape unit", "length"),
        node("Range", "nought count unit", "each"),
        node("Range", "nought length unit", "offsets"),
        node("Mul", "each stride", "starts"),
        node("Unsqueeze", "starts one", "column"),
        node("Add", "column offsets", "places"),
        node("Reshape", "mask back", "flat"),
        node("Gather", "flat places", "own"),
        node("Mul", "x own", "y"),
    ]
    constants = {name: NUMBERS[name] for name in ("nought", "unit", "one", "back")}
    model = build(nodes, {"x": ["n", "t"], "mask": ["n", "m"]}, {"y": ["n", "t"]}, constants)
    async with open_session(model, **gathering(2)) as session:
        assert session.batching.evidence == "proved"
        await assert_stock_results(session, model, [[rows(1, 3), rows(1, 5)] for _ in "ab"])
        for result in await outcomes(session, [[rows(1, 5), rows(1, 3)] for _ in "ab"]):
            assert isinstance(result, InferenceError)


async def test_a_decoder_whose_mask_covers_its_past_needs_no_examples():
    nodes = [
        node("Concat", "past inputs_embeds", "present", axis=1),
        node("Mul", "present attention_mask", "y"),
    ]
    inputs = {"inputs_embeds": ["n", "new"], "past": ["n", "old"], "attention_mask": ["n", "all"]}
    model = build(nodes, inputs, {"y": ["n", "all"], "present": ["n", "all"]})
    async with open_session(model) as session:
        assert session.batching.evidence == "proved"
        requests = [[rows(1, 1), rows(1, old), rows(1, old + 1)] for old in (3, 4, 9) * 9]
        await assert_stock_results(session, model, requests)


SWITCHED = build(
    [node("If", "use_cache_branch", "y", then_branch=branch("Neg"), else_branch=branch("Abs"))],
    X | {"use_cache_branch": (bool, [1])},
    Y,
)


@engines.each(engines.ONNX)
async def test_only_requests_that_agree_on_a_flag_share_a_batch(target):
    requests = [[rows(1, 4), np.array([i % 2 == 0])] for i in range(8)]
    async with target.open(SWITCHED, **gathering(4)) as session:
        await assert_stock_results(session, SWITCHED, requests)
        assert (session.batching.evidence, session.stats().batches) == ("proved", 2)


@engines.each(engines.ONNX)
async def test_a_request_may_give_a_flag_for_each_of_its_rows(target):
    x, flags = rows(5, 4), np.array([True, False, False, True, False])
    async with target.open(SWITCHED) as session:
        (y,) = await session.run([x, flags])
    np.testing.assert_array_equal(y, np.where(flags[:, None], -x, np.abs(x)))


# Real models


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        *(
            (f"{name}_float.tflite", "litert")
            for name in ("hello_world", "ad01", "resnet8", "mnist_conv")
        ),
        ("resnet8_int8.tflite", "litert"),
        ("kws_int8.tflite", "litert"),
        ("multi_signatures.tflite", "litert"),
        ("mobilenet_v1_025_128_uint8.tflite", "onert"),
        ("person_detect_int8.tflite", "onert"),
        ("test_onnx.circle", "onert"),
        ("add_nnpackage", "onert"),
        ("mnist.onnx", "onnxruntime"),
        ("mnist.onnx", "openvino"),
    ],
)
async def test_the_corpus_is_proved(name, engine):
    engines.require(engine)
    policy = BatchPolicy(verify="proof", max_size=4)
    async with open_session(corpus("models", name), engine=engine, batching=policy) as session:
        assert session.batching.evidence == "proved", session.batching.reason


async def test_minilm_is_proved():
    async with open_session(minilm()) as session:
        assert (session.batching.evidence, session.batching.reason) == ("proved", None)


async def test_a_tree_ensemble_is_proved():
    tree = {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_featureids": [2, 0, 0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_values": [9.0, 0, 0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        "class_treeids": [0, 0],
        "class_nodeids": [1, 2],
        "class_ids": [0, 2],
        "class_weights": [1.0, 1.0],
        "classlabels_int64s": [5, 6, 7],
    }
    nodes = [node("TreeEnsembleClassifier", "x", "label scores", domain="ai.onnx.ml", **tree)]
    parsed = onnx.load_from_string(
        build(nodes, X, {"label": (np.int64, ["n"]), "scores": ["n", 3]})
    )
    parsed.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    async with open_session(model := parsed.SerializeToString()) as session:
        assert session.batching.evidence == "proved"
        await assert_stock_results(session, model, rare_requests())


# Reloading


def normalized(axis, shape, *others):
    nodes = [node("Sum", " ".join(["x", *others]), "sum"), node("Softmax", "sum", "y", axis=axis)]
    return build(nodes, dict.fromkeys(["x", *others], shape), {"y": shape})


async def test_a_reload_may_not_fix_the_axis_that_took_any_number_of_rows():
    async with open_session(old := normalized(1, [2, 1, 3])) as session:
        with pytest.raises(ModelError, match="'x' would need exactly 2 rows, because this model"):
            await session.reload(normalized(0, [2, 1, 3]))
        await assert_stock_results(session, old, [rows(2, 1, 3)])
        assert (await session.run(rows(5, 1, 3)))[0].shape == (5, 1, 3)


async def test_a_reload_may_not_tie_sizes_that_were_free():
    async with open_session(normalized(1, ["n", "t"], "bias")) as session:
        with pytest.raises(ModelError, match="'bias' would need as many rows as 'x'"):
            await session.reload(normalized(0, ["n", "t"], "bias"))
        assert (await session.run([rows(2, 5), rows(2, 1)]))[0].shape == (2, 5)


async def test_a_reload_may_move_the_rows_among_dynamic_axes():
    async with open_session(normalized(1, ["n", "t"])) as session:
        await session.reload(new := normalized(0, ["n", "t"]))
        await assert_stock_results(session, new, [rows(n, t) for n in (1, 3) for t in (1, 2, 200)])


async def test_a_reload_may_not_stop_taking_a_flag_for_each_row():
    nodes = [node("Softmax", "x", "z", axis=0), node("Where", "use_cache_branch z x", "y")]
    mixing = build(nodes, X | {"use_cache_branch": (bool, [1])}, Y)
    async with open_session(SWITCHED) as session:
        with pytest.raises(ModelError, match="'use_cache_branch' would need exactly 1"):
            await session.reload(mixing)


async def test_a_slice_to_a_billion_takes_every_row():
    model = build([node("Slice", "x zero far zero", "y")], X, Y, {"zero": [0], "far": [10**9]})
    async with open_session(model) as session:
        assert session.batching.evidence == "proved"


@pytest.mark.parametrize("value", [0, 0.7])
async def test_a_proved_model_is_also_tried_on_silence(value, monkeypatch):
    """The false rule stands for an engine whose batch differs from its lone run on such a row."""
    monkeypatch.setitem(RULES, "CumSum", combining.unary)
    nodes = [
        node("Equal", "x value", "silent"),
        node("Exp", "x", "some"),
        node("CumSum", "some nought", "sums"),
        node("Where", "silent sums x", "y"),
    ]
    model = build(nodes, X, Y, {"value": np.float32(value), "nought": np.int64(0)})
    async with open_session(model, examples=[rows(1, 4)]) as session:
        assert "silence changes output 'y'" in session.batching.reason


async def test_silence_is_tried_in_more_than_one_place_of_a_batch(monkeypatch):
    """With the false rule, a batch's first silent row is right and any later one is wrong."""
    monkeypatch.setitem(RULES, "CumSum", combining.unary)
    nodes = [
        node("Equal", "x value", "silent"),
        node("Cast", "silent", "ones", to=1),
        node("CumSum", "ones nought", "count"),
        node("Where", "silent count x", "y"),
    ]
    model = build(nodes, X, Y, {"value": np.float32(0), "nought": np.int64(0)})
    async with open_session(model, examples=[rows(1, 4)]) as session:
        assert "silence changes output 'y'" in session.batching.reason


async def test_ir_whose_outputs_have_no_names_is_proved(tmp_path):
    openvino, ops = package("openvino"), package("openvino.opset13")
    x = ops.parameter([-1, 4], name="x")
    turned = ops.transpose(ops.negative(x), [1, 0])
    results = [ops.unsqueeze(turned, 0), ops.relu(x), turned]
    openvino.save_model(openvino.Model(results, [x]), path := tmp_path / "model.xml")
    async with open_session(path, **gathering(3)) as session:
        assert session.batching.evidence == "proved"
        requests = list(rows(3, 1, 4))
        for row, outputs in zip(requests, await outcomes(session, requests), strict=True):
            for got, wanted in zip(outputs, [-row.T[None], row.clip(0), -row.T], strict=True):
                np.testing.assert_array_equal(got, wanted, strict=True)
