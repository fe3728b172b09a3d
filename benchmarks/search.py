"""Embedding real sentences, beside fastembed, sentence-transformers and infinity, and in int8.

A peer that is not installed is left out. infinity is looked for beside the `--peers` interpreter.
"""

import asyncio
import functools
import json
import random
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import asyncnnfw
from asyncnnfw._tuning.measuring import measure
from benchmarks import serving
from benchmarks.field import Settings, finalists
from benchmarks.harness import Row, check, medians

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
Rate = Callable[[float], float]
"""Takes the seconds of a round, and gives texts a second."""


@functools.cache
def sentences() -> list[str]:
    """Sentences from Python's own manual, which every installation has."""
    text = " ".join(" ".join(topics.values()).split())
    found = set(re.findall(r"(?<=\. )[A-Z][a-zA-Z0-9 ,;()'-]{20,400}\.(?= )", text))
    return random.Random(0).sample(sorted(found), 384)


def rate_of(
    call: Callable[[Any], Awaitable[object]], requests: Sequence[Any], callers: int
) -> Rate:
    return lambda seconds: (
        asyncio.run(measure(call, requests, callers, seconds)).requests_per_second
    )


def race(groups: dict[str, dict[str, Rate]], settings: Settings) -> dict[str, tuple[str, float]]:
    """The best set-up of each contender, with its median rate."""
    seconds = 8 * settings.seconds
    trials = {
        (group, name): functools.partial(variants[name], seconds)
        for group, variants in groups.items()
        for name in finalists(variants, seconds / 2)
    }
    rates = medians(trials, settings.rounds)
    return {
        group: (name, rates[group, name]) for group, name in sorted(rates, key=rates.__getitem__)
    }


def rows_of(measured: str, best: dict[str, tuple[str, float]]) -> Iterator[Row]:
    _, own = best.pop("")
    for peer, (name, rate) in best.items():
        against = f"{peer}{name and f' ({name})'}, {rate:,.0f}: {own / rate:.2f}x"
        yield {"Measure": measured, "asyncnnfw": f"{own:,.0f}", "Against": against}


def opened(stack: ExitStack, opener: Any) -> Any:
    model = asyncio.run(opener)
    stack.callback(lambda: asyncio.run(model.aclose()))
    return model


@contextmanager
def onnx_folder() -> Iterator[str]:
    """The same weights as the hub has them in ONNX, for the peers that run ONNX Runtime."""
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*/model.onnx"]
    folder = Path(snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=wanted))
    with tempfile.TemporaryDirectory() as flat:
        for file in (*folder.glob("*.json"), folder / "onnx" / "model.onnx"):
            shutil.copyfile(file, Path(flat, file.name))
        yield flat


def fastembed(expected: np.ndarray, callers: int) -> dict[str, Rate]:
    from fastembed import TextEmbedding

    variants = {}
    with onnx_folder() as flat:
        for workers, threads in (2, 1), (1, 2):
            model = TextEmbedding(MINILM, threads=threads, specific_model_path=flat)
            model.model.tokenizer.no_padding()  # A lone text needs none.
            executor = ThreadPoolExecutor(workers)

            def call(text: str, model: Any = model, executor: Any = executor) -> Awaitable[object]:
                return asyncio.get_running_loop().run_in_executor(
                    executor, lambda: [*model.embed(text)]
                )

            check(model.embed(sentences()[0]), expected[:1])
            variants[f"{workers} x {threads} threads"] = rate_of(call, sentences(), callers)
    return variants


def sentence_transformers(expected: np.ndarray) -> dict[str, Rate]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MINILM, device="cpu")
    check(model.encode(sentences()[:8]), expected[:8])

    def rate(size: int, _: float) -> float:
        start = time.perf_counter()
        model.encode(sentences(), batch_size=size)
        return len(sentences()) / (time.perf_counter() - start)

    return {f"batches of {size}": functools.partial(rate, size) for size in (16, 32)}


def over_http(stack: ExitStack, command: list[object], path: str, expected: np.ndarray) -> Rate:
    """Each of 64 connections sends one sentence after another."""

    def body(text: str) -> bytes:
        return json.dumps({"model": "minilm", "input": text}).encode()

    request = serving.Request(path, {"Content-Type": "application/json"}, body(sentences()[0]))
    quiet = {"DO_NOT_TRACK": 1, "INFINITY_ANONYMOUS_USAGE_STATS": 0, "HF_HUB_OFFLINE": 1}
    server = stack.enter_context(serving.started(command, quiet, request))
    check([server.answer()], expected[:1])
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n".encode()

    async def load(seconds: float) -> float:
        idle = [await asyncio.open_connection("127.0.0.1", server.port) for _ in range(64)]

        async def call(data: bytes) -> None:
            reader, writer = idle.pop()
            writer.write(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(data), data))
            reply = await reader.readuntil(b"\r\n\r\n")
            size = re.match(rb"(?is)HTTP/1.1 200.*content-length: (\d+)", reply)
            assert size, reply
            await reader.readexactly(int(size[1]))
            idle.append((reader, writer))

        result = await measure(call, list(map(body, sentences())), 64, seconds)
        for _, writer in idle:
            writer.close()
        return result.requests_per_second

    return lambda seconds: asyncio.run(load(seconds))


