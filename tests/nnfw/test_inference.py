"""nnfw.Session: loading, binding, configuring and running."""

import ctypes

import numpy as np
import pytest
from support import nnfw_sessions, onert_models
from support import tflite_models as models
from support.needs import corpus, corpus_cases
from support.nnfw_sessions import X, floats, is_1_31, loaded, prepared

from asyncnnfw import (
    InferenceError,
    InputError,
    ModelError,
    StateError,
    Tensor,
    TensorInfo,
    UnsupportedError,
    nnfw,
)

pytestmark = pytest.mark.asyncio
needs_1_31 = nnfw_sessions.needs_1_31
equal = np.testing.assert_array_equal


@pytest.mark.parametrize(
    "name", ["hello_world_float.tflite", "dtln1_float.tflite", "add_nnpackage"]
)
async def test_infer_gives_the_recorded_results(name):
    onert_models.library()
    async with nnfw.Session(corpus("models", name), "cpu") as session:
        results = [(await session.infer(x), y) for x, y, _ in corpus_cases(name)]
    for outputs, expected in results:
        for got, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-4)


async def test_more_outputs_than_inputs_are_bound_with_no_copy():
    async with prepared(models.fan_out()) as session:
        assert (session.input_size(), session.output_size()) == (2, 3)
        assert session.input_tensorindex("a") == 1
        assert session.output_tensorindex("serving_default_product:0") == 2
        assert session.output_tensorinfo(2) == TensorInfo(name="product", shape=(1, 4), dtype="f4")
        b, a, outputs = X.copy(), np.zeros_like(X), np.zeros((3, 1, 4), np.float32)
        session.set_input(0, b)
        session.set_input(1, Tensor("a", a))
        for index, output in enumerate(outputs):
            session.set_output(index, output)
        for value in 1, 2, 3:
            a[...] = value
            await session.run_async()
            await session.wait()
            equal(outputs, [b + a, b - a, b * a])
        kept = session.get_output(2)
        a[...] = 0
        await session.run()
        equal(kept, 3 * b)


async def test_the_stock_bindings_helpers():
    async with prepared(models.fan_out()) as session:
        assert [info.name for info in session.get_inputs_tensorinfo()] == ["b", "a"]
        assert len(session.get_outputs_tensorinfo()) == 3
        with pytest.raises(InputError, match="needs 2 inputs"):
            session.set_inputs(2, [X])
        strided = np.arange(8.0).reshape(4, 2)[:, :1].T
        session.set_inputs(2, [strided, [[1, 1, 1, 1]]])
        session.set_outputs(3)
        await session.run()
        equal(session.inputs[0], strided)
        equal(session.outputs, [strided + 1, strided - 1, strided])
        rows = np.ones((3, 4))
        outputs, times = await session.infer({"a": rows, "b": 3 * rows}, measure=True)
        equal(outputs, [4 * rows, 2 * rows, 3 * rows])
        assert times["run_time_ms"] > 0


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.zeros((2, 3)), "needs float32, got float64"),
        (np.zeros((2, 3), ">f4"), "needs float32"),
        (np.zeros((3, 2), np.float32).T, "contiguous"),
        (np.zeros(25, np.uint8)[1:].view(np.float32), "aligned"),
        (np.zeros((3, 2), np.float32), r"needs shape \(2, 3\)"),
        (np.zeros(5, np.float32), r"needs shape \(2, 3\)"),
        (None, "got None"),
    ],
)
async def test_an_array_that_onert_would_misread_is_refused(array, words):
    async with prepared(models.elementwise(shape=(2, 3))) as session:
        for bind in session.set_input, session.set_output:
            with pytest.raises(InputError, match=words):
                bind(0, array)


