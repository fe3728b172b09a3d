"""Models that keep state inside: `run` starts afresh, and each sequence has its own."""

import asyncio

import numpy as np
import openvino
import pytest
from ai_edge_litert.interpreter import Interpreter
from openvino import opset13 as ops
from openvino._offline_transformations import apply_low_latency_transformation
from openvino.op.util import Variable, VariableInfo
from support import engines, onnx_models, tflite_models
from support.needs import corpus
from support.tflite_models import Graph, build, hybrid

from asyncnnfw import InputError, ModelError, UnsupportedError, open_session

pytestmark = pytest.mark.asyncio
each_isolation = pytest.mark.parametrize("isolation", ["thread", "process"])
START = np.float32([[1, 2, 3, 4]])


def handle(graph, name):
    index = graph.tensor(())
    graph.tensors[index].type = 13  # A resource.
    graph.op("VAR_HANDLE", [], [index], "VarHandleOptions", container="", sharedName=name)
    return index


def running_total(start=START, quantization=None, initialized=True):
    """total += x, and y = total + total, which it reads again. `last` is never read."""
    main, setup = Graph(), Graph(None)
    details = {"dtype": start.dtype, "quantization": quantization}
    before, after, again = (main.tensor(start.shape, **details) for _ in range(3))
    x, y = main.input("x", start.shape, **details), main.output("y", start.shape, **details)
    if initialized:
        main.op("CALL_ONCE", [], [], "CallOnceOptions", initSubgraphIndex=1)
    total = handle(main, "total")
    main.op("READ_VARIABLE", [total], [before])
    main.op("ADD", [before, x], [after], "AddOptions")
    main.op("ASSIGN_VARIABLE", [total, after], [])
    main.op("ASSIGN_VARIABLE", [handle(main, "last"), x], [])
    main.op("READ_VARIABLE", [total], [again])
    main.op("ADD", [again, after], [y], "AddOptions")
    first = setup.constant(start, quantization=quantization)
    setup.op("ASSIGN_VARIABLE", [handle(setup, "total"), first], [])
    return build(main, setup)


def interpreted(model, steps):
    """The first output of each step, from a new stock interpreter."""
    stock = Interpreter(model_content=model)
    stock.allocate_tensors()
    results = []
    for step in steps:
        stock.set_tensor(stock.get_input_details()[0]["index"], step)
        stock.invoke()
        results.append(stock.get_tensor(stock.get_output_details()[0]["index"]))
    return results


async def check_callers(session, stock, callers):
    """Each caller has some steps. All run at once, in sequences and as lone requests."""
    assert (len(session.inputs), len(session.outputs)) == (1, 1)

    async def in_sequence(steps):
        async with session.sequence() as sequence:
            results = [await sequence.run(step) for step in steps]
            sequence.reset()
            async with sequence.stream(steps) as again:
                return results + [outputs async for outputs in again]

    async def alone(steps):
        return [await session.run(step) for step in steps]

    carried, fresh = await asyncio.gather(
        asyncio.gather(*map(in_sequence, callers)), asyncio.gather(*map(alone, callers))
    )
    for steps, together, apart in zip(callers, carried, fresh, strict=True):
        expected = stock(steps) * 2 + [stock([step])[0] for step in steps]
        assert not np.allclose(expected[1], expected[2 * len(steps) + 1], atol=1e-6, rtol=0)
        np.testing.assert_allclose([y for (y,) in together + apart], expected, atol=1e-5, rtol=1e-5)


def random_steps(*shape):
    return np.random.default_rng(0).random((8, 4, *shape), np.float32)


@engines.each(engines.TFLITE, but=["armnn"])
async def test_resource_variables(target):
    model = running_total()
    async with target.open(model) as session:
        assert session.batching.evidence == "proved"
        await check_callers(session, lambda steps: interpreted(model, steps), random_steps(1, 4))


@each_isolation
async def test_variable_tensors(isolation):
    model = tflite_models.hidden_variable()
    async with open_session(model, isolation=isolation) as session:
        assert session.batching.enabled
        await check_callers(session, lambda steps: interpreted(model, steps), random_steps(1, 4))


