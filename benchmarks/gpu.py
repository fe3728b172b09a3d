"""Runs the GPU tests and benchmarks on whatever GPU is there, and prints tables to send us.

    make gpu-check

It needs no network, because the models are built from their configurations with random weights.
A software Vulkan driver gets small models. It ends within ten minutes, and fails if a test does,
or if a model is refused or wrong. Running out of time fails it only on a real GPU, since software
is as slow as the machine is busy.
"""

import argparse
import asyncio
import importlib.metadata
import logging
import platform
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from support import onnx_models, tflite_models
from support.corpus import CORPUS, ROOT
from support.dense_reference import dense_reference

import asyncnnfw
from asyncnnfw._engines.registry import engine_named
from asyncnnfw._options import Device
from asyncnnfw._runtime.cpus import usable_cpus
from asyncnnfw._tuning.measuring import measure
from benchmarks.harness import Row, WrongResultError, check, medians, print_table
from benchmarks.runners import onnxruntime_runner
from benchmarks.workloads import Workload, from_corpus

Result = TypeVar("Result")

SECONDS, SECONDS_FOR_TESTS = 560, 200
TESTS = [f"tests/engines/test_{name}.py" for name in ("gpu", "guard", "leaks", "placement")]
PACKAGES = "asyncnnfw", "ai-edge-litert", "onnxruntime", "onnxruntime-gpu", "onnxruntime-ep-webgpu"
SETUPS: dict[str, dict[str, Any]] = {
    "cpu": {},
    "gpu": {"device": "gpu"},
    "gpu, unchecked": {"device": "gpu", "engine_options": {"accept_mismatch": True}},
    "gpu, no batching": {"device": "gpu", "batching": False},
    "gpu and cpu": {"device": ["gpu", "cpu"]},
}
_SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
# Each model's class in transformers, its configuration, and a small one for software.
CONFIGURATIONS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "MiniLM": (
        "BertModel",
        {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
        _SMALL,
    ),
    "DistilBERT": (
        "DistilBertForSequenceClassification",
        {},
        {"dim": 32, "hidden_dim": 64, "n_layers": 1, "n_heads": 2},
    ),
    "ViT": ("ViTForImageClassification", {}, {**_SMALL, "image_size": 32}),
    "ResNet": (
        "ResNetForImageClassification",
        {"num_labels": 1000},
        {"embedding_size": 8, "hidden_sizes": [16], "depths": [1], "num_labels": 10},
    ),
}


def gpus() -> dict[str, str]:
    """Names each engine's GPU, or else says why it has none."""
    found = {}
    for engine in "litert", "onnxruntime":
        try:
            settings = engine_named(engine).settings(Device("gpu"), {"software_gpu": True})
            found[engine] = settings["hardware"]
        except asyncnnfw.UnsupportedError as error:
            found[engine] = f"none: {error}"
    return found


def machine(hardware: dict[str, str]) -> Iterator[Row]:
    facts = {"System": f"{platform.platform()}, {usable_cpus()} CPUs"}
    facts |= {f"GPU for {engine}": name for engine, name in hardware.items()}
    for name in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            facts[name] = importlib.metadata.version(name)
    return ({"Part": part, "Is": value} for part, value in facts.items())


