"""The engines under test, each with the formats that it reads."""

import sys
from typing import NamedTuple

import pytest

import asyncnnfw
from asyncnnfw._engines.registry import engine_named
from support import onnx_models, tflite_models
from support.needs import missing


def require(engine):
    if engine == "onert" and sys.version_info >= (3, 13):
        pytest.skip("onert has no wheel for this Python")
    try:
        engine_named(engine).locate()
    except asyncnnfw.UnsupportedError as error:
        missing(str(error))


class EngineAndFormat(NamedTuple):
    engine: str
    format: str

    def __str__(self):
        return f"{self.engine}-{self.format}"

    @property
    def models(self):
        return onnx_models if self.format == "onnx" else tflite_models

    def open(self, model, **options):
        require(self.engine)
        return asyncnnfw.open_session(model, engine=self.engine, **options)


TFLITE = [EngineAndFormat(engine, "tflite") for engine in ("litert", "onert", "openvino", "armnn")]
ONNX = [EngineAndFormat(engine, "onnx") for engine in ("onnxruntime", "openvino")]


def each(targets=(*TFLITE, *ONNX), *, but=()):
    """Runs a test for each `target`, other than those of the engines named in `but`."""
    return pytest.mark.parametrize("target", [t for t in targets if t.engine not in but], ids=str)
