"""Quantizes an ONNX file with ONNX Runtime's tool. Only the child process imports this."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from asyncnnfw._compiling.quantizing.float_steps import JOINS, float_steps
from asyncnnfw._compiling.quantizing.tasks import (
    ALREADY_QUANTIZED,
    NOTHING_TO_QUANTIZE,
    ONNX_QUANTIZED,
    Task,
)
from asyncnnfw._errors import ModelError
from asyncnnfw._models.readers.onnx import read
from asyncnnfw._models.rewrites.adapting.onnx import FROZEN_INPUTS
from asyncnnfw._runtime.jobs import Watcher

_PER_CHANNEL_OPSET = 13
_ITS_IR_VERSION = 7
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
_UINT8 = quantization.QuantType.QUInt8
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_NORMS = ("BatchNormalization", "InstanceNormalization", "LayerNormalization")


def quantize(task: Task, step: Watcher) -> None:
    step("Preparing the graph", 0, None)
    model = onnx.load(task.source, format="protobuf")
    if any(node.op_type.startswith(ONNX_QUANTIZED) for node in model.graph.node):
        raise ModelError(ALREADY_QUANTIZED)
    outputs = list(model.graph.output)
    frozen, defaults = _take_initializers_off_inputs(model, task)
    inputs = list(model.graph.input)
    model = _simplified(_upgraded(model), task)
    if any(each.data_type == onnx.TensorProto.FLOAT16 for each in model.graph.initializer):
        model = _simplified(model, task)  # This folds the casts that the first pass put on weights.
    _flatten_biases(model.graph)
    if task.form == "static-layers":
        _even_out_columns(model.graph)

    given = {name: onnx.numpy_helper.to_array(tensor) for name, tensor in defaults.items()}
    in_float = _float_steps(model, task, (given | dict(each) for each in task.calibration(step)))
    quantization.quantize_static(
        model,
        task.target,
        _Reader(given | dict(sample) for sample in task.calibration(step)),
        # Qualcomm's NPUs and x86 CPUs both have their kernels for these two types.
        activation_type=_UINT8,
        weight_type=quantization.QuantType.QInt8,
        per_channel=True,
        # With weights of 8 full bits, sums saturate on an x86 CPU that lacks VNNI.
        reduce_range=True,
        **_choice(model.graph, task, in_float),
    )

    model = onnx.load(task.target, format="protobuf")
    if not any(node.op_type == "DequantizeLinear" for node in model.graph.node):
        raise ModelError(NOTHING_TO_QUANTIZE)
    for field, infos in ("input", inputs), ("output", outputs), ("value_info", []):
        model.graph.ClearField(field)
        getattr(model.graph, field).extend(infos)
    model.graph.initializer.extend(defaults.values())
    if frozen:
        model.metadata_props.add(key=FROZEN_INPUTS, value="\n".join(frozen))
    onnx.save(model, task.target, format="protobuf")


class _Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, samples: Iterator[dict[str, Any]]) -> None:
        self._samples = samples

    def get_next(self) -> dict[str, Any] | None:
        return next(self._samples, None)


def _take_initializers_off_inputs(model: Any, task: Task) -> tuple[list[str], dict[str, Any]]:
    """Leaves each name an input or an initializer, since the tools take none that is both.

    Some exporters list every weight as an input, and a weight must be constant to be quantized.
    Returns the names that are now constant, and the defaults of the inputs that stay optional.
    """
    graph = model.graph
    both = {each.name for each in graph.input} & {each.name for each in graph.initializer}
    weights = {name for node in graph.node if node.op_type in _LAYERS for name in node.input[1:]}
    # Before IR version 4, every initializer had to be listed, and none could be given.
    lists_weights = model.ir_version < 4 or both & weights
    frozen = both - {name for sample in task.samples for name in sample} if lists_weights else set()
    defaults = {each.name: each for each in graph.initializer if each.name in both - frozen}
    for field, names in (graph.input, frozen), (graph.initializer, defaults):
        for position in reversed(range(len(field))):
            if field[position].name in names:
                del field[position]
    return sorted(frozen), defaults


def _upgraded(model: Any) -> Any:
    model.ir_version = max(model.ir_version, _ITS_IR_VERSION)
    versions = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
    if not versions:
        raise ModelError(NOTHING_TO_QUANTIZE)
    if versions[0] >= _PER_CHANNEL_OPSET:
        return model
    return onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)


def _simplified(model: Any, task: Task) -> Any:
    """Folds constants and batch normalization into the weights, using only standard operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(task.target)
    onnxruntime.InferenceSession(
        model.SerializeToString(),
        options,
        ["CPUExecutionProvider"],
        # A MatMul can have a float result on Qualcomm's NPUs, and the Gemm that this makes cannot.
        disabled_optimizers={"MatMulAddFusion"} if task.form == "static-layers" else None,
    )
    model = onnx.load(task.target, format="protobuf")
    for number, node in enumerate(model.graph.node):  # The tool tells nodes apart by name.
        node.name = f"{node.op_type}_{number}"
    return model


