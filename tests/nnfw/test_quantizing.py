"""`quantize` and `run_with_auto_compilation`, on the wheels, which lack onert's own quantizer."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from support import nnfw_sessions, onert_models
from support import tflite_models as models
from support.needs import corpus, corpus_cases, installed
from support.nnfw_sessions import floats, loaded, prepared

import asyncnnfw
from asyncnnfw import InputError, ModelError, StateError, UnsupportedError, nnfw

installed("litert_quantizer")
pytestmark = pytest.mark.asyncio
needs_1_31 = nnfw_sessions.needs_1_31

X = np.random.default_rng(0).normal(size=(8, 4, 64)).astype(np.float32)
DENSE = models.dense(64)


def is_rounded(y, x):
    """Whether y is the dense model's answer, but for the error that quantizing brings."""
    exact = models.dense_reference(x)
    return 1e-4 < np.linalg.norm(y - exact) / np.linalg.norm(exact) < 0.05


def is_exact(y, x):
    return np.allclose(y, models.dense_reference(x), atol=1e-4)


def types_in(path):
    tensors = schema.ModelT.InitFromPackedBuf(path.read_bytes()).subgraphs[0].tensors
    return {tensor.type for tensor in tensors}


def ask_for(session, kind, path):
    session.set_quantization_type(kind)
    session.set_quantized_model_path(path)


async def test_runs_that_dump_ranges_calibrate_a_public_model(tmp_path):
    name = "resnet8_float.tflite"
    cases, model = corpus_cases(name), corpus("models", name)
    sure = [case for case in cases if case[1][0].max() > 0.9]  # A close call may change.
    onert_models.library()
    async with nnfw.Session() as session:
        session.set_workspace(tmp_path)
        await session.load_model_from_path(model)
        await session.prepare()
        session.set_execute_config("dump_minmax")
        for inputs, *_ in cases:
            await session.infer(inputs)
        session.reset_execute_config()
        ask_for(session, "u8_asym", tmp_path / "q.circle")
        await session.quantize()
        assert session.state is nnfw.State.MODEL_LOADED
        labels = [(await session.infer(inputs))[0].argmax() for inputs, *_ in sure]
        assert labels == [label for *_, label in sure] != []
    assert (tmp_path / "q.circle").stat().st_size < model.stat().st_size / 3
    async with asyncnnfw.open_session(model, engine="onert") as pool:
        await pool.reload(tmp_path / "q.circle")
        assert (await pool.run(cases[0][0]))[0].argmax() == cases[0][2]


async def test_weights_alone_need_no_runs(tmp_path):
    async with loaded(DENSE) as session:
        ask_for(session, "wo_i8_sym", tmp_path / "q")
        await session.quantize()
        assert is_rounded((await session.infer(X[0]))[0], X[0])
    assert schema.TensorType.INT8 in types_in(tmp_path / "q")


async def test_with_no_run_recorded_the_bound_inputs_calibrate(tmp_path, caplog):
    async with loaded(DENSE) as session:
        ask_for(session, "u8_asym", tmp_path / "q")
        with pytest.raises(StateError, match="real inputs"):
            await session.quantize()
        await session.infer(X[1] * 1000)
        session.delete_odc_minmax_file()
        session.set_input(0, X[0])
        await session.quantize()
        assert is_rounded((await session.infer(X[0]))[0], X[0])
    assert "only the inputs that are bound" in caplog.text


@pytest.mark.parametrize("kind", ["i16_sym", "wo_i16_sym", "chained"])
async def test_what_only_onerts_quantizer_does_names_its_library(tmp_path, kind):
    onert_models.library()
    (tmp_path / "dense.tflite").write_bytes(DENSE)
    model = onert_models.chained(tmp_path) if kind == "chained" else tmp_path / "dense.tflite"
    async with nnfw.Session(model) as session:
        ask_for(session, "wo_i8_sym" if kind == "chained" else kind, tmp_path / "q")
        with pytest.raises(UnsupportedError, match=r"libonert_odc\.so"):
            await session.quantize()