async def test_other_binding_mistakes():
    async with prepared(models.elementwise()) as session:
        with pytest.raises(StateError, match="input 'x' is not set"):
            await session.run_async()
        with pytest.raises(InputError, match="writable"):
            session.set_output(0, np.frombuffer(bytes(16), np.float32))
        for index in 1, -1, 2**40, "x":
            with pytest.raises(InputError, match="from 0 to 0"):
                session.set_input_tensorinfo(index, floats(1, 4))
        with pytest.raises(InputError, match="no input 'z'"):
            session.input_tensorindex("z")
        both = X.copy()
        session.set_input(0, both)
        session.set_output(0, both)
        with pytest.raises(InputError, match="shares memory"):
            await session.run()


async def test_a_uint8_convolution_grows_after_prepare():
    name = "mobilenet_v1_025_128_uint8.tflite"
    (image,) = corpus_cases(name)[0][0]
    async with prepared(corpus("models", name).read_bytes()) as session:
        (alone,) = await session.infer([image])
        session.set_input_tensorinfo(0, TensorInfo(shape=(3, 128, 128, 3), dtype=np.uint8))
        assert session.output_tensorinfo(0).shape == (None, None)
        await session.prepare()
        assert session.output_tensorinfo(0).shape == (3, 1001)
        equal((await session.infer([image.repeat(3, 0)]))[0], alone.repeat(3, 0))
        with pytest.raises(InputError, match="weights need"):
            await session.infer([image[..., :2]])


async def test_an_output_array_that_has_become_too_small_is_refused():
    async with prepared(models.dense()) as session:
        session.set_output(0, np.zeros((1, 16), np.float32))
        session.set_inputs([np.ones((2, 16))])
        with pytest.raises(InputError, match=r"needs shape \(2, 16\)"):
            await session.run_async()
        for shape in (1, 17), (0, 16), (16,), (2**30, 16):
            with pytest.raises(InputError):
                session.set_input_tensorinfo(0, floats(*shape))


async def test_a_failed_prepare_can_be_mended():
    async with loaded(models.add((None,))) as session:
        session.set_input_tensorinfo(0, floats(3))
        session.set_input_tensorinfo(1, floats(5))
        with pytest.raises(InputError, match="Incompatible shapes"):
            await session.prepare()
        assert session.input_tensorinfo(1).shape == (5,)
        equal(await session.infer([np.ones(5), np.ones(5)]), [[2] * 5])


@pytest.mark.parametrize("executor", ["Linear", "Dataflow", "Parallel"])
@pytest.mark.parametrize("declared", [None, 1])
async def test_failures_that_would_abort_onert_are_raised_by_wait(executor, declared):
    async with loaded(onert_models.count_up(declared)) as session:
        session.set_config("EXECUTOR", executor)
        assert session.get_config("EXECUTOR") == executor
        await session.prepare()
        for n in 3, 50, 2:
            equal(await session.infer([n]), [np.arange(n)])
            assert session.output_tensorinfo(0).shape == (n,)
            session.set_inputs([-1])
            await session.run_async()
            with pytest.raises(InferenceError, match="Range: invalid input"):
                await session.wait()


async def test_a_missing_type_and_a_bad_index_are_caught_before_run_async():
    async with prepared(corpus("models", "kws_int8.tflite").read_bytes()) as session:
        session.set_input(0, np.zeros((1, 49, 10, 1), np.int8))
        await session.run_async()
        with pytest.raises(ModelError, match="unsupported data type"):
            await session.wait()
    async with prepared(models.gather()) as session:
        session.set_input(0, ids := np.array([9], np.int32))
        await session.run()
        ids[0] = 10
        with pytest.raises(InputError, match="from 0 to 9"):
            await session.run_async()


async def test_a_bound_output_of_unknown_size_takes_what_fits():
    async with prepared(onert_models.count_up()) as session:
        session.set_output(0, room := np.full(8, -1, np.int32))
        session.set_inputs([3])
        await session.run()
        equal(session.get_output(0), [0, 1, 2])
        equal(room[:4], [0, 1, 2, -1])
        session.set_inputs([9])
        with pytest.raises(InputError, match="bind a larger array"):
            await session.run()


