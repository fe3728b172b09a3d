"""The statistics of open models and of a server, as Prometheus metrics."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, cast

from prometheus_client import Metric, registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from asyncnnfw import Batching, DeviceStats, Generator, GeneratorStats, Stats
from asyncnnfw.serve._models import Opened
from asyncnnfw.serve._responses import BOUNDS, ProtocolCounts

# For each histogram of a device's statistics: the metric's name and its help text.
_HISTOGRAMS = {
    "batch_size": ("batch_size_rows", "Rows in each engine run."),
    "queue_time": ("queue_time_seconds", "Time spent waiting for a worker."),
    "compute_time": ("compute_time_seconds", "Time spent running on a worker."),
}


class Collector(registry.Collector):
    """Reports sessions, generators, embedders and rerankers to Prometheus, by a ``model`` label.

    The mapping and each ``stats()`` are read at each scrape, so requests pay nothing.
    """

    __module__ = "asyncnnfw.serve"

    def __init__(self, sessions: Mapping[str, Opened]) -> None:
        self._sessions = sessions

    def collect(self) -> Iterator[Metric]:
        models: dict[str, Stats | GeneratorStats] = {}
        generators: dict[str, GeneratorStats] = {}
        devices: dict[tuple[str, str], tuple[Batching, DeviceStats | GeneratorStats]] = {}
        for model, served in list(self._sessions.items()):
            if isinstance(served, Generator):
                models[model] = generators[model] = served.stats()
                devices[model, served.device] = served.batching, generators[model]
            else:
                models[model] = whole = served.stats()
                for device, stats in whole.devices.items():
                    devices[model, device] = stats.batching, stats
        yield from _request_metrics(models)
        crashes = {(model,): stats.crashes for model, stats in models.items()}
        yield counter("crashes", "Worker processes that died or were killed.", "model", crashes)
        enabled = {labels: batching.enabled for labels, (batching, _) in devices.items()}
        yield gauge("batching_enabled", "1 if requests share batches.", "model device", enabled)
        for field, (name, text) in _HISTOGRAMS.items():
            by_device = {labels: getattr(stats, field) for labels, (_, stats) in devices.items()}
            values = {labels: (h.bounds, h.counts, h.total) for labels, h in by_device.items()}
            yield _histogram(name, text, "model device", values)
        if generators:
            yield from _generator_metrics(generators)


def _family(kind: Any, name: str, text: str, labels: str, values: Mapping[Any, float]) -> Metric:
    """Makes a metric. `labels` has the labels' names, and each key of `values` has their values."""
    family = kind(f"asyncnnfw_{name}", text, labels=labels.split())
    for key, value in values.items():
        family.add_metric(key, value)
    return cast(Metric, family)


counter = functools.partial(_family, CounterMetricFamily)
gauge = functools.partial(_family, GaugeMetricFamily)


def _histogram(name: str, text: str, labels: str, values: Mapping[Any, Any]) -> Metric:
    family = HistogramMetricFamily(f"asyncnnfw_{name}", text, labels=labels.split())
    for key, (bounds, counts, total) in values.items():
        buckets = zip(map(floatToGoString, bounds), itertools.accumulate(counts), strict=True)
        family.add_metric(key, list(buckets), total)
    return family


def _request_metrics(models: Mapping[str, Stats | GeneratorStats]) -> Iterator[Metric]:
    outcomes = {}
    for model, stats in models.items():
        for outcome in "completed", "failed", "expired", "cancelled", "rejected":
            outcomes[model, outcome] = getattr(stats, outcome)
        outcomes[model, "failed"] -= stats.expired
    yield counter("requests", "Requests that have ended.", "model outcome", outcomes)
    queued = {(model,): stats.queued for model, stats in models.items()}
    yield gauge("queued_requests", "Requests waiting for a worker.", "model", queued)


def _generator_metrics(models: Mapping[str, GeneratorStats]) -> Iterator[Metric]:
    text = "Tokens of prompts, those of them that came from the cache, and tokens generated."
    kinds = "prompt", "reused", "generated"
    tokens = {(m, kind): getattr(s, f"{kind}_tokens") for m, s in models.items() for kind in kinds}
    yield counter("tokens", text, "model kind", tokens)
    running = {(model,): stats.running for model, stats in models.items()}
    yield gauge("running_streams", "Streams that hold a slot.", "model", running)


def response_metrics(protocols: Mapping[str, ProtocolCounts]) -> Iterator[Metric]:
    counts, durations = {}, {}
    for protocol, by_model in protocols.items():
        for model, responses in [("", by_model.other), *by_model.models.items()]:
            for status, count in list(responses.statuses.items()):
                counts[protocol, model, str(status)] = count
            if model and responses.statuses:
                durations[protocol, model] = (
                    [*BOUNDS, math.inf],
                    responses.buckets,
                    responses.seconds,
                )
    text = "Responses, by HTTP status or gRPC code."
    yield counter("responses", text, "protocol model status", counts)
    text = "Time from the arrival of an inference request to its response."
    yield _histogram("request_duration_seconds", text, "protocol model", durations)
