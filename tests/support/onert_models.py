"""Models and packages that only onert's tests need, and which onert is under test."""

import ctypes
import json

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from asyncnnfw import UnsupportedError
from asyncnnfw._engines.onert import ENGINE
from support import tflite_models as models
from support.needs import missing


def library():
    """The installed onert, or the one that ASYNCNNFW_ONERT_LIBRARY names."""
    try:
        return ENGINE.locate()
    except UnsupportedError as error:
        missing(str(error))


def runtime_version():
    version = ctypes.c_uint32()
    ctypes.CDLL(library()).nnfw_query_info_u32(None, 0, ctypes.byref(version))
    return version.value >> 24, version.value >> 8 & 0xFFFF


def edited(model, edit):
    """The model after `edit` has changed its schema objects."""
    tree = schema.ModelT.InitFromPackedBuf(model, 0)
    edit(tree)
    builder = models.flatbuffers.Builder()
    builder.Finish(tree.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def count_up(declared=None):
    """y = arange(n): a shape that depends on the data, and a failure for n < 1.

    Older converters declare such a size as 1, and not as dynamic.
    """
    graph = models.Graph()
    start, step = (graph.constant(np.array(value, np.int32)) for value in (0, 1))
    inputs = [start, graph.input("n", (), np.int32), step]
    graph.op("RANGE", inputs, [graph.output("y", (declared,), np.int32)], "RangeOptions")
    return models.build(graph)


def custom(name="Twice", shape=(1, 4), options=b"abc"):
    """y = name(x)."""

    def name_it(tree):
        tree.operatorCodes[0].customCode = name
        tree.subgraphs[0].operators[0].customOptions = list(options)

    return edited(models.elementwise("CUSTOM", shape), name_it)


def rounded(dtype):
    """y = x to the nearest eighth, by way of a quantized tensor."""
    graph = models.Graph()
    steps = graph.tensor((1, 4), dtype, quantization=(0.125, 100))
    graph.op("QUANTIZE", [graph.input("x", (1, 4))], [steps])
    graph.op("DEQUANTIZE", [steps], [graph.output("y", (1, 4))])
    return models.build(graph)


def without_old_codes(model):
    """As litert-quantizer 0.11 writes the operators that it adds."""

    def clear(tree):
        for code in tree.operatorCodes:
            code.deprecatedBuiltinCode = 0

    return edited(model, clear)


def package(folder, *files, config=None, **manifest):
    (folder / "metadata").mkdir(parents=True)
    manifest = {key.replace("_", "-"): value for key, value in manifest.items()}
    manifest["models"] = [f"{index}.tflite" for index in range(len(files))]
    for name, data in zip(manifest["models"], files, strict=True):
        (folder / name).write_bytes(data)
    if config:
        (folder / "metadata" / "config.cfg").write_text(config)
        manifest["configs"] = ["config.cfg"]
    (folder / "metadata" / "MANIFEST").write_text(json.dumps(manifest))
    return folder


def chained(folder, **changes):
    """ids to y = -TABLE[ids], through two models."""
    manifest = {
        "pkg_inputs": ["0:0:0"],
        "pkg_outputs": ["1:0:0"],
        "model_connect": [{"from": "0:0:0", "to": ["1:0:0"]}],
    }
    return package(folder, models.gather(), models.elementwise("NEG"), **manifest | changes)