def _flatten_biases(graph: Any) -> None:
    """The tool of ONNX Runtime 1.32 fails on a Gemm whose bias is a matrix of one row."""
    rows = {each.name: each for each in graph.initializer if each.dims[:-1] == [1]}
    for node in graph.node:
        if node.op_type == "Gemm" and len(node.input) > 2 and node.input[2] in rows:
            bias = onnx.numpy_helper.to_array(rows[node.input[2]])[0]
            node.input[2] = f"{node.name}_bias"
            graph.initializer.append(onnx.numpy_helper.from_array(bias, node.input[2]))


def _even_out_columns(graph: Any) -> None:
    """Moves the size of each column of a MatMul's weights into a Mul after it.

    Qualcomm's compiler takes a MatMul with a float result only if its weights have one scale.
    After this, one scale is as accurate as one for each column.
    """
    matrices = {each.name: each for each in graph.initializer if len(each.dims) == 2}
    readers = Counter(name for node in graph.node for name in node.input)
    for position, node in reversed(list(enumerate(graph.node))):
        tensor = matrices.get(node.input[1]) if node.op_type == "MatMul" else None
        if tensor is not None and tensor.data_type in _FLOATS and readers[tensor.name] == 1:
            weights = onnx.numpy_helper.to_array(tensor)
            sizes = np.abs(weights).max(axis=0)
            sizes[sizes == 0] = 1
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights / sizes, tensor.name))
            operands = [f"{node.name}_even", f"{node.name}_sizes"]
            graph.initializer.append(onnx.numpy_helper.from_array(sizes, operands[1]))
            scaling = onnx.helper.make_node("Mul", operands, node.output, f"{node.name}_scale")
            node.output[0] = operands[0]
            graph.node.insert(position + 1, scaling)


def _float_steps(model: Any, task: Task, samples: Iterator[dict[str, Any]]) -> set[str]:
    task.target.write_bytes(file := model.SerializeToString())
    ranges = {}
    if any(node.op_type in JOINS for node in model.graph.node):
        recorder = quantization.create_calibrator(task.target, JOINS, f"{task.target}.ranges")
        recorder.collect_data(_Reader(samples))
        for name, seen in recorder.compute_data().items():
            ranges[name] = seen.lowest.item(), seen.highest.item()
    return {node.name for node in float_steps(read(memoryview(file)).main, ranges)}


def _choice(graph: Any, task: Task, in_float: set[str]) -> dict[str, Any]:
    nodes = [node for node in graph.node if node.name not in in_float]
    constants = {each.name for each in graph.initializer if each.data_type in _FLOATS}
    layers = [node for node in nodes if node.op_type in _LAYERS and node.input[1] in constants]
    lookups = [n for n in nodes if n.op_type == "Gather" and n.input[0] in constants]
    arguments: dict[str, Any] = {"nodes_to_exclude": sorted(in_float)}
    options: dict[str, Any] = {"MinimumRealRange": 1e-4}  # Qualcomm's compiler needs that much.
    unsigned = {node.input[0] for node in lookups}
    if task.form == "static":
        # Qualcomm's compiler wants the scale of a normalization to have the type of its input.
        unsigned |= {node.input[1] for node in nodes if node.op_type in _NORMS} & constants
    else:
        if not (layers or lookups):
            raise ModelError(NOTHING_TO_QUANTIZE)
        arguments["nodes_to_quantize"] = [node.name for node in layers + lookups]
        # A transformer's products have a few huge values, which leave too few steps for the rest.
        options["OpTypesToExcludeOutputQuantization"] = ["MatMul"]
        unsigned |= {node.input[1] for node in layers if node.op_type == "MatMul"}
    all_8_bits = {"quant_type": _UINT8, "symmetric": False, "reduce_range": False}
    options["TensorQuantOverrides"] = {name: [dict(all_8_bits)] for name in unsigned}
    return arguments | {"extra_options": options}
