"""Blocking calls of the engines' own bindings, each imported only where it is used."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

Arrays = list[NDArray[Any]]
Runner = Callable[[Arrays], Arrays]


def litert_runner(path: Path, rows: int = 1, threads: int = 1) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(model_file(path)), num_threads=threads)
    if rows > 1:
        for tensor in interpreter.get_input_details():
            interpreter.resize_tensor_input(tensor["index"], [rows, *tensor["shape"][1:]])
    interpreter.allocate_tensors()
    inputs = [tensor["index"] for tensor in interpreter.get_input_details()]
    outputs = [tensor["index"] for tensor in interpreter.get_output_details()]

    def run(request: Arrays) -> Arrays:
        for index, array in zip(inputs, request, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    def run_afresh(request: Arrays) -> Arrays:
        interpreter.reset_all_variables()
        return run(request)

    # A fused recurrent layer would otherwise carry one request's state into the next.
    kinds = [operator["op_name"] for operator in interpreter._get_ops_details()]
    return run_afresh if any(kind.endswith(("LSTM", "RNN", "SVDF")) for kind in kinds) else run


def onert_runner(path: Path) -> Runner:
    import onert

    run: Runner = onert.infer.session(str(path)).infer
    return run


def onnxruntime_runner(path: Path, threads: int = 0) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [tensor.name for tensor in session.get_inputs()]
    return lambda request: session.run(None, dict(zip(names, request, strict=True)))


def openvino_model(path: Path, **config: object) -> Any:
    import openvino

    config["INFERENCE_PRECISION_HINT"] = "f32"  # Some CPUs would drop to bf16.
    return openvino.Core().compile_model(model_file(path), "CPU", config)


def model_file(path: Path) -> Path:
    """Only onert reads an nnpackage. Users of other engines would load the file inside."""
    return next(path.glob("*.tflite")) if path.is_dir() else path
