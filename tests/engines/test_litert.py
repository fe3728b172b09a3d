"""What LiteRT's adapter does about the runtime's own habits. The contract suite has the rest."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from numpy.testing import assert_allclose, assert_array_equal
from support import tflite_models as models
from support.adapter import in_new_process, load, rows, runner
from support.needs import corpus, corpus_cases

from asyncnnfw import (
    DeadlineError,
    InferenceError,
    InputError,
    ModelError,
    UnsupportedError,
    open_session,
)
from asyncnnfw._engines.base import Wheel
from asyncnnfw._engines.model import Runner
from asyncnnfw._engines.registry import engine_named
from asyncnnfw._options import Device
from asyncnnfw._tensors.dtypes import DTYPES


def stock(data, *arrays):
    interpreter = Interpreter(model_content=data)
    interpreter.allocate_tensors()
    for details, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(out["index"]) for out in interpreter.get_output_details()]


@pytest.mark.parametrize("batch", [1, None])
@pytest.mark.parametrize("threads", [1, 2])
def test_runners_that_share_weights_follow_any_row_count(batch, threads):
    model = load("litert", models.dense(64, batch=batch), threads=threads)
    runners = [Runner(model) for _ in range(3)]
    del model
    kept = []
    for turn, count in enumerate([1, 1, 7, 7, 7, 7, 2, 64, 1, 33, 33, 33, 33, 5]):
        x = rows(count, 64) + turn
        kept.append((x, *runners[turn % 3].run([x])))
    for x, y in kept:
        assert_allclose(y, models.dense_reference(x), atol=1e-4)


def test_it_runs_again_after_refusing_a_row_count():
    run = runner("litert", models.identity(shape=(1, 4)))
    for _ in range(3):
        with pytest.raises(InferenceError, match="these shapes"):
            run(rows(3, 4))
        assert_array_equal(run(rows(1, 4))[0], rows(1, 4))


def test_it_runs_again_after_a_failed_run():
    run = runner("litert", models.gather(batch=None))
    with pytest.raises(InferenceError, match="out of bounds"):
        run(np.array([3, 99], np.int32))
    assert_array_equal(run(np.array([3, 9], np.int32))[0], models.TABLE[[3, 9]])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_passes_through(dtype):
    x = np.array([[0, 1, 2, 100]]).astype(dtype)
    (y,) = runner("litert", models.identity(dtype))(x)
    assert_array_equal(y, x, strict=True)


def test_scalars_keep_their_rank():
    (y,) = runner("litert", models.add(shape=()))(np.array(2, "f4"), np.array(3, "f4"))
    assert_array_equal(y, np.array(5, "f4"), strict=True)


def test_an_empty_batch_gives_an_empty_output():
    run = runner("litert", models.dense(batch=None))
    if Wheel.find("ai-edge-litert", install="").release < (2, 4):
        with pytest.raises(InferenceError, match=r"resize input 0 to \(0, 16\)"):
            run(rows(0, 16))
    else:
        assert run(rows(0, 16))[0].shape == (0, 16)
    assert run(rows(2, 16))[0].shape == (2, 16)


def where_then_double(signature):
    """Outputs that are allocated by their operator, computed from such, and of a fixed size."""
    graph = models.Graph(signature)
    x = graph.input("x", (None,), bool)
    found = graph.output("found", (None, 1), np.int64)
    twice = graph.output("twice", (None, 1))
    cast = graph.tensor((None, 1))
    graph.op("LOGICAL_NOT", [x], [graph.output("inverse", (None,), bool)])
    graph.op("WHERE", [x], [found], "WhereOptions")
    graph.op("CAST", [found], [cast])
    graph.op("MUL", [cast, graph.constant(np.array([2], np.float32))], [twice], "MulOptions")
    return graph


@pytest.mark.parametrize("signature", [None, "where"])
def test_output_shapes_follow_the_data(signature):
    others = [models.Graph("first")] if signature else []
    for graph in others:
        graph.op("NEG", [graph.input("x", (1,))], [graph.output("y", (1,))])
    data = models.build(*others, where_then_double(signature))
    model = load("litert", data, signature=signature or "")
    runners, rng = [Runner(model), Runner(model)], np.random.default_rng(0)
    for turn in range(200):
        x = rng.random(rng.choice([1, 9, 9, 9, 900])) < rng.choice([0, 0.1, 0.5, 1])
        found, twice, inverse = runners[turn % 2].run([x])
        assert_array_equal(found, np.argwhere(x), strict=True)
        assert_array_equal(twice, 2 * np.argwhere(x).astype(np.float32), strict=True)
        assert_array_equal(inverse, ~x, strict=True)


def test_an_output_may_be_an_input_a_constant_or_a_repeat():
    graph = models.Graph(None)
    x, y = graph.input("x", (None, 4)), graph.output("y", (None, 4))
    graph.op("ADD", [x, x], [y], "AddOptions")
    graph.outputs |= {"same": x, "again": y, "fixed": graph.constant(models.TABLE)}
    run = runner("litert", models.build(graph))
    for count in (1, 3, 3, 500, 500, 2):
        x = rows(count, 4)
        for got, wanted in zip(run(x), [2 * x, x, 2 * x, models.TABLE], strict=True):
            assert_array_equal(got, wanted, strict=True)


def test_operators_that_share_quantized_weights_keep_their_own_scales():
    graph = models.Graph()
    weights = graph.constant((rows(8, 8) * 20).astype(np.int8), quantization=(0.01, 0))
    for name, scale, zero_point in (("a", 0.05, 3), ("b", 0.02, -40)):
        x = graph.input(name, (1, 8), np.int8, quantization=(scale, zero_point))
        y = graph.output(f"{name}_out", (1, 8), np.int8, quantization=(0.1, 0))
        graph.op("FULLY_CONNECTED", [x, weights, -1], [y], "FullyConnectedOptions")
    data, x = models.build(graph), (rows(1, 8) * 20).astype(np.int8)
    model = load("litert", data)
    for _ in range(2):
        assert_array_equal(Runner(model).run([x, x]), stock(data, x, x))


@pytest.mark.parametrize("code", ["RESHAPE", "TRANSPOSE", "MUL"])
def test_weights_that_the_model_computes_stay_apart(code):
    graph, weights = models.Graph(), rows(8, 8)
    x, stored = graph.input("x", (1, 8)), graph.constant(weights)
    other = {"RESHAPE": [8, 8], "TRANSPOSE": [1, 0], "MUL": [2]}[code]
    other = np.array(other, np.float32 if code == "MUL" else np.int32)
    computed = graph.tensor((8, 8))
    graph.op(code, [stored, graph.constant(other)], [computed], f"{code.title()}Options")
    for name, each in (("a", stored), ("b", computed)):
        y = graph.output(name, (1, 8))
        graph.op("FULLY_CONNECTED", [x, each, -1], [y], "FullyConnectedOptions")
    data = models.build(graph)
    model = load("litert", data)
    for _ in range(2):
        assert_allclose(Runner(model).run([rows(1, 8)]), stock(data, rows(1, 8)), atol=1e-4)


def test_an_operator_that_it_lacks_is_a_model_error():
    model = schema.ModelT.InitFromPackedBuf(models.elementwise(shape=(None, 4)), 0)
    model.operatorCodes = [schema.OperatorCodeT(32, "Frobnicate", 1, 32)]
    builder = models.flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    with pytest.raises(ModelError, match="Frobnicate"):
        load("litert", bytes(builder.Output()))


def test_a_type_that_an_operator_lacks_is_a_model_error():
    with pytest.raises(ModelError, match="LiteRT"):
        runner("litert", models.elementwise("NEG", dtype=np.uint16))(np.ones((1, 4), np.uint16))


@pytest.mark.parametrize("name", ["resnet8_int8", "blazeface_fp16", "dtln1_float"])
def test_later_runners_give_the_recorded_results_from_the_shared_weights(name):
    model = load("litert", corpus("models", f"{name}.tflite").read_bytes())
    inputs, outputs, _ = corpus_cases(f"{name}.tflite")[0]
    for _ in range(2):
        for got, wanted in zip(Runner(model).run(inputs), outputs, strict=True):
            steps = 1 if wanted.dtype.kind == "i" else 1e-4 * abs(wanted).max()
            assert_allclose(got.astype(float), wanted, atol=steps)


def test_failures_stay_off_stderr_and_nothing_is_left_on_disk(tmp_path):
    done = in_new_process(
        """
        import contextlib
        from support import tflite_models
        run = runner("litert", tflite_models.gather())
        with contextlib.suppress(Exception):
            run(np.array([99], np.int32))
        """,
        cwd=tmp_path,
    )
    assert [line for line in done.stderr.splitlines() if "XNNPACK delegate" not in line] == []
    assert list(tmp_path.iterdir()) == []


def test_a_forked_child_loads_its_own_model():
    in_new_process(
        """
        import os
        from support import tflite_models
        data, x = tflite_models.dense(256), rows(64, 256)
        parent = runner("litert", data, threads=2)
        (y,) = parent(x)
        if not os.fork():
            os._exit(int((runner("litert", data, threads=2)(x)[0] != y).any()))
        assert os.wait()[1] == 0
        """
    )


def test_an_untested_version_is_refused_with_the_range(monkeypatch):
    found = Wheel.find("ai-edge-litert", install="")
    monkeypatch.setattr(Wheel, "find", lambda *_, **__: Wheel("2.2.0", found.root))
    with pytest.raises(UnsupportedError, match=r"2\.2\.0 is installed.*>=2\.3,<2\.5"):
        engine_named("litert").locate()


@pytest.mark.parametrize(
    "options", [{"precision": "half"}, {"cpu_fallback": "yes"}, {"npu_dispatch": 3}], ids=str
)
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        engine_named("litert").settings(Device("cpu"), options)


@pytest.mark.parametrize("fallback", [False, True])
def test_an_npu_whose_plug_in_is_absent_is_not_replaced_by_the_cpu(tmp_path, fallback):
    options = {"npu_dispatch": tmp_path, "cpu_fallback": fallback}
    with pytest.raises(UnsupportedError, match=r"cannot use the npu|needs ai-edge-litert 2\.4"):
        load("litert", models.dense(), device="npu", options=options)


@pytest.mark.asyncio
async def test_a_loop_that_nobody_waits_for_is_stopped():
    main, test, body = models.Graph(), models.Graph(None), models.Graph(None)
    ports = [main.input("x", (1,))], [main.output("y", (1,))]
    main.op("WHILE", *ports, "WhileOptions", condSubgraphIndex=1, bodySubgraphIndex=2)
    limit = test.constant(np.array([5], np.float32))
    test.op("GREATER", [test.input("x", (1,)), limit], [test.output("more", (1,), bool)])
    one = body.constant(np.ones(1, np.float32))
    body.op("SUB", [body.input("x", (1,)), one], [body.output("y", (1,))], "SubOptions")
    data = models.build(main, test, body)
    async with open_session(data, engine="litert", workers=1, batching=False) as session:
        with pytest.raises(DeadlineError):
            await session.run(np.array([np.inf], np.float32), timeout=0.05)
        assert (await session.run(np.array([9], np.float32)))[0] == 5
