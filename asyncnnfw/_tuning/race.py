"""Races one choice of set-up at a time, and keeps the best of each for the next."""

import math
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import anyio

from asyncnnfw._engines.devices import devices
from asyncnnfw._engines.registry import engine_named
from asyncnnfw._engines.selection import log
from asyncnnfw._errors import Error, InferenceError, InputError
from asyncnnfw._models.source import ModelLike, read_model
from asyncnnfw._opening.exports import Exportable
from asyncnnfw._opening.repositories import resolved
from asyncnnfw._options import BatchPolicy, is_duration, require, whole
from asyncnnfw._python.selection import EXPORT_ENGINES, is_code
from asyncnnfw._runtime.cpus import usable_cpus
from asyncnnfw._runtime.jobs import Job
from asyncnnfw._runtime.threads import in_thread
from asyncnnfw._session import Session, open_session
from asyncnnfw._tensors.made_up import made_up_requests
from asyncnnfw._tensors.outputs import Outputs
from asyncnnfw._trials.comparison import ROUNDING, compare
from asyncnnfw._tuning.budget import Budget
from asyncnnfw._tuning.measuring import measure
from asyncnnfw._tuning.results import Trial, Tuning

Setup = dict[str, Any]

_BATCH_SIZES = (4, 16, 64, 256)
_BETWEEN_ENGINES = ROUNDING._replace(steps=10)  # Sound engines' results differ by this much.
_CHECKED = 32  # The answers to so many requests are compared.
_NO_TIME = "the time budget ran out"


async def tune(
    model: ModelLike,
    *,
    budget: float = 10.0,
    max_p99: float | None = None,
    examples: Sequence[object] | None = None,
    callers: int = 128,
    **options: Any,
) -> Tuning:
    """Races engines, devices, worker and thread splits and batch sizes on this machine.

    Args:
        model: Anything that `open_session` takes.
        budget: About how many seconds to take. If that is too few to compare the likeliest rivals,
            the result is `inconclusive`.
        max_p99: A limit in seconds on the 99th percentile of latency, met by using fewer callers.
        examples: The requests to send, and to verify batching with. By default they are made up.
        callers: How many tasks each send one request after another.
        options: Any others that `open_session` takes. They are held fixed, and not raced.
    """
    if not is_code(model, options.get("engine")):
        return await Race(model, budget, max_p99, examples, callers, options).run()
    with closing(Exportable(model)) as exportable:
        return await Race(exportable, budget, max_p99, examples, callers, options).run()


