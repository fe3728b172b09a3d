"""Quantizes a TFLite file with LiteRT's tool. Only the child process imports this."""

import copy
import re
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from litert_quantizer import calibrator, qtyping, quantizer, recipe_manager
from litert_quantizer.utils import qsv_utils

from asyncnnfw._compiling.quantizing.float_steps import float_steps
from asyncnnfw._compiling.quantizing.tasks import ALREADY_QUANTIZED, NOTHING_TO_QUANTIZE, Task
from asyncnnfw._errors import ModelError
from asyncnnfw._models.graph import Graph
from asyncnnfw._models.readers import read_tflite
from asyncnnfw._models.rewrites.adapting.tflite_file import KINDS, EditedGraph, Port, kind_of
from asyncnnfw._runtime.cpus import usable_cpus
from asyncnnfw._runtime.jobs import Watcher

_TYPES = schema.TensorType
_OPERATIONS = qtyping.TFLOperationName
_LAYERS = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "CONV_2D_TRANSPOSE")
_STAND_IN = re.compile(rb"(?:chosen|other\d+)_\d+_")


def quantize(task: Task, step: Watcher) -> None:
    step("Preparing the graph", 0, None)
    edited = _read(task.source.read_bytes(), task.signature or "")
    buffers = edited.model.buffers
    if any(_has_scale(each) and buffers[each.buffer].data is not None for each in edited.tensors):
        raise ModelError(ALREADY_QUANTIZED)
    _widen_half_weights(edited)
    inputs, outputs, had_signature = edited.inputs, edited.outputs, bool(edited.signature)
    originals = _give_stand_in_names(edited)
    key = edited.signature.signatureKey.decode()
    prepared, recipe = bytes(edited.pack()), _recipe(task)

    ranges = None
    if recipe.need_calibration():
        # By default the tool averages the ranges, in a way that the first sample dominates.
        recorder = calibrator.Calibrator(
            prepared, usable_cpus(), qsv_update_func=qsv_utils.min_max_update
        )
        for sample in task.calibration(step):
            arguments = {f"port{i}": array for i, array in enumerate(sample.values())}
            recorder.calibrate({key: [arguments]}, recipe)
        if not (ranges := recorder.get_model_qsvs()):
            raise ModelError(NOTHING_TO_QUANTIZE)
        _spare_float_steps(recipe, read_tflite(memoryview(prepared), key).main, ranges)
    tool = quantizer.Quantizer(prepared, recipe.get_quantization_recipe())
    result = _read(bytes(tool.quantize(ranges, enable_progress_report=False).quantized_model), key)

    if not any(each.type == _TYPES.INT8 and _has_scale(each) for each in result.tensors):
        raise ModelError(NOTHING_TO_QUANTIZE)
    result.inputs, result.outputs = (
        [Port(new.tensor, old.name) for new, old in zip(*pair, strict=True)]
        for pair in ((result.inputs, inputs), (result.outputs, outputs))
    )
    if not had_signature:
        result.signature = result.model.signatureDefs = None
    _restore_tensors(result, originals)
    if task.scheme == "uint8":
        _make_unsigned(result)
    _drop_unused_buffers(result)
    task.target.write_bytes(result.pack())  # This also brings the weights to where onert looks.


