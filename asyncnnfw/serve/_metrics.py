"""The statistics of sessions, of generators and of a server, as Prometheus metrics."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import Metric, registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from asyncnnfw import Batching, DeviceStats, Generator, GeneratorStats, Session, Stats
from asyncnnfw.serve._traffic import BOUNDS, Traffic

# For each histogram of a device's statistics: the metric's name and its help text.
_HISTOGRAMS = {
    "batch_size": ("asyncnnfw_batch_size_rows", "Rows in each engine run."),
    "queue_time": ("asyncnnfw_queue_time_seconds", "Time spent waiting for a worker."),
    "compute_time": ("asyncnnfw_compute_time_seconds", "Time spent running on a worker."),
}


class Collector(registry.Collector):
    """Reports sessions and generators, by their ``model`` label, to a Prometheus registry.

    The mapping and each ``stats()`` are read at each scrape, so requests pay nothing.
    """

    __module__ = "asyncnnfw.serve"

    def __init__(self, sessions: Mapping[str, Session | Generator]) -> None:
        self._sessions = sessions

    def collect(self) -> Iterator[Metric]:
        sessions: dict[str, Stats] = {}
        generators: dict[str, GeneratorStats] = {}
        devices: dict[tuple[str, str], tuple[Batching, DeviceStats | GeneratorStats]] = {}
        for model, served in list(self._sessions.items()):
            if isinstance(served, Generator):
                generators[model] = served.stats()
                devices[model, served.device] = served.batching, generators[model]
            else:
                sessions[model] = served.stats()
                for device, stats in sessions[model].devices.items():
                    devices[model, device] = stats.batching, stats
        yield from _of_requests({**sessions, **generators})
        yield _of_crashes(sessions)
        yield from _of_devices(devices)
        if generators:
            yield from _of_generators(generators)


def _of_requests(models: Mapping[str, Stats | GeneratorStats]) -> Iterator[Metric]:
    requests = CounterMetricFamily(
        "asyncnnfw_requests", "Requests that have ended.", labels=["model", "outcome"]
    )
    depth = GaugeMetricFamily(
        "asyncnnfw_queued_requests", "Requests waiting for a worker.", labels=["model"]
    )
    for model, stats in models.items():
        outcomes = {
            "completed": stats.completed,
            "failed": stats.failed - stats.expired,
            "expired": stats.expired,
            "cancelled": stats.cancelled,
            "rejected": stats.rejected,
        }
        for outcome, count in outcomes.items():
            requests.add_metric([model, outcome], count)
        depth.add_metric([model], stats.queued)
    yield from (requests, depth)


def _of_crashes(models: Mapping[str, Stats]) -> Metric:
    crashes = CounterMetricFamily(
        "asyncnnfw_crashes", "Worker processes that died or were killed.", labels=["model"]
    )
    for model, stats in models.items():
        crashes.add_metric([model], stats.crashes)
    return crashes


def _of_devices(
    devices: Mapping[tuple[str, str], tuple[Batching, DeviceStats | GeneratorStats]],
) -> Iterator[Metric]:
    enabled = GaugeMetricFamily(
        "asyncnnfw_batching_enabled", "1 if requests share batches.", labels=["model", "device"]
    )
    for labels, (batching, _) in devices.items():
        enabled.add_metric(labels, batching.enabled)
    yield enabled

    for field, (name, text) in _HISTOGRAMS.items():
        family = HistogramMetricFamily(name, text, labels=["model", "device"])
        for labels, (_, stats) in devices.items():
            histogram = getattr(stats, field)
            family.add_metric(labels, _buckets(histogram.bounds, histogram.counts), histogram.total)
        yield family


def _of_generators(models: Mapping[str, GeneratorStats]) -> Iterator[Metric]:
    tokens = CounterMetricFamily(
        "asyncnnfw_tokens",
        "Tokens of prompts, those of them that came from the cache, and tokens generated.",
        labels=["model", "kind"],
    )
    running = GaugeMetricFamily(
        "asyncnnfw_running_streams", "Streams that hold a slot.", labels=["model"]
    )
    for model, stats in models.items():
        tokens.add_metric([model, "prompt"], stats.prompt_tokens)
        tokens.add_metric([model, "reused"], stats.reused_tokens)
        tokens.add_metric([model, "generated"], stats.generated_tokens)
        running.add_metric([model], stats.running)
    yield from (tokens, running)


def _buckets(bounds: Iterable[float], counts: Iterable[int]) -> list[tuple[str, float]]:
    return list(zip(map(floatToGoString, bounds), itertools.accumulate(counts), strict=True))


def of_traffic(protocols: Mapping[str, Traffic]) -> Iterator[Metric]:
    responses = CounterMetricFamily(
        "asyncnnfw_responses",
        "Responses, by HTTP status or gRPC code.",
        labels=["protocol", "model", "status"],
    )
    durations = HistogramMetricFamily(
        "asyncnnfw_request_duration_seconds",
        "Time from the arrival of an inference request to its response.",
        labels=["protocol", "model"],
    )
    for protocol, traffic in protocols.items():
        for model, tally in [("", traffic.other), *traffic.models.items()]:
            for status, count in list(tally.statuses.items()):
                responses.add_metric([protocol, model, str(status)], count)
            if model and tally.statuses:
                buckets = _buckets([*BOUNDS, math.inf], tally.buckets)
                durations.add_metric([protocol, model], buckets, tally.seconds)
    yield from (responses, durations)


def of_sequences(counts: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily(
        "asyncnnfw_open_sequences", "Sequences whose state is kept.", labels=["model"]
    )
    for model, count in counts.items():
        family.add_metric([model], count)
    return family


def of_reloads(counts: Mapping[tuple[str, str], int]) -> Metric:
    family = CounterMetricFamily(
        "asyncnnfw_reloads", "Loads after the server's start.", labels=["model", "outcome"]
    )
    for labels, count in counts.items():
        family.add_metric(labels, count)
    return family
