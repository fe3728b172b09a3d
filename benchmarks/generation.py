"""Tokens from SmolLM2-135M, greedy, beside other generation libraries.

    make bench-generation ARGS="int8 perplexity crowd optimum single turn memory"

Each contender stays loaded in a process of its own, and they take turns. Every round has new
prompts, so that no cache is reused unless that is what is measured.
"""

import argparse
import asyncio
import functools
import inspect
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import tokenizers
from support.language_models import FOLDER, ROOT

import asyncnnfw
from asyncnnfw._generation.exporting import in_int8
from asyncnnfw._generation.folder import ModelFolder
from asyncnnfw._generation.rewrite import Rewrite
from asyncnnfw._options import CPU
from asyncnnfw._runtime.jobs import Job as Making
from benchmarks import generators
from benchmarks.generators import Job, Serve
from benchmarks.harness import Row, WrongResultError, in_child, interleave, print_table
from benchmarks.memory import megabytes

BUILDER, OPTIMUM, IR = (FOLDER / name for name in ("smollm2", "smollm2-optimum", "smollm2-ir"))
BUILDER_INT8, IR_INT8 = FOLDER / "smollm2-int8", FOLDER / "smollm2-ir-int8"
CONTENDERS: dict[str, Callable[[], Serve]] = {
    "asyncnnfw": lambda: generators.ours(BUILDER),
    "asyncnnfw, in a thread": lambda: generators.ours(BUILDER, isolation="thread"),
    "asyncnnfw, no reuse": lambda: generators.ours(BUILDER, max_reuse_bytes=0),
    "asyncnnfw, optimum's export": lambda: generators.ours(OPTIMUM),
    "onnxruntime-genai Generator": lambda: generators.genai_generator(BUILDER),
    "onnxruntime-genai Engine": lambda: generators.genai_engine(BUILDER),
    "OpenVINO GenAI": lambda: generators.openvino_genai(IR, KV_CACHE_PRECISION="f32"),
    "OpenVINO GenAI, 8-bit cache": lambda: generators.openvino_genai(IR, KV_CACHE_PRECISION="u8"),
    "ONNX Runtime loop": lambda: generators.onnxruntime_loop(OPTIMUM),
}
_BY_ROW = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": str(2**64 - 1)}
IN_INT8: dict[str, Callable[[], Serve]] = {
    "asyncnnfw, int8": lambda: generators.ours(BUILDER, precision="int8"),
    "asyncnnfw, float32": CONTENDERS["asyncnnfw"],
    "asyncnnfw, the builder's int8": lambda: generators.ours(BUILDER_INT8),
    "OpenVINO GenAI, int8 weights": lambda: generators.openvino_genai(IR_INT8),
    "The same, float32 cache": lambda: generators.openvino_genai(IR_INT8, KV_CACHE_PRECISION="f32"),
    "The same, a scale for each row": lambda: generators.openvino_genai(
        IR_INT8, KV_CACHE_PRECISION="f32", **_BY_ROW
    ),
}


class Round(NamedTuple):
    jobs: Sequence[Job]
    seconds: float

    @property
    def rate(self) -> float:
        return sum(job.count for job in self.jobs) / self.seconds


@functools.cache
def _text() -> list[int]:
    tokenizer = tokenizers.Tokenizer.from_file(str(BUILDER / "tokenizer.json"))
    return list(tokenizer.encode(" ".join((ROOT / "LICENSE").read_text().split())).ids)


def prompt(length: int, random: np.random.Generator) -> list[int]:
    """A passage of English, after one random token."""
    start = random.integers(len(_text()) - length)
    return [int(random.integers(300, 40_000)), *_text()[start : start + length - 1]]


def crowd(seed: int) -> list[Job]:
    """16 streams, 100 ms apart, with prompts of 8 to 96 tokens and 32 to 64 new ones."""
    random = np.random.default_rng(seed)
    lengths, counts = (random.permutation(np.linspace(*r, 16).round()) for r in ((8, 96), (32, 64)))
    return [Job(i / 10, prompt(int(lengths[i]), random), int(counts[i])) for i in range(16)]


