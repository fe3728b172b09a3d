"""The engines, and the order in which ``engine="auto"`` tries them."""

import importlib

from asyncnnfw._engines.base import Engine

NAMES = ("litert", "onert", "onnxruntime", "openvino", "armnn")

AUTO = {
    "tflite": ("litert", "onert", "openvino"),
    "circle": ("onert",),
    "nnpackage": ("onert",),
    "onnx": ("onnxruntime", "openvino"),
    "ir": ("openvino",),
}


def engine_named(name: str) -> Engine:
    engine: Engine = importlib.import_module(f"{__package__}.{name}").ENGINE
    return engine