class Race:
    def __init__(
        self,
        model: Any,
        budget: float,
        max_p99: float | None,
        examples: Sequence[object] | None,
        callers: int,
        fixed: Setup,
    ) -> None:
        require(is_duration(budget) and budget > 0, "budget", budget, "seconds, more than 0")
        require(max_p99 is None or is_duration(max_p99), "max_p99", max_p99, "seconds or None")
        self._budget = Budget(budget)
        self._model, self._max_p99, self._callers = model, max_p99, whole("callers", callers)
        self._fixed = dict(fixed)
        batching = fixed.get("batching", True)
        self._policy = batching if isinstance(batching, BatchPolicy) else BatchPolicy()
        self._requests: Sequence[object] = examples or ()
        if examples is not None:
            self._fixed["examples"] = examples
        self._expected: list[Outputs] = []
        self._trials: list[Trial] = []
        self._can_batch: list[Setup] = []

    async def run(self) -> Tuning:
        # The answers to agree with: the engine that `auto` picks, on the CPU, one at a time.
        plain: Setup = {**self._fixed, "batching": False, "device": "cpu", "workers": 1}
        async with open_session(self._model, **plain) as session:
            self._requests = self._requests or made_up_requests(session.inputs, 8)
            try:
                self._expected = [await session.run(r) for r in self._requests[:_CHECKED]]
            except InferenceError as error:
                raise InputError(
                    f"the model rejected a trial request ({error}); give examples that it accepts"
                ) from error
        places = await in_thread(self._places, session.engine)
        if isinstance(self._model, Exportable):
            await self._export_ahead(places)
        splits = await in_thread(_splits)
        if self._fixed.keys() & {"workers", "threads"}:
            splits = []
        sizes = [replace(self._policy, max_size=n) for n in _BATCH_SIZES if n <= self._callers]
        batchings = [{"batching": batching} for batching in (False, *sizes)]
        # Engines and devices differ the most. A session already measures the other two for itself.
        await self._round(places, len(splits) + len(batchings))
        rivals = len(self._trials)
        engine = self._leader().get("engine")
        # More workers than the default may not be safe, and a function's threads are its own.
        safe = [
            s for s in splits if engine != "python" and (engine != "torch" or s["workers"] == 1)
        ]
        await self._round(safe, len(batchings))
        if self._leader() in self._can_batch and self._policy.max_size is None:
            await self._round(batchings, 0)
        return Tuning(tuple(self._trials), self._doubt(max(rivals, 2)))

    async def _export_ahead(self, places: Sequence[Setup]) -> None:
        """Exporting may take longer than the whole budget, so it does not count."""
        start = time.monotonic()
        for place in [place for place in places if place["engine"] in EXPORT_ENGINES][:1]:
            with suppress(Error):  # The trials will meet it again, and report it.
                alone: Setup = place | {"workers": 1}
                await (await open_session(self._model, **alone)).aclose()
        self._budget.leave_out(time.monotonic() - start)

    def _doubt(self, likeliest: int) -> str | None:
        """Says why the race is inconclusive, if any of the first so many set-ups was not raced."""
        if all(trial.dropped != _NO_TIME for trial in self._trials[:likeliest]):
            return None
        raced = sum(trial.dropped != _NO_TIME for trial in self._trials)
        doubt = (
            f"only {raced} of {len(self._trials)} set-ups could be raced in time; "
            f"a budget of about {self._budget.needed()} seconds would race them all"
        )
        log.info("tuning is inconclusive: %s", doubt)
        return doubt

    def _places(self, usual: str) -> list[Setup]:
        places: list[Setup] = [{"engine": usual, "device": "cpu"}]
        if isinstance(self._model, Exportable):
            kind = "" if usual == "python" else "onnx"
            if usual == "torch":
                import torch

                gpus = range(torch.cuda.device_count())
                places += [{"engine": usual, "device": f"gpu:{i}"} for i in gpus]
        else:
            kind = read_model(resolved(self._model, Job())).format
        for found in devices():
            if found.usable and kind in engine_named(found.engine).formats:
                places.append({"engine": found.engine, "device": found.device})
                if found.device != "cpu":
                    places.append({"engine": found.engine, "device": [found.device, "cpu"]})
        if self._fixed.get("engine") == "auto":
            del self._fixed["engine"]
        return [place | self._fixed for place in places]

    def _leader(self) -> Setup:
        measured = [trial for trial in self._trials if not math.isnan(trial.p99)]
        nearest = min(measured, key=lambda trial: trial.p99, default=None)
        leader = Tuning(tuple(self._trials)).best or nearest
        return leader.options if leader else self._fixed

    async def _round(self, changes: Sequence[Setup], trials_after: int) -> None:
        leader = self._leader()
        for number, change in enumerate(changes, 1):
            setup = leader | change
            if any(setup == trial.options for trial in self._trials):
                continue
            start, trial = time.monotonic(), None
            # The first trial always finishes, so that there is a result.
            if not self._trials or self._budget.affords(_kind(setup)):
                with anyio.move_on_after(self._budget.left if self._trials else None) as scope:
                    trial = await self._try(setup, len(changes) - number + trials_after, scope)
            if trial is None:
                self._budget.note_missed(_kind(setup), time.monotonic() - start)
            self._trials.append(trial or _dropped(setup, _NO_TIME))

    async def _try(self, setup: Setup, trials_after: int, scope: anyio.CancelScope) -> Trial:
        start = time.monotonic()
        try:
            async with open_session(self._model, **setup) as session:
                if session.batching.enabled:
                    self._can_batch.append(setup)
                if problem := await self._check(session):
                    return _dropped(setup, problem)
                scope.deadline = math.inf  # Having paid for the open, it may as well be measured.
                self._budget.note_overhead(_kind(setup), time.monotonic() - start)
                seconds = self._budget.measuring_seconds(trials_after)
                trial = await self._measure(session, setup, seconds)
            # Measuring lasts until every caller has an answer, which may be far longer than asked.
            self._budget.note_overhead(_kind(setup), time.monotonic() - start - seconds)
            return trial
        except Error as error:
            return _dropped(setup, str(error))

    async def _check(self, session: Session) -> str | None:
        """Sends the requests all at once, so that they share batches."""
        async with session.stream(self._requests[:_CHECKED], prefetch=_CHECKED) as results:
            got = [list(outputs) async for outputs in results]
        expected = [list(each) for each in self._expected[: len(got)]]
        problem = compare(expected, got, session.outputs, _BETWEEN_ENGINES)
        return problem and f"it disagrees on {problem}"

    async def _measure(self, session: Session, setup: Setup, seconds: float) -> Trial:
        callers, limit = self._callers, self._max_p99
        while True:
            load = await measure(
                session.run, self._requests, callers, seconds / (3 if limit else 1)
            )
            if limit is None or load.p99 <= limit:
                return Trial(setup, *load, callers, None)
            if callers == 1:
                return Trial(setup, *load, callers, f"its p99 is over {limit:g} s with one caller")
            # At full load, latency is in proportion to the callers.
            callers = max(1, int(callers * 0.8 * limit / load.p99))


def _splits() -> list[Setup]:
    cpus = usable_cpus()
    workers = sorted({1, cpus // 4, cpus // 2} - {0, cpus})
    splits = [{"workers": n, "threads": cpus // n} for n in workers]
    return [*splits, {"workers": cpus - 1, "threads": 1}] if cpus > 1 else splits


def _kind(setup: Setup) -> str:
    """Set-ups of one kind take about as long to open."""
    return f"{setup.get('engine')} {setup.get('device')}"


def _dropped(setup: Setup, reason: str) -> Trial:
    return Trial(setup, math.nan, math.nan, math.nan, 0, reason)
