"""What some tests need and a fresh clone may lack. They skip without it, except in CI."""

import importlib.util
import os
from pathlib import Path

import numpy as np
import pytest

from support.corpus import BESIDE, CORPUS
from support.corpus import ROOT as ROOT


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def installed(name):
    """The name, if that package is there. At the top of a file, its absence skips the file."""
    if not importlib.util.find_spec(top := name.partition(".")[0]):
        missing(f"{top} is not installed; `make test TORCH=1` runs this")
    return name


def package(name):
    return importlib.import_module(installed(name))


def corpus(*parts):
    """A file of the corpus, such as corpus("models", "mnist.onnx").

    CI insists on it only beside the maintainers' corpus, since a contributor cannot get all of it.
    """
    path = CORPUS.joinpath(*parts)
    if not path.exists():
        if parts[:1] == ("cases",):
            reason = "the corpus has no recorded case for this; `make corpus` does not bring them"
        else:
            reason = "the corpus lacks a file; run `make corpus`"
        if BESIDE.is_dir():
            missing(f"{reason}: {path}")
        pytest.skip(reason)
    return path


def corpus_cases(model):
    """The (inputs, outputs, label) of each recorded case. The label may be None."""
    with np.load(corpus("cases", f"{model}.npz")) as file:
        data = dict(file)

    def column(prefix):
        return [data[f"{prefix}{i}"] for i in range(len(data)) if f"{prefix}{i}" in data]

    inputs, outputs = column("input"), column("output")
    labels = data.get("labels", [None] * len(inputs[0]))
    return [
        ([x[i, ...] for x in inputs], [y[i, ...] for y in outputs], label)
        for i, label in enumerate(labels)
    ]


def minilm(file="onnx/model.onnx", owner="Xenova"):
    """A file of all-MiniLM-L6-v2. Only CI downloads it; elsewhere it must be cached."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(f"{owner}/all-MiniLM-L6-v2", file)
    if not isinstance(path, str):
        missing(f"not cached: run `hf download {owner}/all-MiniLM-L6-v2 {file}`")
    return Path(path)
