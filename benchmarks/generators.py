"""asyncnnfw's generator and its peers, each serving a list of timed prompts.

The peers run in plain blocking loops, which spares them the cost of an event loop.
"""

import asyncio
import itertools
import json
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import asyncnnfw

THREADS = len(os.sched_getaffinity(0))


@dataclass
class Job:
    due: float
    """When it arrives, in seconds from the start of the round."""
    prompt: list[int]
    count: int
    ids: list[int] = field(default_factory=list)
    first: float = 0
    """The seconds that it waited for its first token."""

    def add(self, token: int, start: float) -> None:
        self.first = self.first or time.perf_counter() - start - self.due
        self.ids.append(int(token))


Serve = Callable[[Sequence[Job], float], None]
"""Fills in the jobs, given the time at which the round started."""


def arrived(waiting: deque[Job], start: float, idle: bool) -> Iterator[Job]:
    if idle:
        time.sleep(max(start + waiting[0].due - time.perf_counter(), 0))
    while waiting and start + waiting[0].due <= time.perf_counter():
        yield waiting.popleft()


def in_turn(tokens: Callable[[Job], Iterator[int]]) -> Serve:
    def serve(jobs: Sequence[Job], start: float) -> None:
        waiting = deque(jobs)
        while waiting:
            for job in arrived(waiting, start, idle=True):
                for token in tokens(job):
                    job.add(token, start)

    return serve


def ours(folder: Path, **options: Any) -> Serve:
    loop = asyncio.new_event_loop()
    generator = loop.run_until_complete(asyncnnfw.open_generator(folder, **options))

    async def one(job: Job, start: float) -> None:
        await asyncio.sleep(start + job.due - time.perf_counter())
        settings = {"max_tokens": job.count, "ignore_eos": True, "cache_key": "benchmark"}
        async with generator.stream(job.prompt, **settings) as tokens:
            async for token in tokens:
                job.add(token.id, start)

    async def serve(jobs: Sequence[Job], start: float) -> None:
        await asyncio.gather(*(one(job, start) for job in jobs))

    return lambda jobs, start: loop.run_until_complete(serve(jobs, start))


def _genai_model(folder: Path, **more: object) -> Any:
    import onnxruntime_genai as genai

    genai.disable_telemetry_events()
    config = genai.Config(str(folder))
    decoder = {"session_options": {"intra_op_num_threads": THREADS}}
    # It cannot ignore the end token, so that is changed to one which never comes.
    config.overlay(json.dumps({"model": {"eos_token_id": 16, "decoder": decoder}, **more}))
    return genai.Model(config)


def genai_generator(folder: Path) -> Serve:
    import onnxruntime_genai as genai

    model = _genai_model(folder)

    def tokens(job: Job) -> Iterator[int]:
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(max_length=len(job.prompt) + job.count, do_sample=False)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(job.prompt)
        for _ in range(job.count):
            generator.generate_next_token()
            yield generator.get_next_tokens()[0]

    return in_turn(tokens)


def genai_engine(folder: Path) -> Serve:
    import onnxruntime_genai as genai

    batching = {"static_batching": {"max_batch_size": 16}}
    engine = genai.Engine(_genai_model(folder, engine=batching, search={"max_length": 192}))
    events = engine.create_event_buffer(64)

    def serve(jobs: Sequence[Job], start: float) -> None:
        waiting, running = deque(jobs), {}
        while waiting or running:
            for job in arrived(waiting, start, idle=not running):
                request = engine.create_request()
                options = genai.TurnOptions(request)
                options.set_do_sample(False)
                options.set_max_generated_tokens(job.count)
                request.begin_turn(np.array(job.prompt, np.int32), options)
                running[request] = job
            for event in engine.run(events):
                if int(event.flags) & int(genai.EngineEventFlags.TOKEN):
                    running[event.request].add(event.token, start)
                if int(event.flags) & int(genai.EngineEventFlags.TURN_FINISHED):
                    del running[event.request]
                    event.request.close()

    return serve


def openvino_genai(folder: Path, **properties: str) -> Serve:
    import openvino
    import openvino_genai as genai

    scheduling = genai.SchedulerConfig()
    scheduling.cache_size = 1  # GB. Otherwise it would grow while serving.
    properties |= {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": str(THREADS)}
    pipeline = genai.ContinuousBatchingPipeline(str(folder), scheduling, "CPU", properties)

    def serve(jobs: Sequence[Job], start: float) -> None:
        waiting, running = deque(jobs), []
        while waiting or pipeline.has_non_finished_requests():
            for job in arrived(waiting, start, idle=not pipeline.has_non_finished_requests()):
                config = genai.GenerationConfig(max_new_tokens=job.count, ignore_eos=True)
                prompt = openvino.Tensor(np.array([job.prompt]))
                running.append((job, pipeline.add_request(len(running), prompt, config)))
            pipeline.step()
            for job, handle in running:
                while handle.can_read():
                    for output in handle.read().values():
                        for token in output.generated_ids:
                            job.add(token, start)

    return serve


def onnxruntime_loop(folder: Path) -> Serve:
    """One stream after another on optimum's export, with each present fed back as the past."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    pasts = [each for each in session.get_inputs() if each.name.startswith("past_key_values")]
    outputs = ["logits", *(each.name.replace("past_key_values", "present") for each in pasts)]

    def tokens(job: Job) -> Iterator[int]:
        cache = [np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32) for each in pasts]
        new, held = job.prompt, 0
        for _ in range(job.count):
            feed = {each.name: array for each, array in zip(pasts, cache, strict=True)}
            feed["input_ids"] = np.array([new])
            feed["position_ids"] = np.arange(held, held := held + len(new))[None]
            feed["attention_mask"] = np.ones((1, held), np.int64)
            logits, *cache = session.run(outputs, feed)
            new = [int(logits[0, -1].argmax())]
            yield new[0]

    return in_turn(tokens)


def perplexity(model: Path, texts: Sequence[Sequence[int]]) -> float:
    """The model is the builder's export of SmolLM2, whose outputs follow the order of its pasts."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model)
    pasts = [each.name for each in session.get_inputs() if each.name.startswith("past_key_values")]
    surprises = []
    for text in texts:
        cache = [np.zeros((1, 3, 0, 64), np.float32)] * len(pasts)
        for held, (token, following) in enumerate(itertools.pairwise(text)):
            feed = dict(zip(pasts, cache, strict=True))
            feed["input_ids"] = np.array([[token]])
            feed["attention_mask"] = np.ones((1, held + 1), np.int64)
            logits, *cache = session.run(None, feed)
            surprises.append(
                np.logaddexp.reduce(logits[0, 0], dtype=float) - logits[0, 0, following]
            )
    return float(np.exp(np.mean(surprises)))
