"""What some tests need and a fresh clone may lack. They skip without it, except in CI."""

import os
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
CORPUS = Path(os.environ.get("ASYNCNNFW_CORPUS", ROOT.parent / "shared" / "corpus"))


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def corpus(*parts):
    """A file of the corpus, such as corpus("models", "mnist.onnx")."""
    if not CORPUS.is_dir():
        missing("the model corpus is absent; set ASYNCNNFW_CORPUS")
    return CORPUS.joinpath(*parts)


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


def minilm(file="onnx/model.onnx"):
    """A file of Xenova/all-MiniLM-L6-v2. Only CI downloads it; elsewhere it must be cached."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache("Xenova/all-MiniLM-L6-v2", file)
    if not isinstance(path, str):
        missing(f"not cached: run `hf download Xenova/all-MiniLM-L6-v2 {file}`")
    return Path(path)