def recurrent(kind, mixed_state=False):
    """One layer with a variable tensor. With `mixed_state`, only the state sees other rows."""
    graph, random = Graph(), np.random.default_rng(0)

    def weights(*shape):
        return graph.constant(random.normal(size=shape).astype(np.float32))

    shape = (
        (1, 4) if kind in ("SVDF", "RNN") else (3, None, 4) if kind == "time first" else (1, 3, 4)
    )
    x, y = graph.input("x", shape), graph.output("y", shape)
    rows = None if kind == "time first" else 1
    state = graph.tensor((rows, 24 if kind == "SVDF" else 4), variable=True)
    if mixed_state:
        graph.op("NEG", [x], [y])
        x, y, given = graph.tensor(shape), graph.tensor(shape), x
        graph.op("CUMSUM", [given, graph.constant(np.array(0, np.int32))], [x], "CumsumOptions")
    if kind == "SVDF":
        graph.op(kind, [x, weights(8, 4), weights(8, 3), -1, state], [y], "SVDFOptions", rank=2)
        return build(graph)
    operands = [x, weights(4, 4), weights(4, 4), weights(4), state]
    if kind == "RNN":
        graph.op(kind, operands, [y], "RNNOptions")
    else:
        options = {"timeMajor": kind == "time first", "fusedActivationFunction": 4}
        graph.op("UNIDIRECTIONAL_SEQUENCE_RNN", operands, [y], "SequenceRNNOptions", **options)
    return build(graph)


@pytest.mark.parametrize("kind", ["SVDF", "rows first", "time first"])
async def test_recurrent_layers_are_proved_to_keep_rows_apart(kind):
    model = recurrent(kind)
    async with open_session(model) as session:
        assert session.batching.evidence == "proved"
        steps = random_steps(*(size or 1 for size in session.inputs[0].shape))
        await check_callers(session, lambda steps: interpreted(model, steps), steps)


@pytest.mark.parametrize("kind", ["SVDF", "RNN", "rows first", "time first", "LSTM"])
@pytest.mark.parametrize("asymmetric", [False, True])
async def test_a_recurrent_layer_that_quantizes_as_it_runs_keeps_rows_apart(kind, asymmetric):
    is_real = kind == "LSTM"
    model = corpus("models", "mnist_lstm_float.tflite").read_bytes() if is_real else recurrent(kind)
    async with open_session(hybrid(model, asymmetric=asymmetric)) as session:
        assert session.batching.evidence == "proved"
        shape, random = [size or 1 for size in session.inputs[0].shape], np.random.default_rng(0)
        rows = [random.normal(0, scale, shape) for scale in (1, 1e3, 0, 1e-3, 1) * 8]
        alone = [(await session.run(row))[0] for row in rows]
        for wanted, got in zip(alone, await asyncio.gather(*map(session.run, rows)), strict=True):
            np.testing.assert_allclose(got[0], wanted, 1e-4, 1e-5 * np.abs(wanted).max())


async def test_rows_that_meet_only_in_the_state_do_not_batch():
    async with open_session(recurrent("RNN", mixed_state=True)) as session:
        assert "CUMSUM" in session.batching.reason


async def test_a_keras_lstm():
    model = corpus("models", "mnist_lstm_float.tflite").read_bytes()
    async with open_session(model) as session:
        await check_callers(
            session, lambda steps: interpreted(model, steps), random_steps(1, 28, 28)
        )


@pytest.mark.parametrize(
    "model", [running_total(), tflite_models.hidden_variable()], ids=["resource", "tensor"]
)
async def test_each_row_of_a_request_has_a_state_of_its_own(model):
    rows = random_steps(1, 4)[:3]
    async with open_session(model) as session, session.sequence() as sequence:
        results = [(await sequence.run(step))[0] for step in np.concatenate(rows, axis=1)]
        with pytest.raises(InputError, match="each step of a sequence needs as many"):
            await sequence.run(rows[0, 0])
    expected = np.concatenate([interpreted(model, steps) for steps in rows], axis=1)
    np.testing.assert_allclose(results, expected, atol=1e-5)


@pytest.mark.parametrize("float_io", [False, True])
async def test_quantized_state(float_io):
    model, x = running_total(np.int8([[3, 4, 5, 6]]), (0.5, 3)), np.int8([[5, 5, 5, 5]])
    async with open_session(model, float_io=float_io) as session, session.sequence() as sequence:
        got = [(await sequence.run((x - 3) / 2 if float_io else x))[0] for _ in range(3)]
    expected = np.array(interpreted(model, [x] * 3))
    np.testing.assert_array_equal(got, (expected - 3) / 2 if float_io else expected)


async def test_the_state_is_out_of_a_callers_reach_and_survives_a_reload():
    async with open_session(running_total()) as session:
        with pytest.raises(InputError, match="needs 1 input"):
            await session.run([START, START])
        with pytest.raises(InputError, match="state is hidden"):
            await session.sequence(initial=START).__aenter__()
        async with session.sequence() as sequence:
            (await sequence.run(START))[0].fill(0)
            await session.reload(running_total(10 * START))
            assert (await sequence.run(START))[0].tolist() == (6 * START).tolist()
            sequence.reset()
            assert (await sequence.run(START))[0].tolist() == (22 * START).tolist()
        with pytest.raises(ModelError, match="same hidden state"):
            await session.reload(tflite_models.elementwise())