def _read(file: bytes, signature: str) -> EditedGraph:
    """The schema has an old and a new field for an operator's kind, and each reader trusts one.

    litert-quantizer 0.11 leaves the old one 0 in the QUANTIZE and DEQUANTIZE operators that it
    adds. onert takes those for ADD, and crashes when it looks for their second input.
    """
    edited = EditedGraph.of(memoryview(file), signature)
    assert edited
    for code in edited.model.operatorCodes:
        code.builtinCode = kind_of(code)
        code.deprecatedBuiltinCode = min(code.builtinCode, KINDS.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return edited


def _has_scale(tensor: Any) -> bool:
    scale = tensor.quantization and tensor.quantization.scale
    return scale is not None and len(scale) > 0


def _widen_half_weights(edited: EditedGraph) -> None:
    """A float16 model computes its weights with DEQUANTIZE, and the tool wants constants."""
    buffers = edited.model.buffers
    for operator in [o for o in edited.graph.operators if edited.kind(o) == KINDS.DEQUANTIZE]:
        half, full = edited.tensors[operator.inputs[0]], edited.tensors[operator.outputs[0]]
        data = buffers[half.buffer].data
        if half.type == _TYPES.FLOAT16 and data is not None and not half.sparsity:
            full.buffer = len(buffers)
            buffers.append(schema.BufferT(data.view(np.float16).astype(np.float32).view(np.uint8)))
            edited.graph.operators.remove(operator)


def _give_stand_in_names(edited: EditedGraph) -> dict[bytes, Any]:
    """The tool needs a signature, and a unique name for each tensor. Returns the old tensors."""
    originals = {}
    for number, graph in enumerate(edited.model.subgraphs):
        for position, tensor in enumerate(graph.tensors or ()):
            owner = "chosen" if graph is edited.graph else f"other{number}"
            originals[name := f"{owner}_{position}_".encode()] = copy.copy(tensor)
            tensor.name = name
    if not edited.signature:
        edited.signature = schema.SignatureDefT(signatureKey=b"calibration")
        edited.model.signatureDefs = [edited.signature]
    edited.inputs, edited.outputs = (
        [Port(port.tensor, f"port{i}".encode()) for i, port in enumerate(ports)]
        for ports in (edited.inputs, edited.outputs)
    )
    return originals


def _recipe(task: Task) -> Any:
    recipe, sizes = recipe_manager.RecipeManager(), qtyping.QuantGranularity
    layers = [_OPERATIONS[name] for name in _LAYERS]
    if task.scheme == "weights":
        # These are the forms for which onert has kernels with float inputs.
        recipe.add_dynamic_config("chosen", layers[0], 8, sizes.TENSORWISE)
        for layer in layers[1:3] if task.form == "per-row" else ():
            recipe.add_dynamic_config("chosen", layer, 8, sizes.CHANNELWISE)
        return recipe
    if task.form.startswith("per-row"):
        for layer in [*layers, _OPERATIONS.BATCH_MATMUL] if task.form == "per-row" else layers[:1]:
            recipe.add_dynamic_config("chosen", layer, 8, sizes.CHANNELWISE)
        return recipe
    size = sizes.TENSORWISE if task.scheme == "uint8" else sizes.CHANNELWISE
    for operation in [_OPERATIONS.ALL_SUPPORTED] if task.form == "static" else layers:
        recipe.add_static_config("chosen", operation, 8, 8, size)
    for edge in _OPERATIONS.INPUT, _OPERATIONS.OUTPUT:
        recipe.add_quantization_config("chosen", edge, algorithm_key="no_quantize")
    return recipe


def _spare_float_steps(recipe: Any, graph: Graph, seen: dict[str, Any]) -> None:
    """The graph names a tensor by its position, which its stand-in name holds too."""
    ranges = {
        name.split("_")[1]: (float(np.min(ends["min"])), float(np.max(ends["max"])))
        for name, ends in seen.items()
        if name.startswith("chosen") and "min" in ends
    }
    for node in float_steps(graph, ranges):
        recipe.add_quantization_config(
            node.name, _OPERATIONS.ALL_SUPPORTED, algorithm_key="no_quantize"
        )


def _restore_tensors(result: EditedGraph, originals: dict[bytes, Any]) -> None:
    """The tool names a new tensor after the one that it stands for, but drops its dynamic sizes."""
    ports = [result.tensors[port.tensor] for port in result.inputs + result.outputs]
    taken = {found[0] for each in ports if (found := _STAND_IN.match(each.name))}
    for tensor in (each for graph in result.model.subgraphs for each in graph.tensors or ()):
        if found := _STAND_IN.match(tensor.name):
            original, suffix = originals[found[0]], tensor.name[found.end() :]
            tensor.shapeSignature, tensor.hasRank = original.shapeSignature, original.hasRank
            if tensor in ports:
                tensor.name, tensor.quantization = original.name or b"", original.quantization
            else:
                tensor.name = (original.name or b"") + (suffix or b"_int8" * (found[0] in taken))


def _make_unsigned(result: EditedGraph) -> None:
    """Adding 128 to values and zero points changes no number. onert has more kernels for uint8."""
    buffers = result.model.buffers
    for tensor in result.tensors:
        if tensor.type == _TYPES.INT8 and _has_scale(tensor):
            tensor.type = _TYPES.UINT8
            tensor.quantization.zeroPoint = np.asarray(tensor.quantization.zeroPoint) + 128
            if (data := buffers[tensor.buffer].data) is not None:
                tensor.buffer = len(buffers)
                buffers.append(schema.BufferT(data ^ np.uint8(128)))


def _drop_unused_buffers(result: EditedGraph) -> None:
    model = result.model
    owners = [tensor for graph in model.subgraphs for tensor in graph.tensors or ()]
    used = {each.buffer for each in (*owners, *(model.metadata or ()))}
    for number in set(range(len(model.buffers))) - used:
        model.buffers[number].data = None