@dataclass
class Check:
    folder: Path
    is_software: bool
    seconds: float
    rounds: int
    deadline: float
    failed: bool = False

    def wait(self, work: Awaitable[Result]) -> Result:
        return asyncio.run(asyncio.wait_for(work, self.deadline - time.monotonic()))

    def tests(self) -> Iterator[Row]:
        command = [sys.executable, "-m", "pytest", "-q", "-rfE", "--tb=short", *TESTS]
        # These are the tests that use a GPU, and need no file of the corpus.
        command += ["-k", "(gpu or litert_is_guarded) and not trained"]
        try:
            done = subprocess.run(
                command, cwd=ROOT, capture_output=True, text=True, timeout=SECONDS_FOR_TESTS
            )
        except subprocess.TimeoutExpired as late:
            has_failure = re.match(rb"[.sx\s\d%\[\]]*[FE]", late.stdout or b"")  # So far.
            self.failed |= bool(has_failure) or not self.is_software
            yield {"Result": f"not finished after {SECONDS_FOR_TESTS} s"}
            return
        self.failed |= done.returncode != 0
        *lines, last = (done.stdout or done.stderr).splitlines()
        yield {"Result": last}
        yield from ({"Result": line} for line in lines if line.startswith(("FAILED", "ERROR")))

    def dense(self, suffix: str) -> Workload:
        width, depth = (16, 2) if self.is_software else (2048, 6)
        x = np.random.default_rng(0).standard_normal((64, 1, width), np.float32)
        requests, expected = ([[row] for row in rows] for rows in (x, dense_reference(x, depth)))
        path = self.folder / f"dense.{suffix}"
        path.write_bytes((onnx_models if suffix == "onnx" else tflite_models).dense(width, depth))
        return Workload("dense", path, requests, expected)

    def configured(self, name: str) -> Workload:
        import torch
        import transformers

        kind, full, small = CONFIGURATIONS[name]
        build, random = getattr(transformers, kind), np.random.default_rng(0)
        torch.manual_seed(0)
        module = build(build.config_class(**small if self.is_software else full)).eval()
        if "Image" in kind:
            side = 32 if self.is_software else 224
            images = random.standard_normal((8, 1, 3, side, side), np.float32)
            named = [{"pixel_values": image} for image in images]
        else:
            longest = 16 if self.is_software else 128
            texts = random.integers(1000, 30000, (8, 1, longest))
            masks = np.arange(longest) < random.integers(longest // 2, longest + 1, (8, 1, 1))
            pairs = zip(texts, masks.astype(np.int64), strict=True)
            named = [{"input_ids": ids, "attention_mask": mask} for ids, mask in pairs]
        path = self.folder / f"{name}.onnx"
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It would print into the table.
        with warnings.catch_warnings(action="ignore"):
            self.wait(asyncnnfw.export(module, path, examples=named[:2]))
        requests = [list(request.values()) for request in named]
        return Workload(name, path, requests, list(map(onnxruntime_runner(path), requests)), 4)

    def models(self, engines: list[str]) -> Iterator[Row]:
        makers: list[tuple[str, str, Callable[[], Workload]]] = [
            ("dense", "litert", partial(self.dense, "tflite")),
            ("dense", "onnxruntime", partial(self.dense, "onnx")),
            *((name, "onnxruntime", partial(self.configured, name)) for name in CONFIGURATIONS),
        ]
        resnet8 = CORPUS / "models" / "resnet8_float.tflite"
        if resnet8.exists() and not self.is_software:
            makers.append(("ResNet-8", "litert", partial(from_corpus, resnet8)))
        for name, engine, make in (each for each in makers if each[1] in engines):
            blank = dict.fromkeys(["Result", "Opens in", "Batch", "Callers", *SETUPS], "")
            row = {"Model": name, "Engine": engine, **blank}
            try:
                if time.monotonic() > self.deadline:
                    raise TimeoutError
                yield from (row | each for each in self.measured(make()))
            except (asyncnnfw.Error, WrongResultError) as error:
                self.failed = True
                yield row | {"Result": " ".join(str(error).split())}
            except TimeoutError:
                self.failed |= not self.is_software
                yield row | {"Result": "out of time"}

    def measured(self, workload: Workload) -> Iterator[Row]:
        # Each set-up on a GPU compiles its kernels again, so only the small models get them all.
        count = len(SETUPS) if workload.slowness == 1 else 2 if self.is_software else 3
        with ExitStack() as stack:
            sessions, opening = {}, {}
            for name, options in list(SETUPS.items())[:count]:
                own = {**options.get("engine_options", {}), "software_gpu": self.is_software}
                start = time.monotonic()
                opener = asyncnnfw.open_session(workload.path, **options | {"engine_options": own})
                sessions[name], opening[name] = self.wait(opener), time.monotonic() - start
                stack.callback(lambda session: asyncio.run(session.aclose()), sessions[name])
            many = 8 if self.is_software else 1024 if workload.slowness == 1 else 64
            for callers in 1, many:
                trials = {k: partial(self.rate, s, workload, callers) for k, s in sessions.items()}
                medians(trials, 1)  # New shapes compile, and are compared with the CPU.
                yield {
                    "Result": "right",
                    "Opens in": f"{opening['gpu']:.1f} s",
                    "Batch": str(sessions["gpu"].batching.max_size),
                    "Callers": str(callers),
                    **{k: f"{value:,.0f}" for k, value in medians(trials, self.rounds, 10).items()},
                }

    def rate(self, session: asyncnnfw.Session, workload: Workload, callers: int) -> float:
        async def timed() -> float:
            together = await asyncio.gather(*map(session.run, workload.requests))
            for outputs, expected in zip(together, workload.expected, strict=True):
                check(outputs, expected)
            load = await measure(session.run, workload.requests, callers, self.seconds)
            return load.requests_per_second

        return self.wait(timed())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--seconds", type=float, help="of a round (0.5, or 0.05 in software)")
    parser.add_argument("--rounds", type=int, help="for each set-up (5, or 1 in software)")
    parser.add_argument("--no-tests", action="store_true", help="run only the benchmarks")
    args, deadline = parser.parse_args(), time.monotonic() + SECONDS
    print_table("Machine", machine(hardware := gpus()))
    if not (engines := [key for key, name in hardware.items() if not name.startswith("none")]):
        sys.exit("There is no GPU to check.")
    is_software = all(hardware[engine].endswith("in software") for engine in engines)
    seconds, rounds = (0.05, 1) if is_software else (0.5, 5)
    with tempfile.TemporaryDirectory() as folder:
        run = Check(
            Path(folder), is_software, args.seconds or seconds, args.rounds or rounds, deadline
        )
        print_table("Tests", () if args.no_tests else run.tests())
        title = "Requests per second" + (", of small models" if is_software else "")
        print_table(title, run.models(engines))
    sys.exit(run.failed)


if __name__ == "__main__":
    main()
