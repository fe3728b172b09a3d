"""The contenders on one workload, and the races between them."""

import asyncio
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from asyncnnfw._tuning.measuring import Load, measure
from benchmarks import exports, peers, workloads
from benchmarks.harness import check, medians
from benchmarks.peers import Contender
from benchmarks.workloads import Workload

Rate = Callable[[float], float]  # from a round's seconds to requests a second
Variants = Mapping[str, Rate]


@dataclass
class Settings:
    corpus: Path
    filters: list[str]
    seconds: float
    rounds: int
    peers: Path | None = None
    """The Python of an environment that has mosec and Triton."""
    earlier: Path | None = None
    """The Python of an environment that has an earlier release of asyncnnfw."""

    def wants(self, section: str, model: str = "", callers: int | None = None) -> bool:
        """Whether some filter fits this row with each of its parts, as `corpus/resnet/8` might."""
        fits = not self.filters or any(
            all(part in (section, str(callers)) or model.startswith(part) for part in f.split("/"))
            for f in self.filters
        )
        repository = workloads.EXPORTED.get(model)
        return fits and (repository is None or exports.can_have(repository))

    def models(self) -> dict[str, Path]:
        return {path.stem: path for path in sorted((self.corpus / "models").iterdir())}

    def model(self, name: str) -> Path:
        if name not in self.models():
            raise SystemExit(f"{self.corpus} has no model {name}; run `make corpus`")
        return self.models()[name]

    def workload(self, name: str) -> Workload:
        if name in workloads.LARGE:
            return workloads.LARGE[name]()
        return workloads.from_corpus(self.model(name))


class Best(NamedTuple):
    name: str
    rate: float

    def __str__(self) -> str:
        return f"{self.rate:,.0f}" + (f" ({self.name})" if self.name else "")


class Field:
    """Our session and the peers on one workload. Only those with right answers take part."""

    def __init__(self, workload: Workload, settings: Settings, stack: ExitStack, **options: Any):
        self.workload = workload
        self.settings = settings
        self.session = stack.enter_context(workloads.opened(workload.path, **options))
        self.ours = self.checked(lambda: self.session.run)

    def checked(self, contender: Contender) -> Contender:
        """Check its answers under concurrent callers, which also warms it up."""
        cases = list(zip(self.workload.requests, self.workload.expected, strict=False))
        cases *= max(1, 32 // len(cases))

        async def run() -> None:
            call = contender()
            results = await asyncio.gather(*(call(request) for request, _ in cases))
            for outputs, (_, expected) in zip(results, cases, strict=True):
                check(outputs, expected)

        asyncio.run(run())
        return contender

    @functools.cached_property
    def stock(self) -> dict[str, Contender]:
        found = {}
        for name, make in peers.stock(self.workload.path).items():
            try:
                found[name] = self.checked(make(self.workload))
            except Exception as error:
                reason = " ".join(str(error).split())[:160]
                print(f"{self.workload.name}: {name} is left out: {reason}", file=sys.stderr)
        return found

    def load(self, contender: Contender, callers: int, seconds: float) -> Load:
        async def run() -> Load:
            return await measure(contender(), self.workload.requests, callers, seconds)

        return asyncio.run(run())

    def rates(self, contenders: Mapping[str, Contender], callers: int) -> Variants:
        def rate(contender: Contender, seconds: float) -> float:
            return self.load(contender, callers, seconds).requests_per_second

        return {name: functools.partial(rate, each) for name, each in contenders.items()}

    def race(self, groups: Mapping[str, Variants], share: float = 1) -> dict[str, Best]:
        """The best variant of each group, by its median over rounds of a share of the usual time.

        Two short heats come first, to spend the rounds on variants that could be the best.
        """
        seconds = self.settings.seconds * self.workload.slowness * share
        trials = {
            (group, name): functools.partial(variants[name], seconds)
            for group, variants in groups.items()
            for name in finalists(variants, seconds / 4)
        }
        # A round lasts until every caller has an answer, which takes seconds on a slow model.
        rounds = self.settings.rounds
        rates = medians(trials, rounds, budget=5 * seconds * rounds * len(trials))
        slowest_first = sorted(rates, key=rates.__getitem__)
        return {group: Best(name, rates[group, name]) for group, name in slowest_first}


def finalists(variants: Variants, seconds: float) -> list[str]:
    if len(variants) < 2:
        return list(variants)
    heats = [{name: rate(seconds) for name, rate in variants.items()} for _ in range(2)]
    peaks = {name: max(heat[name] for heat in heats) for name in variants}
    return [name for name in variants if peaks[name] >= 0.85 * max(peaks.values())]


@contextmanager
def field_for(model: str, settings: Settings, **options: Any) -> Iterator[Field]:
    with ExitStack() as stack:
        yield Field(settings.workload(model), settings, stack, **options)
