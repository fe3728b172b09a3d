"""Looks up the server's models by name, for both HTTP and gRPC."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from types import UnionType
from typing import NamedTuple, TypeVar

from prometheus_client import CollectorRegistry, Metric, ProcessCollector

from asyncnnfw import InputError, Session
from asyncnnfw.serve import _metrics
from asyncnnfw.serve._errors import NotFoundError, NotReadyError
from asyncnnfw.serve._functions import Function
from asyncnnfw.serve._models import TEXT_KINDS, Model, Servable, TextModel
from asyncnnfw.serve._responses import ProtocolCounts
from asyncnnfw.serve._sequences import IDLE_SECONDS, MAX_SEQUENCES, Sequences

VERSION = "1"  # A name stands for one model, but many clients always ask for a version.

_Kind = TypeVar("_Kind", bound=TextModel)


class Entry(NamedTuple):
    name: str
    ready: bool
    reason: str
    """This says why the model is not ready, and is empty if it is."""


class Repository:
    """Reads `served` at each request. Whoever fills that mapping opens and closes its models."""

    def __init__(
        self,
        served: Mapping[str, Servable],
        *,
        max_sequences: int = MAX_SEQUENCES,
        sequence_idle_seconds: float = IDLE_SECONDS,
    ) -> None:
        self.served = served
        self._sequence_limits = max_sequences, sequence_idle_seconds
        self._models: dict[str, Model] = {}
        self.starting = False
        """This is true until the first models have loaded. Later loads leave the server ready."""
        self.loading: list[str] = []
        self.hash_getters: dict[str, Callable[[], dict[str, str]]] = {}
        """Each model whose files are known has a function here that returns their hashes."""
        self.reloads: Counter[tuple[str, str]] = Counter()
        """The keys are a model's name, or "" for the config file, and the reload's outcome."""
        self.http, self.grpc = ProtocolCounts(), ProtocolCounts()
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    @property
    def ready(self) -> bool:
        served = list(self.served.values())
        return bool(served) and not self.starting and all(map(_is_open, served))

    def is_ready(self, name: str, version: str | None = None) -> bool:
        try:
            return _is_open(self._find(name, version))
        except NotReadyError:
            return False

    def index(self) -> list[Entry]:
        entries = {name: Entry(name, False, "loading") for name in self.loading}
        for name, served in list(self.served.items()):
            entries[name] = Entry(name, _is_open(served), "" if _is_open(served) else "closed")
        return list(entries.values())

    def model(self, name: str, version: str | None = None) -> Model:
        """A reload may replace the result, so use it before awaiting anything."""
        model = self._models.get(name)
        if model and model.source is self.served.get(name) and version in (None, VERSION):
            return model
        served = self._find(name, version)
        self.forget_removed()
        sequences = None
        if isinstance(served, Session) and Sequences.has_state(served):
            sequences = Sequences(served, *self._sequence_limits)
        responses = self.http.models[name], self.grpc.models[name]
        describe = functools.partial(self.parameters, name)
        model = self._models[name] = Model(name, served, sequences, describe, *responses)
        return model

    def of_kind(self, name: str, kind: type[_Kind]) -> _Kind:
        """As with `model`, a reload may replace the result."""
        served = self._find(name, None)
        if not isinstance(served, kind):
            verb, table, _ = TEXT_KINDS[kind]
            names = self.names_of(kind)
            others = f"the {table} are {names}" if names else f"serve one as [{table}.NAME]"
            raise InputError(f"model {name!r} does not {verb} text; {others}")
        return served

    def text_model(self, name: str) -> TextModel:
        served = self._find(name, None)
        if not isinstance(served, TextModel):
            raise InputError(f"model {name!r} takes tensors, so it is under /v2/models")
        return served

    def names_of(self, kind: type | UnionType) -> list[str]:
        return [name for name, each in list(self.served.items()) if isinstance(each, kind)]

    def parameters(self, name: str) -> dict[str, str]:
        return self.hash_getters.get(name, dict)()

    def models(self) -> list[Model]:
        return [self.model(name) for name in list(self.served)]

    def forget_removed(self) -> None:
        """Lets go of the sequences and the metrics of whatever is no longer served."""
        self._models = {n: m for n, m in self._models.items() if m.source is self.served.get(n)}
        for by_name in self.http.models, self.grpc.models, self.hash_getters:
            for name in [name for name in by_name if name not in self.served]:
                del by_name[name]

    def collect(self) -> Iterator[Metric]:
        """Makes this a Prometheus collector."""
        self.forget_removed()
        models = self.models()
        opened = {m.name: m.source for m in models if not isinstance(m.source, Function)}
        yield from _metrics.Collector(opened).collect()
        yield from _metrics.response_metrics({"http": self.http, "grpc": self.grpc})
        counts = {(m.name,): m.sequences.count() for m in models if m.sequences}
        yield _metrics.gauge("open_sequences", "Sequences whose state is kept.", "model", counts)
        # A series that began at 1 would show no increase, so an alert would miss the first failure.
        zeros = {(m.name, outcome): 0 for m in models for outcome in ("completed", "failed")}
        loads = {("", "failed"): 0, **zeros, **self.reloads}
        yield _metrics.counter("reloads", "Loads after the server's start.", "model outcome", loads)

    def _find(self, name: str, version: str | None) -> Servable:
        served = self.served.get(name)
        if served is None and name not in self.loading:
            raise NotFoundError(f"no model is named {name[:200]!r}; there are {[*self.served]}")
        if version not in (None, VERSION):
            raise NotFoundError(f"model {name!r} has only version {VERSION}")
        if served is None:
            raise NotReadyError(f"model {name!r} is still loading; try again when it is ready")
        return served


def _is_open(served: Servable) -> bool:
    return isinstance(served, Function) or not served.closed
