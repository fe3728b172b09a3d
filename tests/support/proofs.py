"""Judges the analysis of a graph alone, against the engines' own bindings and our adapters."""

import contextlib

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from asyncnnfw._engines.registry import engine_named
from asyncnnfw._models.readers import onnx, tflite
from asyncnnfw._models.rewrites import lifting
from asyncnnfw._models.rewrites.guarding import guard
from asyncnnfw._models.source import read_model
from asyncnnfw._opening.host import host
from asyncnnfw._options import Device
from asyncnnfw._proof.analysis import analyse
from support.engines import require
from support.gpus import need_gpu
from support.needs import package
from support.pools import outcomes

HOSTILE = (np.nan, np.inf, -np.inf, 1e30, -1e4, 0)


class Rejected(Exception):
    """The engine does not run this model on these inputs."""


@contextlib.contextmanager
def _engine():
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise Rejected(error) from None


def is_tflite(model):
    return model[4:8] == b"TFL3"


def stock(model):
    """A function from a list of inputs to a list of outputs."""
    if is_tflite(model):
        return _engine()(lambda inputs: _run_tflite(model, inputs))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    with _engine():
        session = onnxruntime.InferenceSession(model, options)
    names = [info.name for info in session.get_inputs()]
    return _engine()(lambda inputs: session.run(None, dict(zip(names, inputs, strict=True))))


def adapted(target, model):
    """As `stock`, through our adapter for a target such as "litert gpu", in a worker process."""
    name, kind = target.split()
    require(name) if kind == "cpu" else need_gpu(name)
    engine, source = engine_named(name), read_model(model)
    options = {} if kind == "cpu" else {"software_gpu": True, "cpu_fallback": True}
    settings = engine.settings(Device(kind), options)
    if kind != "cpu" or not engine.checks_indices:
        source = guard(source, "", rewrite=True, from_end=True, refuse_empty=engine.skips_empty)
    with _engine():
        runner = host(engine, source, Device(kind), settings, contextlib.ExitStack()).runner()
    return _engine()(runner.run)


def _run_tflite(model, inputs):
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=model, experimental_op_resolver_type=plain)
    indices = [details["index"] for details in interpreter.get_input_details()]
    for index, array in zip(indices, inputs, strict=True):
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for index, array in zip(indices, inputs, strict=True):
        interpreter.set_tensor(index, array)
    interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def analysis_of(model, given=None, may_lift=False, engine=""):
    view = memoryview(model)
    read = tflite.read(view, "") if is_tflite(model) else onnx.read(view)
    shapes = [read.main.declared(name) for name in read.main.inputs]
    return analyse(read, shapes, read.main.outputs, given or {}, may_lift, engine)


def as_ort(model, folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "model.ort"), 4
    with _engine():
        onnxruntime.InferenceSession(model, options)
    return folder / "model.ort"


def as_ir(model, folder):
    openvino = package("openvino")
    with _engine():
        openvino.save_model(openvino.Core().read_model(model), folder / "model.xml", False)
    return folder / "model.xml"


def lift(model, analysis):
    blob = lifting.lift(
        read_model(model), analysis.input_axes, analysis.output_axes, analysis.edits
    ).blob
    with open(blob.fileno(), "rb", closefd=False) as file:
        file.seek(0)
        return file.read(blob.size)


def assert_rows_apart(run, analysis, rows, size=None, alone=None):
    """Each row keeps its result among the others and among hostile ones, wherever it is.

    `size` is the only number of rows that the model takes, if any. `alone` runs the original of a
    lifted model. Raises Rejected if the engine fails on ordinary rows.
    """

    def results(members, run=run):
        columns = zip(zip(*members, strict=True), analysis.input_axes, strict=True)
        inputs = [own[0] if at is None else np.concatenate(own, at) for own, at in columns]
        outputs = run(inputs)
        for (i, axis), (k, source) in analysis.expected.lengths.items():
            assert outputs[i].shape[axis] == inputs[k].shape[source], "an output has another length"
        pairs = [(y, analysis.output_axes[i]) for i, y in enumerate(outputs)]
        assert all(y.shape[at] == len(members) for y, at in pairs), "an output has other rows"
        return [[y.take([place], at) for y, at in pairs] for place in range(len(members))]

    def check(got, wanted):
        for a, b in zip(got, wanted, strict=True):
            if a.dtype == object:
                np.testing.assert_array_equal(a, b, strict=True)
                continue
            scale = np.abs(np.nan_to_num(b.astype(float), posinf=0, neginf=0)).max(initial=1)
            np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-3 * scale, strict=True)

    def hostile(row, value):
        pairs = zip(row, analysis.input_axes, strict=True)
        return [x if at is None or x.dtype.kind != "f" else x * 0 + value for x, at in pairs]

    own = [results([row] * (size or 1), alone or run)[0] for row in rows]
    for first, count in enumerate([size] * 3 if size else [2, 3, 6]):
        order = [(first + i) % len(rows) for i in range(count)]
        for i, got in zip(order, results([rows[i] for i in order]), strict=True):
            check(got, own[i])
    for turn, value in enumerate(HOSTILE):
        with np.errstate(all="ignore"):
            members = [hostile(rows[1], value)] * (size or 3)
        members[place := turn % len(members)] = rows[0]
        with contextlib.suppress(Rejected):  # A request that fails harms nobody.
            check(results(members)[place], own[0])
    check(results([rows[0]] * (size or 1), alone or run)[0], own[0])  # They left nothing behind.


def count_apart(target, cases):
    """Takes (name, model, analysis, rows, size). Returns the names of those that the target ran."""
    ran, wrong = [], []
    for name, model, analysis, rows, size in cases:
        try:
            with contextlib.suppress(Rejected):  # Each engine lacks some types and operators.
                assert_rows_apart(adapted(target, model), analysis, rows, size)
                ran.append(name)
        except AssertionError:
            wrong.append(name)
    assert not wrong
    return set(ran)


async def assert_stock_results(session, model, requests):
    """Sends the requests all at once. Each must get what the engine gives it alone."""
    run = stock(model)
    for request, result in zip(requests, await outcomes(session, requests), strict=True):
        wanted = run(request if isinstance(request, list) else [request])
        for got, expected in zip(result, wanted, strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-3, strict=True)