async def test_state_that_cannot_be_given_to_each_caller_is_refused():
    with pytest.raises(UnsupportedError, match=r"'total', which has no constant initial .*state="):
        await open_session(running_total(initialized=False))
    graph = Graph()
    state = graph.tensor((1 << 20, 1 << 20), variable=True)
    graph.op("RNN", [graph.input("x", (1, 4)), state], [graph.output("y", (1, 4))], "RNNOptions")
    with pytest.raises(UnsupportedError, match="at most 1 GiB"):
        await open_session(build(graph))
    body, main = Graph(None), Graph()
    body.op("ASSIGN_VARIABLE", [handle(body, "total"), body.input("x", (1, 4))], [])
    body.op("NEG", [body.inputs["x"]], [body.output("y", (1, 4))])
    operands = [main.constant(np.array([True])), main.input("x", (1, 4))]
    branches = {"thenSubgraphIndex": 1, "elseSubgraphIndex": 1}
    main.op("IF", operands, [main.output("y", (1, 4))], "IfOptions", **branches)
    with pytest.raises(ModelError, match="cannot be given to each caller"):
        await open_session(build(main, body))


def low_latency_lstm(folder, rows):
    """Made stateful by OpenVINO's own transformation."""
    random = np.random.default_rng(0)
    weights = {name: random.random((1, 12, n), np.float32) for name, n in (("w", 4), ("r", 3))}
    nodes = [onnx_models.node("LSTM", "x w r", "y", hidden_size=3)]
    file = onnx_models.build(nodes, {"x": [1, rows, 4]}, {"y": [1, 1, rows, 3]}, weights)
    model = openvino.Core().read_model(file)
    apply_low_latency_transformation(model, True)
    openvino.save_model(model, folder / "model.xml")
    return folder / "model.xml"


def stateful_ir(folder, kind):
    x = ops.parameter([-1, 1, 4] if kind == "cache" else [1, 1, 4], np.float32, name="x")
    x.output(0).set_names({"x"})
    info = VariableInfo()
    info.variable_id, info.data_type = "memory", openvino.Type.f32
    info.data_shape = openvino.PartialShape([-1, -1, 4] if kind == "cache" else [1, 1, 4])
    variable = Variable(info)
    if kind == "cache":  # It starts empty, and with as many rows as the input has.
        rows = ops.gather(ops.shape_of(x), ops.constant([0]), ops.constant(0))
        shape = ops.concat([rows, ops.constant([0]), ops.constant([4])], 0)
        past = ops.read_value(ops.broadcast(ops.constant(np.float32(0)), shape), variable)
        present = ops.concat([past, x], 1)
    else:
        start = {"zeros": [], "constant": [ops.constant(START[None])], "input": [x]}[kind]
        present = ops.add(ops.read_value(*start, variable), x)
    y = ops.reduce_sum(present, [1]) if kind == "cache" else present
    y.output(0).set_names({"y"})
    model = openvino.Model([ops.result(y)], [ops.assign(present, variable)], [x])
    openvino.save_model(model, folder / "model.xml")
    return folder / "model.xml"


@each_isolation
@pytest.mark.parametrize("kind", ["zeros", "constant", "cache"])
async def test_stateful_ir(tmp_path, kind, isolation):
    path = stateful_ir(tmp_path, kind)

    def stock(steps):
        if kind == "cache":
            return list(np.cumsum(steps, 0)[:, 0])
        exact = {"INFERENCE_PRECISION_HINT": "f32"}
        request = openvino.Core().compile_model(path, "CPU", exact).create_infer_request()
        return [request.infer([step])[0].copy() for step in steps]

    async with open_session(path, isolation=isolation) as session:
        assert session.batching.enabled
        await check_callers(session, stock, random_steps(1, 1, 4))
        assert len((await session.run(np.ones((3, 1, 4), np.float32)))["y"]) == 3


@pytest.mark.parametrize("rows", [1, "n"])
async def test_an_lstm_that_openvino_made_stateful(tmp_path, rows):
    path = low_latency_lstm(tmp_path, rows)
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def stock(steps):
        request = compiled.create_infer_request()
        return [request.infer([step])[0].copy() for step in steps]

    async with open_session(path) as session:
        await check_callers(session, stock, random_steps(1, 1, 4))


async def test_ir_whose_state_starts_from_an_input_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="'memory', whose initial value is not a constant"):
        await open_session(stateful_ir(tmp_path, "input"))