def single(seed: int) -> list[Job]:
    return [Job(0, prompt(52, np.random.default_rng(seed)), 48)]


@functools.cache
def _loaded(name: str) -> Serve:
    return (CONTENDERS | IN_INT8)[name]()


def _serve(name: str, jobs: Sequence[Job]) -> Round:
    serve, start = _loaded(name), time.perf_counter()
    serve(jobs, start)
    seconds = time.perf_counter() - start
    if any(len(job.ids) != job.count for job in jobs):
        raise WrongResultError(f"{name} gave too few tokens, or too many")
    return Round(jobs, seconds)


def _second_turn(name: str, jobs: Sequence[Job]) -> Round:
    """The first turn leaves 500 tokens, and the second adds 20."""
    (first,) = _serve(name, jobs).jobs
    return _serve(name, [Job(0, first.prompt + first.ids + _text()[:20], 1)])


def race(
    names: Sequence[str],
    work: Callable[[int], list[Job]],
    rounds: int,
    serve: Callable[[str, Sequence[Job]], Round] = _serve,
) -> Mapping[str, list[Round]]:
    def trial(child: ProcessPoolExecutor, name: str, seeds: Iterator[int]) -> Round:
        time.sleep(0.3)  # The last contender's threads may still be spinning.
        return child.submit(serve, name, work(next(seeds))).result()

    with ExitStack() as children:
        trials = {}
        for name in names:
            child = children.enter_context(
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            )
            child.submit(_serve, name, [Job(0, _text()[i : i + 60], 4) for i in range(2)]).result()
            trials[name] = functools.partial(trial, child, name, itertools.count())
        return interleave(trials, rounds)


def rates(names: Sequence[str], work: Callable[[int], list[Job]], rounds: int) -> Iterator[Row]:
    results = race(names, work, rounds)
    jobs = {name: [job for each in results[name] for job in each.jobs] for name in names}
    rate = {name: statistics.median(each.rate for each in results[name]) for name in names}
    for name in names:
        same = sum(a.ids == b.ids for a, b in zip(jobs[name], jobs[names[0]], strict=True))
        yield {
            "Contender": name,
            "Tokens/s": f"{rate[name]:.0f}",
            "asyncnnfw is": f"{rate[names[0]] / rate[name]:.2f}x",
            "First token, s": f"{statistics.median(job.first for job in jobs[name]):.2f}",
            "Streams with the same tokens": f"{same} of {len(jobs[name])}",
        }


def int8(rounds: int) -> Iterator[Row]:
    """Each contender is loaded once, for both kinds of work."""

    def work(seed: int) -> list[Job]:
        return single(seed) if seed % 3 else crowd(seed)

    results = race(list(IN_INT8), work, 3 * rounds)
    rate = {
        (name, streams): statistics.median(r.rate for r in each if len(r.jobs) == streams)
        for name, each in results.items()
        for streams in (1, 16)
    }
    for name in IN_INT8:
        row = {"Contender": name}
        for streams in 1, 16:
            row[f"{streams} at once"] = f"{rate[name, streams]:.0f}"
            ratio = rate["asyncnnfw, int8", streams] / rate[name, streams]
            row[f"Our int8, {streams} at once"] = f"{ratio:.2f}x"
        yield row


def perplexities() -> Iterator[Row]:
    """Measures the very file that a generator runs, a token at a time, as it runs it."""
    tokenizer = tokenizers.Tokenizer.from_file(str(BUILDER / "tokenizer.json"))
    manual, code = topics["exceptions"], inspect.getsource(statistics.median)
    texts = [_text()[400:], *(tokenizer.encode(text).ids for text in (manual, code))]
    model, job = BUILDER / "model.onnx", Making()
    ours = in_int8(model, Rewrite.of(ModelFolder.read(BUILDER, job)), CPU, "SmolLM2", job)
    files = {"float32": model, "int8": ours, "the builder's int8": BUILDER_INT8 / "model.onnx"}
    found = {
        name: generators.perplexity(file, [text[:170] for text in texts])
        for name, file in files.items()
    }
    for name, value in found.items():
        change = f"{value / found['float32'] - 1:+.1%}"
        yield {"Precision": name, "Perplexity": f"{value:.2f}", "Change": change}