def servers(stack: ExitStack, infinity: Path, expected: np.ndarray) -> dict[str, dict[str, Rate]]:
    config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "server.toml")
    config.write_text(f'[embedders.minilm]\npath = "hf://{MINILM}"\n')
    ours: list[object] = [
        sys.executable,
        "-m",
        "asyncnnfw",
        "serve",
        "--config",
        config,
        "--port={port}",
    ]
    theirs: list[object] = [
        infinity,
        "v2",
        "--host=127.0.0.1",
        "--port={port}",
        "--log-level=error",
    ]
    theirs += [
        "--served-model-name=minilm",
        "--device=cpu",
        "--no-bettertransformer",
        "--no-model-warmup",
    ]

    def peer(engine: str, size: int) -> Rate:
        command = [*theirs, f"--engine={engine}", f"--batch-size={size}"]
        if engine == "torch":
            return over_http(stack, [*command, f"--model-id={MINILM}"], "/embeddings", expected)
        # With optimum 2.1, it finds an ONNX file only by a relative path.
        inside = ["env", "-C", stack.enter_context(onnx_folder())]
        return over_http(
            stack,
            [*inside, *command, "--model-id=.", "--pooling-method=mean"],
            "/embeddings",
            expected,
        )

    return {
        "": {"": over_http(stack, ours, "/v1/embeddings", expected)},
        "infinity": {
            f"{e}, batches of {n}": peer(e, n) for e in ("torch", "optimum") for n in (4, 8, 16)
        },
    }


def search(settings: Settings) -> Iterator[Row]:
    """Embedding with MiniLM: sentences a second"""
    wanted = [n for n in (64, 1) if settings.wants("search", "float32", n)]
    infinity = settings.peers and settings.peers.with_name("infinity_emb")
    http = settings.wants("search", "http") and infinity and infinity.exists()
    if not (wanted or http) or not find_spec("transformers"):
        return
    with ExitStack() as stack:
        embedder = opened(stack, asyncnnfw.open_embedder(f"hf://{MINILM}"))
        expected = asyncio.run(embedder.embed(sentences()))
        for callers in wanted:
            groups = {"": {"": rate_of(embedder.embed, [[each] for each in sentences()], callers)}}
            if find_spec("fastembed"):
                groups["fastembed"] = fastembed(expected, callers)
            if callers > 1 and find_spec("sentence_transformers"):
                groups["sentence-transformers"] = sentence_transformers(expected)
            yield from rows_of(
                f"float32, {callers} caller{'s' * (callers > 1)}", race(groups, settings)
            )
        if http and infinity:
            yield from rows_of(
                "HTTP, 64 connections", race(servers(stack, infinity, expected), settings)
            )


def int8(settings: Settings) -> Iterator[Row]:
    """Int8 against our float32: sentences a second, and how near the answers are"""
    for name in "minilm", "distilbert":
        if not (settings.wants("int8", name) and find_spec("transformers")):
            continue
        with ExitStack() as stack:
            calls, requests, quality = (_minilm if name == "minilm" else _distilbert)(stack)
            row = {"Model": f"`{name}`"}
            for callers in 64, 1:
                rates = {p: {"": rate_of(call, requests, callers)} for p, call in calls.items()}
                best = race(rates, settings)
                (_, small), (_, full) = best["int8"], best["float32"]
                row[f"{callers} at once"] = f"{small:,.0f} against {full:,.0f}: {small / full:.2f}x"
            yield row | {"Quality": quality}


def _minilm(stack: ExitStack) -> tuple[dict[str, Any], list[Any], str]:
    calls = {
        precision: opened(
            stack, asyncnnfw.open_embedder(f"hf://{MINILM}", precision=precision)
        ).embed
        for precision in ("float32", "int8")
    }
    full, small = (asyncio.run(embed(sentences())) for embed in calls.values())
    cosines = (full * small).sum(1)
    quality = f"Cosine {cosines.mean():.4f}, and at least {cosines.min():.3f}"
    return calls, [[each] for each in sentences()], quality


def _distilbert(stack: ExitStack) -> tuple[dict[str, Any], list[Any], str]:
    from transformers import AutoTokenizer

    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "int8.onnx")
    asyncio.run(asyncnnfw.quantize(f"hf://{DISTILBERT}", path))
    models = {"float32": f"hf://{DISTILBERT}", "int8": path}
    calls = {key: opened(stack, asyncnnfw.open_session(model)).run for key, model in models.items()}
    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)
    requests = [
        [ids := np.array([row]), np.ones_like(ids)] for row in tokenizer(sentences())["input_ids"]
    ]

    async def labels(run: Any) -> np.ndarray:
        return np.array(
            [outputs[0].argmax() for outputs in await asyncio.gather(*map(run, requests))]
        )

    full, small = (asyncio.run(labels(run)) for run in calls.values())
    return calls, requests, f"{(full == small).mean():.1%} of labels unchanged"
