"""Tells Python code from a model file, and picks the class that runs it."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from asyncnnfw._errors import InputError, ModelError, UnsupportedError
from asyncnnfw._models.foreign import file_advice, is_exported_program
from asyncnnfw._models.hub import Repository
from asyncnnfw._models.source import MODEL_FILE, read_file
from asyncnnfw._python.code import Code
from asyncnnfw._python.examples import Declarations

EXPORT_ENGINES = ("onnxruntime", "openvino")


def is_torch(model: object) -> bool:
    """PyTorch is not imported for this: whoever has such an object has imported it."""
    classes = (("torch.nn", "Module"), ("torch.export", "ExportedProgram"))
    return any(isinstance(model, getattr(sys.modules.get(m), name, ())) for m, name in classes)


def is_code(model: object, engine: object) -> bool:
    return engine in ("python", "torch") or callable(model) or is_torch(model)


def code_from(model: Any, engine: str, examples: Sequence[object], given: Declarations) -> Code:
    if engine == "python" or (engine == "auto" and not is_torch(model)):
        if not callable(model):
            raise InputError(f"engine='python' needs a function, got {type(model).__name__}")
        return Code(model, examples, given)
    if engine == "torch" and isinstance(model, MODEL_FILE):
        data, label = _read_program(model)
    elif not is_torch(model):
        raise InputError(
            f"engine={engine!r} cannot run a {type(model).__name__}; leave engine= out for a "
            "function, and give PyTorch's torch.nn.Module or ExportedProgram as it is"
        )
    elif engine not in ("auto", "torch", *EXPORT_ENGINES):
        raise InputError(
            f"a PyTorch model needs engine 'torch', 'onnxruntime' or 'openvino', got {engine!r}"
        )
    if not importlib.util.find_spec("torch"):
        raise UnsupportedError("PyTorch is not installed; install asyncnnfw's 'torch' extra")
    from asyncnnfw._python import modules, programs

    if isinstance(model, MODEL_FILE):
        model = programs.load(data, label)
    kind = modules.Module if callable(getattr(model, "forward", None)) else programs.Program
    return kind(model, examples, given)


def _read_program(model: Any) -> tuple[bytes, str]:
    path = os.fsdecode(model) if isinstance(model, str | os.PathLike) else None
    label = "the model given as bytes" if path is None else repr(path)
    if Repository.of(path):
        raise InputError(f"{label} is a Hugging Face model, which is exported; leave engine= out")
    data = bytes(model) if path is None else read_file(Path(path), label)
    if not is_exported_program(data):
        usual = "is not a .pt2 file, as torch.export.save writes; leave engine= out for others"
        raise ModelError(f"{label} {file_advice(data, path) or usual}")
    return data, label