def turn(rounds: int) -> Iterator[Row]:
    def chat(seed: int) -> list[Job]:
        return [Job(0, prompt(480, np.random.default_rng(seed)), 20)]

    results = race(["asyncnnfw", "asyncnnfw, no reuse"], chat, rounds, _second_turn)
    ids, times = (
        [[getattr(each.jobs[0], field) for each in rounds] for rounds in results.values()]
        for field in ("ids", "first")
    )
    if ids[0] != ids[1]:
        raise WrongResultError("reuse changed a token")
    reused, fresh = map(statistics.median, times)
    yield {
        "With reuse, s": f"{reused:.3f}",
        "Without, s": f"{fresh:.3f}",
        "Share": f"{reused / fresh:.2f}",
    }


def _memory(max_streams: int, streams: int, length: int) -> tuple[float, int, float]:
    """Megabytes once open, the tokens then held, and the megabytes that they added."""

    async def hold(generator: asyncnnfw.Generator, ids: list[int]) -> None:
        async with generator.stream(ids, max_tokens=None, ignore_eos=True):
            await asyncio.Future()  # Unread, it pauses with its cache in place.

    async def measure() -> tuple[float, int, float]:
        random, before = np.random.default_rng(0), megabytes()
        opening = asyncnnfw.open_generator(BUILDER, max_streams=max_streams, max_reuse_bytes=0)
        async with opening as generator, asyncio.TaskGroup() as group:
            idle = megabytes()
            tasks = [
                group.create_task(hold(generator, prompt(length, random))) for _ in range(streams)
            ]
            while generator.stats().generated_tokens < 64 * streams:
                await asyncio.sleep(0.1)
            result = idle - before, generator.stats().held_tokens, megabytes() - idle
            for task in tasks:
                task.cancel()
        return result

    return asyncio.run(measure())


def memory() -> Iterator[Row]:
    for shape in (1, 1, 193), (256, 1, 193), (256, 4, 193), (256, 4, 449):
        idle, tokens, added = in_child(_memory, *shape)
        yield {
            "max_streams": str(shape[0]),
            "Open, MB": f"{idle:.0f}",
            "Tokens held": str(tokens),
            "More, MB": f"{added:.0f}",
        }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.generation", description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help="the default is all of them")
    parser.add_argument("--rounds", type=int, default=5, help="for each contender (%(default)s)")
    args = parser.parse_args()
    peers = [name for name in CONTENDERS if "genai" in name.lower()]
    on_optimum = ["asyncnnfw, optimum's export", "ONNX Runtime loop"]
    hosts = ["asyncnnfw", "asyncnnfw, in a thread"]
    tables = {
        "int8": ("Tokens a second in int8", int8(args.rounds)),
        "perplexity": ("Perplexity on a licence, a manual and code", perplexities()),
        "isolation1": ("1 stream, by isolation", rates(hosts, single, args.rounds)),
        "isolation16": ("16 streams, by isolation", rates(hosts, crowd, args.rounds)),
        "crowd": ("16 streams", rates(["asyncnnfw", *peers], crowd, args.rounds)),
        "optimum": ("16 streams, on optimum's export", rates(on_optimum, crowd, args.rounds)),
        "single": ("1 stream", rates(["asyncnnfw", *peers], single, args.rounds)),
        "turn": ("The first token of a second turn, after 500 tokens", turn(args.rounds)),
        "memory": ("Memory, with a context of 8,192 tokens", memory()),
    }
    if unknown := set(args.tables) - tables.keys():
        parser.error(f"there is no table {unknown.pop()!r}, only {', '.join(tables)}")
    for name in args.tables or tables:
        print_table(*tables[name])


if __name__ == "__main__":
    main()
