"""`help()` explains every public parameter, and a type checker can check a user's script."""

import enum
import inspect
import re
import subprocess
import sys
from collections.abc import Coroutine

import pytest
from support.needs import ROOT, installed

import asyncnnfw
from asyncnnfw import nnfw, sync

# Users get these from a function or a method, and never call the class.
NOT_CONSTRUCTED = (
    asyncnnfw.Embedder,
    asyncnnfw.Generator,
    asyncnnfw.Reranker,
    asyncnnfw.Sequence,
    asyncnnfw.Session,
    asyncnnfw.TokenStream,
    sync.Session,
)
# Python calls their methods, or a base class explains them.
PROTOCOLS = (Exception, enum.Enum, Coroutine)
# A compiled class has no signature to inspect.
COMPILED = {
    asyncnnfw.Outputs: {"arrays"},
    asyncnnfw.Tensor: {"name", "buffer", "shape", "datatype", "copy"},
}


def public_callables():
    for module in (asyncnnfw, sync, nnfw):
        for name in module.__all__:
            value, label = getattr(module, name), f"{module.__name__}.{name}"
            if not callable(value):
                continue
            if not inspect.isclass(value):
                yield label, value
            elif not issubclass(value, PROTOCOLS):
                if value not in NOT_CONSTRUCTED:
                    yield label, value
                for method, function in inspect.getmembers(value, inspect.isfunction):
                    if not method.startswith("_") and function.__module__.startswith("asyncnnfw"):
                        yield f"{label}.{method}", function


CALLABLES = dict(public_callables())


@pytest.mark.parametrize("label", sorted(CALLABLES))
def test_help_names_every_parameter(label):
    value = CALLABLES[label]
    text = inspect.getdoc(value) or ""
    # A dataclass that has no docstring gets its signature as one.
    assert not text.startswith(f"{value.__name__}(")
    names = COMPILED.get(value) or set(inspect.signature(value).parameters) - {"self"}
    if label.startswith("asyncnnfw.nnfw.Session.") and "`index`" in nnfw.Session.__doc__:
        names.discard("index")  # It means the same in all of these methods.
    assert names - set(re.findall(r"\w+", text)) == set()


SCRIPT = """
from typing import assert_type

import numpy as np

import asyncnnfw
import asyncnnfw.sync


def classify(x: np.typing.NDArray[np.float32]) -> int:
    with asyncnnfw.sync.open_session("model.onnx", isolation="thread") as session:
        assert_type(session.run(x), asyncnnfw.Outputs)
        return int(session.run(x, timeout=1)[0].argmax())


async def chat() -> str:
    async with asyncnnfw.open_generator("folder", overflow="reject") as generator:
        async with generator.stream("Hello", max_tokens=8) as tokens:
            async for token in tokens:
                assert_type(token.text, str)
        return (await generator.run("Hello")).text


async def watch(frames: list[bytes]) -> None:
    async with asyncnnfw.open_session("model.onnx") as session:
        stages = asyncnnfw.Stage(len, concurrency=2), session
        async with asyncnnfw.pipeline(frames, *stages, overflow="drop_oldest") as results:
            async for result in results:
                print(result, results.dropped)
"""
LITERALS = ['"thread"', '"reject"', '"drop_oldest"']


def test_mypy_accepts_a_script_and_refuses_each_misspelt_literal(tmp_path):
    installed("mypy")
    misspelt = SCRIPT
    for literal in LITERALS:
        misspelt = misspelt.replace(literal, literal.upper())
    (tmp_path / "right.py").write_text(SCRIPT)
    (tmp_path / "wrong.py").write_text(misspelt)
    # It reports nothing inside the package, as it would not for an installed one.
    options = ["--strict", "--follow-imports=silent", f"--cache-dir={tmp_path / 'cache'}"]
    command = [sys.executable, "-m", "mypy", *options, *tmp_path.glob("*.py")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    errors = [line for line in result.stdout.splitlines() if ": error: " in line]
    assert len(errors) == len(LITERALS), result.stdout + result.stderr
    for error, literal in zip(errors, LITERALS, strict=True):
        line = SCRIPT[: SCRIPT.index(literal)].count("\n") + 1
        assert f"wrong.py:{line}:" in error