async def test_internal_outputs():
    async with loaded(models.elementwise()) as session:
        session.set_prepare_config(nnfw.PrepareConfig.ENABLE_INTERNAL_OUTPUT_ALLOC)
        await session.prepare()
        session.set_input(0, X)
        await session.run()
        equal(session.get_output(0), -X)
        session.set_outputs()
        await session.run()
        equal(session.outputs, [-X])


@pytest.mark.parametrize("executor", ["Linear", "Parallel"])
async def test_backends_and_settings(executor):
    x = np.ones((1, 16), np.float32)
    async with loaded(models.dense()) as session:
        for refuse in (
            session.set_available_backends,
            lambda n: session.set_backends_per_operation({0: n}),
        ):
            with pytest.raises(UnsupportedError, match="'trix' is not installed"):
                refuse("trix")
        session.set_available_backends("train")
        with pytest.raises(InputError, match="for train_prepare"):
            await session.prepare()
        session.set_available_backends("cpu")
        session.set_backends_per_operation("0=ruy;1=cpu")
        with pytest.raises(InputError, match="add it with set_available_backends"):
            await session.prepare()
        session.set_available_backends(["cpu", "ruy"])
        session.set_config("NUM_THREADS", 1)
        session.set_config("EXECUTOR", executor)
        assert (session.get_config("BACKENDS"), session.get_config("NUM_THREADS")) == (
            "cpu;ruy",
            "1",
        )
        for key, value in ("EXECUTOR", "x"), ("GRAPH_DOT_DUMP", "x"), ("COLOUR", "1"):
            with pytest.raises(InputError):
                session.set_config(key, value)
        session.set_prepare_config("profile")
        session.reset_prepare_config()
        for _ in range(3):
            np.testing.assert_allclose(
                (await session.infer(x))[0], models.dense_reference(x), atol=1e-5
            )


async def test_dumps_go_to_the_workspace_until_reset(tmp_path):
    onert_models.library()
    async with nnfw.Session(preflight=False) as session:
        with pytest.raises(InputError, match="folder"):
            session.set_workspace(tmp_path / "absent")
        session.set_workspace(tmp_path)
        await session.load_circle_from_buffer(models.dense(4))
        await session.prepare()
        session.set_execute_config("dump_minmax")
        await session.infer(X)
        (tmp_path / "minmax.bin").unlink()
        session.reset_execute_config()
        await session.run()
        assert not list(tmp_path.iterdir())


async def test_profiling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with loaded(models.dense(4)) as session:
        session.set_config("EXECUTOR", "Dataflow")
        session.set_config("USE_SCHEDULER", True)
        session.set_prepare_config("profile")
        await session.prepare()
        session.set_execute_config("profile")
        await session.infer(X)
    assert "FullyConnected" in (tmp_path / "exec_time.json").read_text()


async def test_a_chained_package(tmp_path):
    onert_models.library()
    async with nnfw.Session(onert_models.chained(tmp_path)) as session:
        equal(await session.infer([[3]]), [-models.TABLE[[3]]])


async def test_what_1_30_lacks_names_the_version_needed():
    async with loaded(models.quantized((1, 2, 2, 2), np.uint8)) as session:
        session.set_input_layout(0, "NHWC")
        for call, arguments in [
            (session.set_input_layout, (0, "NCHW")),
            (session.set_output_layout, (0, "channels_first")),
            (session.set_input_type, (0, np.float32)),
            (session.set_output_type, (0, np.float32)),
            (session.configure_signature, ("serving_default",)),
        ]:
            if is_1_31():
                call(*arguments)
            else:
                with pytest.raises(UnsupportedError, match=r"0\.2\.0\.dev250922"):
                    call(*arguments)


