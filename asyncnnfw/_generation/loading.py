"""Loads a language model and starts its scheduler. All of it blocks, so it runs on a thread."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from asyncnnfw._engines.base import Engine, doubling
from asyncnnfw._engines.model import Model, release_free_memory
from asyncnnfw._engines.options import flag, own_options
from asyncnnfw._engines.registry import engine_named
from asyncnnfw._engines.selection import first_that_loads, log
from asyncnnfw._errors import Crash, InferenceError, InputError, ModelError, UnsupportedError
from asyncnnfw._generation import trials
from asyncnnfw._generation.chat import ChatEncoder
from asyncnnfw._generation.decoder import Decoder
from asyncnnfw._generation.exporting import exported, in_int8
from asyncnnfw._generation.folder import ModelFolder
from asyncnnfw._generation.graph import GraphFacts, read_facts
from asyncnnfw._generation.layout import Layout
from asyncnnfw._generation.options import GeneratorOptions
from asyncnnfw._generation.prompts import PromptEncoder
from asyncnnfw._generation.rewrite import Rewrite
from asyncnnfw._generation.scheduler import Scheduler
from asyncnnfw._generation.template import ChatTemplate
from asyncnnfw._models.source import ModelSource, read_model
from asyncnnfw._opening.host import host
from asyncnnfw._options import CPU, Batching, Device, Evidence, require
from asyncnnfw._proof.analysis import Analysis
from asyncnnfw._proof.survey import survey
from asyncnnfw._runtime.cpus import usable_cpus
from asyncnnfw._runtime.jobs import Job
from asyncnnfw._tensors.info import TensorInfo
from asyncnnfw._tensors.lists import list_tensors
from asyncnnfw._text.tokenizer import Tokenizer
from asyncnnfw._trials.devices import ACCEPT


@dataclass(frozen=True)
class Loaded:
    scheduler: Scheduler
    tokenizer: Tokenizer
    prompts: PromptEncoder
    template: ChatTemplate
    end_tokens: list[int]
    vocabulary: int
    device: str
    isolation: Literal["process", "thread"]
    batching: Batching


def load(path: object, options: GeneratorOptions, job: Job) -> Loaded:
    options.check()
    device = Device.parse(options.device)
    if device.kind == "npu":
        raise UnsupportedError(
            "an NPU needs fixed shapes, and a generator's cache grows; use 'cpu' or 'gpu'"
        )
    engine_options = options.engine_options or {}
    settings = engine_named("onnxruntime").settings(device, own_options(engine_options))
    job.step("Reading the model")
    folder = ModelFolder.read(path, job)
    folder = exported(folder, options.precision, settings.get("provider", ""), job)
    tokenizer, template = _tokenizer(folder), ChatTemplate(folder)
    with ExitStack() as clean_up:
        clean_up.callback(release_free_memory)
        source, original = _read(folder, options, device, job, clean_up)
        facts = read_facts(source)

        def open_with(engine: Engine) -> Loaded:
            opening = _Opening(engine, device, options, folder, source, facts, job, clean_up)
            return opening.start(tokenizer, template, original)

        try:
            return first_that_loads("onnxruntime", source, engine_options, open_with)
        except Crash as crash:
            raise crash.at_open() from None


def _tokenizer(folder: ModelFolder) -> Tokenizer:
    file, settings = folder.tokenizer_file, folder.tokenizer_config
    tokenizer = Tokenizer(folder.text(file), repr(str(file)), settings)
    end = folder.special_tokens().get("eos_token")
    # A token that is only named gets the next free id, which the model may never have written.
    if end in tokenizer.unlisted and tokenizer.id_of(end) not in folder.end_tokens():
        raise ModelError(
            f"the end token of {folder.label} is {end!r}, which its tokenizer lacks, so no answer "
            "would end; correct eos_token in tokenizer_config.json"
        )
    return tokenizer


def _read(
    folder: ModelFolder, options: GeneratorOptions, device: Device, job: Job, clean_up: ExitStack
) -> tuple[ModelSource, Callable[[], ModelSource] | None]:
    """Returns the model to run and, if we have quantized it, a way to read the float one."""
    rewrite, file = Rewrite.of(folder), folder.model_file
    assert file

    def read(path: Path) -> ModelSource:
        source = clean_up.enter_context(read_model(path))
        is_ours = folder.originals or path != file  # The user knows no name of our cache.
        return replace(source, label=folder.label) if is_ours else source

    def original() -> ModelSource:
        return clean_up.enter_context(rewrite.applied(read(file)))

    if options.precision == "int8" and (int8 := in_int8(file, rewrite, device, folder.label, job)):
        return read(int8), original
    return original(), None


@dataclass(frozen=True)
class _Opening:
    engine: Engine
    device: Device
    options: GeneratorOptions
    folder: ModelFolder
    source: ModelSource
    facts: GraphFacts
    job: Job
    clean_up: ExitStack

    def start(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        original: Callable[[], ModelSource] | None,
    ) -> Loaded:
        options, on_cpu = self.options, self.device.kind == "cpu"
        context, max_length = self._lengths()
        threads = int(options.threads or (doubling(usable_cpus())[-1] if on_cpu else 1))
        model = self._model(threads)
        layout = Layout.of(model.inputs, self.folder, self.source.label)
        analysis = self._analyse(model, layout)
        fault, obstacle = analysis.fault.text if analysis.fault else None, None
        if rows := model.inputs[[each.role for each in layout.inputs].index("ids")].shape[0]:
            obstacle = f"the model is fixed at {rows} row; export it with a dynamic batch axis"

        room = max(max_length, min(context, trials.LONGEST))
        slots = max(options.max_streams + 1, trials.SLOTS)  # The last is for a filler row.
        decoder = self._decoder(model, layout, slots, room, threads)
        is_half = any(each.dtype != np.float32 for each in layout.cache)
        tried = trials.Trials(
            decoder,
            self.job,
            room,
            may_work_in_place=on_cpu and self.facts.shares_buffers,
            is_half=is_half or self.engine.computes_in_half(self.device, self._engine_options),
            is_quantized=self.facts.is_quantized,
            needs_same_bits=self.facts.rounds_rows,
        )
        if not (flag(self._engine_options, "accept_mismatch") or on_cpu):
            self._compare_with_cpu(tried, layout)
        self.job.step("Trying how streams can share steps")
        with ExitStack() as clean_up:

            @functools.cache
            def in_float() -> trials.Trials:
                assert original
                other = replace(self, source=original(), clean_up=clean_up)
                return replace(tried, decoder=other._reference(layout), is_quantized=False)

            tried.original = in_float if original else None
            result = tried.decide(fault, obstacle, layout.has("mask"), options.max_streams > 1)
        batching = Batching(False, 1, result.reason)
        if result.method.sharing != "none":
            evidence: Evidence = "proved" if analysis.proves else "tested"
            batching = Batching(True, int(options.max_streams), result.reason, evidence)
        log.info("%s on %s: %r, %r", self.source.label, self.device, result.method, batching)

        end_tokens = self._end_tokens(tokenizer, result.vocabulary)
        scheduler = Scheduler(
            decoder,
            end_tokens=end_tokens,
            max_streams=options.max_streams,
            reuse_bytes=options.max_reuse_bytes if result.method.pieces else 0,
            share_cache=options.share_cache,
            max_queue=min(options.max_queue, 1 << 48),
            reject=options.overflow == "reject",
            threads=threads,
            share_cpus=options.threads is None,
            folder=self.source.folder,
        )
        prompts = PromptEncoder(
            tokenizer, ChatEncoder(template, tokenizer), result.vocabulary, max_length
        )
        return Loaded(
            scheduler,
            tokenizer,
            prompts,
            template,
            end_tokens,
            result.vocabulary,
            str(self.device),
            model.isolation,
            batching,
        )

    @property
    def _engine_options(self) -> Mapping[str, object]:
        return self.options.engine_options or {}

    def _end_tokens(self, tokenizer: Tokenizer, vocabulary: int) -> list[int]:
        ends = self.folder.end_tokens()
        named = tokenizer.id_of(self.folder.special_tokens().get("eos_token", ""))
        if named is not None:
            ends.add(named)
        usable = sorted(end for end in ends if 0 <= end < vocabulary)
        if ends and not usable:
            raise ModelError(
                f"the end token of {self.folder.label} has the id {min(ends)}, and the model "
                f"writes only 0 to {vocabulary - 1}, so no answer would end; correct eos_token_id"
            )
        return usable

    def _lengths(self) -> tuple[int, int]:
        """Returns the model's context, and the part of it to use."""
        wanted = self.options.max_length
        known = [limit for limit in (self.folder.context(), self.facts.most_tokens) if limit]
        if not known and not wanted:
            raise InputError(
                f"no file in {str(self.folder.path)!r} gives the model's longest context; "
                "set max_length"
            )
        context = min(known) if known else int(wanted or 0)
        require((wanted or 0) <= context, "max_length", wanted, f"at most the context, {context}")
        return context, int(wanted or context)

    def _model(self, threads: int) -> Model:
        self.job.step(f"Loading {self.source.label} on {self.device}")
        settings = self.engine.settings(self.device, own_options(self._engine_options))
        return host(
            self.engine,
            self.source,
            self.device,
            settings | {"most_threads": str(threads)},
            self.clean_up,
            isolation=self.options.isolation,
            max_run_seconds=self.options.max_run_seconds,
        )

    def _compare_with_cpu(self, tried: trials.Trials, layout: Layout) -> None:
        with ExitStack() as clean_up:
            cpu = replace(self, device=CPU, clean_up=clean_up)
            try:
                matches = tried.matches(cpu._reference(layout))
            except (InferenceError, ModelError, UnsupportedError) as error:
                log.info("%s is not compared with the CPU: %r", self.device, str(error))
                return
        if not matches:
            raise UnsupportedError(
                f"{self.device} fails on this model, or its logits differ from the CPU's by more "
                f"than rounding explains; use device='cpu'; {ACCEPT}"
            )

    def _reference(self, layout: Layout) -> Decoder:
        """Gives a decoder that is just large enough for the trials."""
        return self._decoder(self._model(1), layout, trials.SLOTS, trials.LONGEST, 1)

    def _analyse(self, model: Model, layout: Layout) -> Analysis:
        shapes = layout.step_shapes(past=11, added=1)
        inputs = [
            TensorInfo(name=spec.name, shape=shape, dtype=spec.dtype)
            for spec, shape in zip(model.inputs, shapes, strict=True)
        ]
        axes = {i: 0 if None in shape else None for i, shape in enumerate(shapes)}
        outputs = list_tensors("output", model.outputs).infos
        return survey(self.source, "", inputs, outputs, axes, may_lift=False).analysis

    def _decoder(
        self, model: Model, layout: Layout, slots: int, room: int, threads: int
    ) -> Decoder:
        try:
            decoder = Decoder(model.runner(), layout, slots, min(room, 1 << 48), threads)
        except (MemoryError, RuntimeError):
            raise ModelError(
                f"cannot reserve addresses for the cache of {slots} streams of {room} tokens; "
                "lower max_length or max_streams, or raise `ulimit -f` and `ulimit -v`"
            ) from None
        return self.clean_up.enter_context(closing(decoder))