async def test_auto_compilation_switches_and_keeps_the_shapes_and_arrays(tmp_path):
    x, y = np.empty_like(X[0]), np.empty_like(X[0])
    async with loaded(DENSE) as session:
        session.set_input_tensorinfo(0, floats(*x.shape))
        await session.prepare()
        session.set_input(0, x)
        session.set_output(0, y)
        with pytest.raises(StateError, match="set_quantized_model_path"):
            await session.run_with_auto_compilation("tvn-gen")
        session.set_quantized_model_path(tmp_path / "q")
        session.set_odc_param_minmax_records_count(len(X))
        x[...] = np.nan  # This run does not count.
        await session.run_with_auto_compilation("tvn-gen")
        for x[...] in X:
            assert not (tmp_path / "q").exists()
            await session.run_with_auto_compilation("tvn-gen")
            assert is_exact(y, x) and session.auto_compilation == "recording"
        assert schema.TensorType.UINT8 in types_in(tmp_path / "q")

        session.set_output(0, x)  # A bad request neither switches nor ends the attempt.
        with pytest.raises(InputError, match="shares memory"):
            await session.run_with_auto_compilation("tvn-gen")
        session.set_output(0, y)
        for x[...] in X:
            await session.run_with_auto_compilation("tvn-gen")
            assert is_rounded(y, x) and session.auto_compilation == "quantized"
        assert is_rounded((await session.infer(X.reshape(-1, 64)))[0], X.reshape(-1, 64))


async def test_auto_compilation_keeps_the_signature_and_the_layout(tmp_path, needs_1_31):
    first, second = models.Graph("first"), models.Graph("second")
    for graph, kind in (first, "Mul"), (second, "Add"):
        x, y = graph.input("x", (1, 2, 4, 8)), graph.output("y", (1, 2, 4, 8))
        graph.op(kind.upper(), [x, x], [y], f"{kind}Options")
    x = X[0, 0].reshape(1, 8, 2, 4)
    async with loaded(models.build(first, second)) as session:
        session.configure_signature("second")
        session.set_input_layout(0, "nchw")
        session.set_output_layout(0, "nchw")
        await session.prepare()
        session.set_input(0, x)
        ask_for(session, "u8_asym", tmp_path / "q")
        session.set_odc_param_minmax_records_count(1)
        for _ in range(2):
            await session.run_with_auto_compilation("tvn-gen")
        assert session.auto_compilation == "quantized"
        assert 0 < np.abs(session.get_output(0) - 2 * x).max() < 0.1
        session.set_signature_run("first")
        x = x.reshape(1, 2, 4, 8)
        assert np.array_equal((await session.infer(x))[0], x * x)


@pytest.mark.parametrize(
    ("model", "kind", "why"),
    [
        (models.elementwise(shape=(4, 64)), "u8_asym", "no float operator"),
        (DENSE, "i16_sym", "libonert_odc.so"),
    ],
    ids=["model", "type"],
)
async def test_auto_compilation_goes_on_in_float_and_says_why(tmp_path, caplog, model, kind, why):
    async with prepared(model) as session:
        (expected,) = await session.infer(X[0])
        ask_for(session, kind, tmp_path / "q")
        session.set_odc_param_minmax_records_count(1)
        for _ in range(3):
            await session.run_with_auto_compilation("tvn-gen")
            assert np.array_equal(session.get_output(0), expected)
        assert session.auto_compilation.startswith("float: ") and why in session.auto_compilation
    assert caplog.text.count(why) == 1 and not (tmp_path / "q").exists()


async def test_a_result_that_is_far_off_is_neither_written_nor_loaded(tmp_path):
    """One input is huge and unused, so 8 bits leave no steps for the others."""
    graph, weights = models.Graph(), np.eye(64, dtype=np.float32)[1:]
    operands = [graph.input("x", (1, 64)), graph.constant(weights), graph.constant(weights[:, 0])]
    graph.op("FULLY_CONNECTED", operands, [graph.output("y", (1, 63))], "FullyConnectedOptions")
    x = X[0, :1].copy()
    x[0, 0] = 1e6
    async with loaded(models.build(graph)) as session:
        ask_for(session, "u8_asym", tmp_path / "q")
        await session.infer(x)
        with pytest.raises(ModelError, match="answers would be off"):
            await session.quantize()
        assert np.array_equal((await session.infer(x))[0], x[:, 1:])
    assert list(tmp_path.iterdir()) == []