@pytest.mark.parametrize("inside", [False, True])
async def test_channels_first(needs_1_31, inside):
    x = np.arange(48, dtype=np.float32).reshape(2, 4, 2, 3)
    async with loaded(models.elementwise(shape=(1, 2, 3, 4))) as session:
        if inside:
            session.set_prepare_config("enable_internal_output_alloc")
        session.set_input_layout(0, nnfw.Layout.CHANNELS_FIRST)
        assert session.input_tensorinfo(0).shape == (1, 4, 2, 3)
        equal(await session.infer(x), [-x.transpose(0, 2, 3, 1)])
        session.set_output_layout(0, "NCHW")
        equal(await session.infer(x), [-x])


async def test_floats_in_and_out_of_a_quantized_model(needs_1_31):
    async with loaded(models.quantized(dtype=np.uint8)) as session:
        session.set_input_type(0, np.float32)
        session.set_output_type(0, "float32")
        equal(await session.infer(X), [2 * X])
    async with loaded(models.quantized(dtype=np.int8)) as session:
        with pytest.raises(UnsupportedError, match="only uint8"):
            session.set_input_type(0, np.float32)


@pytest.mark.parametrize("shape", [(1, 4), (None, 4)])
async def test_signatures(needs_1_31, shape):
    async with prepared(models.two_signatures(shape)) as session:
        for name, sign, rows in ("add", 1, 1), ("sub", -1, 1), ("add", 1, 3), ("sub", -1, 1):
            session.set_signature_run(name)
            a = X.repeat(rows, 0)
            equal(await session.infer([a, a + 1]), [a + sign * (a + 1)])
        with pytest.raises(InputError, match="one of the model's"):
            session.set_signature_run("mul")
    async with loaded(models.two_signatures(shape)) as session:
        session.configure_signature("add")
        equal(await session.infer([X, X]), [2 * X])


async def test_a_python_kernel_and_its_exception():
    kept = []

    def twice(inputs, outputs, options):
        kept.append((inputs[0], outputs[0], options))
        if inputs[0][0, 0] < 0:
            raise KeyError("from the kernel")
        np.multiply(inputs[0], 2, out=outputs[0])

    async with loaded(onert_models.custom()) as session:
        with pytest.raises(ModelError, match="register_custom_operation"):
            await session.prepare()
        session.register_custom_operation("Twice", twice)
        equal(await session.infer(X + 1), [2 * X + 2])
        with pytest.raises(KeyError, match="from the kernel"):
            await session.infer(X - 1)
        await session.run_async()
        with pytest.raises(KeyError, match="from the kernel"):
            await session.wait()
        equal(await session.infer(X), [2 * X])
    equal(kept[0][:2], [X + 1, 2 * X + 2])  # The views keep their memory.
    assert kept[0][2] == b"abc" and not kept[0][0].flags.writeable


@pytest.mark.parametrize("by_address", [False, True])
async def test_a_c_kernel(by_address):
    class Operand(ctypes.Structure):
        _fields_ = [("info", ctypes.c_int32 * 8), ("data", ctypes.POINTER(ctypes.c_float))]

    class TensorList(ctypes.Structure):
        _fields_ = [("count", ctypes.c_size_t), ("operands", ctypes.POINTER(Operand))]

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(TensorList), ctypes.c_char_p, ctypes.c_size_t)
    def twice(sides, options, length):
        for i in range(4):
            sides[1].operands[0].data[i] = 2 * sides[0].operands[0].data[i]

    kernel = ctypes.cast(twice, ctypes.c_void_p).value if by_address else twice
    async with loaded(onert_models.custom(), Twice=kernel) as session:
        equal(await session.infer(X), [2 * X])


async def test_codegen_names_the_library_that_the_wheels_lack(tmp_path):
    async with prepared(models.dense(4)) as session:
        session.set_codegen_model_path(tmp_path / "q.tvn")
        with pytest.raises(UnsupportedError, match=r"libtvn-gen\.so"):
            await session.codegen("tvn-gen")
        assert len(await session.infer(X)) == 1
