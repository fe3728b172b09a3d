"""Models, with the requests that callers send and the results they must get."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
from support import onnx_models

import asyncnnfw
from asyncnnfw._tensors.made_up import made_up_requests
from benchmarks import exports
from benchmarks.runners import Arrays, onnxruntime_runner

MINILM, RESNET, RERANKER, BULK = "minilm", "resnet50", "reranker", "ten_megabytes"
RATE = np.array(16000)  # Silero's samples a second.


@dataclass
class Workload:
    name: str
    path: Any  # Or the model's bytes, or a PyTorch module.
    requests: list[Arrays]
    expected: list[Arrays]  # for the first requests
    slowness: int = 1  # Rounds last this many times longer, to hold enough requests.


@contextmanager
def opened(path: Path, **options: Any) -> Iterator[asyncnnfw.Session]:
    """A session that outlives the event loops of the rounds."""

    async def start() -> asyncnnfw.Session:
        return await asyncnnfw.open_session(path, **options)

    session = asyncio.run(start())
    try:
        yield session
    finally:
        asyncio.run(session.aclose())


def from_corpus(path: Path) -> Workload:
    """The model's recorded cases. What was not recorded is made up, or taken from lone runs."""
    cases = path.parent.parent / "cases" / f"{path.name}.npz"
    recorded = dict(np.load(cases)) if cases.exists() else {}

    def column(prefix: str) -> list[Arrays]:
        stacks = [
            recorded[key] for i in range(len(recorded)) if (key := f"{prefix}{i}") in recorded
        ]
        return [[np.array(value) for value in case] for case in zip(*stacks, strict=True)]

    requests, expected = column("input"), column("output")
    if not requests and path.stem == "silero_vad":  # Its file states no sizes, nor the rate.
        frames = np.random.default_rng(0).normal(0, 0.2, (4, 1, 576)).astype(np.float32)
        requests = [[frame, np.zeros((2, 1, 128), np.float32), RATE] for frame in frames]
    if not expected:
        with opened(path, batching=False) as session:
            requests = requests or made_up_requests(session.inputs, 4)
            expected = [list(asyncio.run(session.run(request))) for request in requests]
    return Workload(path.stem, path, requests, expected)


def minilm() -> Workload:
    from huggingface_hub import try_to_load_from_cache

    repository, file = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
    path = Path(str(try_to_load_from_cache(repository, file)))
    if not path.is_file():
        raise SystemExit(f"MiniLM is not cached: run `hf download {repository} {file}`")
    return _texts(MINILM, path)


def reranker() -> Workload:
    return _texts(RERANKER, exports.exported(exports.RERANKER))


def resnet() -> Workload:
    path = exports.exported(exports.RESNET)
    images = np.random.default_rng(0).standard_normal((4, 1, 3, 224, 224), np.float32)
    requests = [[image] for image in images]
    expected = list(map(onnxruntime_runner(path), requests))
    return Workload(RESNET, path, requests, expected, slowness=4)


def bulk() -> Workload:
    """10 MB in and 10 MB out, through a model that does next to nothing."""
    shape = ["n", size := 2_500_000]
    model = onnx_models.build([onnx_models.node("Neg", "x", "y")], {"x": shape}, {"y": shape})
    x = np.random.default_rng(0).random((1, size), np.float32)
    return Workload(BULK, model, [[x]], [[-x]], slowness=2)


def texts() -> list[Arrays]:
    """Of log-normal length: median 20 tokens, sigma 0.7, from 4 to 256."""
    random = np.random.default_rng(0)
    # Each run of 64 draws once from each 64th of the distribution. Contenders get through
    # different numbers of requests in a round, and must still see the same mix.
    strata = np.concatenate([random.permutation(64) for _ in range(16)])
    requests = []
    for share in (strata + random.random(len(strata))) / 64:
        length = np.clip(round(20 * np.exp(0.7 * NormalDist().inv_cdf(share))), 4, 256)
        ids = random.integers(1000, 30000, (1, length))
        requests.append([ids, np.ones_like(ids), np.zeros_like(ids)])
    return requests


def _texts(name: str, path: Path) -> Workload:
    requests = texts()
    expected = list(map(onnxruntime_runner(path), requests[:32]))
    return Workload(name, path, requests, expected, slowness=4)


LARGE = {MINILM: minilm, RESNET: resnet, RERANKER: reranker, BULK: bulk}
EXPORTED = {RESNET: exports.RESNET, RERANKER: exports.RERANKER}
